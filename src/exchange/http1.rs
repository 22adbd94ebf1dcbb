//! An HTTP/1.1 client on connections of any kind, which passes upgrades and `Expect` through.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, StatusCode, Uri, Version};
use http_body::Body as _;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep, timeout};

use super::{Body, Observed, Observer, Request, Response, Socket, headers, splice};

/// RFC 9110 section 10.1.1: a server may never say `100 Continue`.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);
/// Each stalled stream holds a buffer.
const BUFFER_LEN: usize = 192 * 1024;
const LATE_ANSWER_WAIT: Duration = Duration::from_millis(50);

pub(crate) struct Http1Client(Client<Connector, Body>);

impl Http1Client {
    /// `connect` opens a connection to the one server. Up to `max_idle` are kept, each for `idle_timeout`.
    pub fn new(
        connect: impl Fn() -> BoxFuture<'static, io::Result<Socket>> + Send + Sync + 'static,
        max_idle: usize,
        idle_timeout: Duration,
    ) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(idle_timeout).pool_max_idle_per_host(max_idle);
        Self(builder.set_host(false).http1_max_buf_size(BUFFER_LEN).build(Connector(Arc::new(connect))))
    }

    pub async fn send(&self, mut request: Request) -> Result<Response, Error> {
        let mut uri = http::uri::Parts::default();
        // Only the pool sees this name.
        (uri.scheme, uri.authority) = (Some(Scheme::HTTP), Some(const { Authority::from_static("server") }));
        uri.path_and_query =
            Some(request.uri().path_and_query().cloned().unwrap_or(const { PathAndQuery::from_static("/") }));
        *request.uri_mut() = Uri::from_parts(uri).unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        if request.body().size_hint().exact().is_none() && !request.headers().contains_key(CONTENT_LENGTH) {
            // Unasked, hyper would drop such a body from a GET.
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if request.headers().contains_key(TE) {
            request.headers_mut().append(CONNECTION, HeaderValue::from_static("te"));
        }
        if headers::expects_continue(request.headers()) && request.body().as_whole().is_none() {
            request = hold_body_until_invited(request);
        }
        let mut response = self.0.request(request).await?;
        *response.version_mut() = Version::HTTP_11;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response.map(Body::from));
        }
        let upgraded = hyper::upgrade::on(&mut response);
        Ok(response.map(|_| {
            Body::upgrade(async |caller| {
                if let Ok(server) = upgraded.await {
                    splice(caller, Box::new(TokioIo::new(server))).await;
                }
            })
        }))
    }
}

fn hold_body_until_invited(mut request: Request) -> Request {
    let invitation = Arc::new(Notify::new());
    let invited = invitation.clone().notified_owned();
    hyper::ext::on_informational(&mut request, move |response| {
        if response.status() == StatusCode::CONTINUE {
            invitation.notify_one();
        }
    });
    request.map(|body| body.after(async { _ = timeout(CONTINUE_WAIT, invited).await }))
}

#[derive(Clone)]
struct Connector(Arc<dyn Fn() -> BoxFuture<'static, io::Result<Socket>> + Send + Sync>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Observed<LateAnswer>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        self.0().map_ok(|socket| TokioIo::new(Observed { socket, observer: LateAnswer(None) })).boxed()
    }
}

/// A server that refuses an upload answers and hangs up. Holding back the write error lets its answer be read.
struct LateAnswer(Option<Pin<Box<Sleep>>>);

impl Observer for LateAnswer {
    fn wrote(&mut self, cx: &mut Context<'_>, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let Poll::Ready(Err(_)) = outcome {
            ready!(self.0.get_or_insert_with(|| Box::pin(sleep(LATE_ANSWER_WAIT))).as_mut().poll(cx));
        }
        outcome
    }
}

impl Connection for Observed<LateAnswer> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
