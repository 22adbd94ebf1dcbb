//! One connection: its TLS, its version of HTTP, its upgrade and its end.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::handshake;
use super::listener::{Listener, Peer};
use super::progress::{Phase, Progress};
use super::repoll::Repoll;
use crate::exchange::{Body, Observed, Request, Response, Socket, prepend, reset};

/// The most that hyper buffers for one connection, or one HTTP/2 stream, in each direction.
const BUFFER_LEN: usize = 256 * 1024;
const H2_STREAMS: u32 = 256;
const H2_STREAM_WINDOW: u32 = 1 << 20;
const H2_CONNECTION_WINDOW: u32 = 8 << 20;
const LINGER: Duration = Duration::from_secs(2);

/// What answers the requests of one listener.
pub(crate) trait Answer: Copy + Send + Sync + Unpin + 'static {
    fn answer(self, peer: Arc<Peer>, request: Request) -> impl Future<Output = Response> + Send + 'static;
}

impl<A, F> Answer for A
where
    A: Fn(Arc<Peer>, Request) -> F + Copy + Send + Sync + Unpin + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    fn answer(self, peer: Arc<Peer>, request: Request) -> impl Future<Output = Response> + Send + 'static {
        self(peer, request)
    }
}

/// The open connections of one listener.
#[derive(Default)]
pub struct Connections {
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Connections {
    pub fn serve(&self, socket: Socket, listener: &Listener, mut peer: Peer, answer: impl Answer) {
        // A token of its own, so that connections share no lock.
        let (closing, tls) = (self.closing.child_token(), listener.tls.clone());
        let has_proxy_header = listener.has_proxy_header && peer.is_trusted_proxy;
        let connection =
            move |peer, closing| Connection { peer: Arc::new(peer), progress: Progress::new(), closing, answer };
        if tls.is_none() && !has_proxy_header {
            return drop(self.tasks.spawn(connection(peer, closing).serve_http1(socket)));
        }
        self.tasks.spawn(async move {
            let deadline = peer.relay.settings.timeouts.head_timeout;
            let greet = Box::pin(timeout(deadline, handshake::greet(&mut peer, socket, has_proxy_header, tls)));
            match closing.run_until_cancelled(greet).await {
                Some(Ok(Some((socket, true)))) => Box::pin(connection(peer, closing).serve_http2(socket)).await,
                Some(Ok(Some((socket, false)))) => connection(peer, closing).serve_http1(socket).await,
                _ => {}
            }
        });
    }

    /// Closes each connection once its open requests are answered. Returns whether all did so within `deadline`.
    pub async fn close(&self, deadline: Duration) -> bool {
        self.closing.cancel();
        self.tasks.close();
        timeout(deadline, self.tasks.wait()).await.is_ok()
    }
}

struct Connection<A> {
    peer: Arc<Peer>,
    progress: Progress,
    closing: CancellationToken,
    answer: A,
}

impl<A: Answer> Service<http::Request<Incoming>> for &Connection<A> {
    type Response = Response;
    type Error = Infallible;
    type Future = futures_util::future::BoxFuture<'static, Result<Response, Infallible>>;

    fn call(&self, request: http::Request<Incoming>) -> Self::Future {
        let mut request = request.map(Body::from);
        let open = self.progress.begin(&mut request);
        self.answer.answer(self.peer.clone(), request).map(|response| Ok(open.answer(response))).boxed()
    }
}

impl<A: Answer> Connection<A> {
    /// Heads somewhat over the limit are let through, to be refused by name.
    fn max_head(&self) -> usize {
        2 * self.peer.relay.settings.limits.max_head
    }

    async fn serve_http1(self, socket: Socket) {
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(self.max_head())
            .max_buf_size(BUFFER_LEN.max(self.max_head()))
            .serve_connection(TokioIo::new(Observed { socket, observer: self.progress.clone() }), &self);
        let poll =
            |connection: &mut http1::Connection<_, _>, cx: &mut Context<'_>| connection.poll_without_shutdown(cx);
        let Some(outcome) = self.drive(&mut connection, poll, |it| Pin::new(it).graceful_shutdown()).await else {
            return;
        };

        let (socket, early) = {
            let parts = connection.into_parts();
            (parts.io.into_inner().socket, parts.read_buf)
        };
        let (takeover, is_http10) = {
            let mut state = self.progress.state();
            (state.takeover.take(), state.is_http10)
        };
        match takeover {
            // In a task of its own, so that a link does not keep this one's memory.
            Some(takeover) => _ = self.peer.relay.upgraded.spawn(takeover(prepend(&early, socket))),
            None if is_http10 && outcome.is_err_and(|error| error.is_user()) => reset(socket),
            None => linger(socket).await,
        }
    }

    async fn serve_http2(self, socket: Socket) {
        let mut connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.peer.relay.settings.timeouts.idle_timeout)
            .max_header_list_size(self.max_head().try_into().unwrap_or(u32::MAX))
            .max_concurrent_streams(H2_STREAMS)
            .max_pending_accept_reset_streams(H2_STREAMS as usize)
            .initial_stream_window_size(H2_STREAM_WINDOW)
            .initial_connection_window_size(H2_CONNECTION_WINDOW)
            .max_send_buf_size(BUFFER_LEN)
            .serve_connection(TokioIo::new(socket), &self);
        self.drive(&mut connection, |it, cx| it.poll_unpin(cx), |it| Pin::new(it).graceful_shutdown()).await;
    }

    /// Polls the connection to its end, asking it to `finish` at shutdown or when it is idle. Gives up on a slow head, and
    /// on a caller who then stays idle.
    async fn drive<C>(
        &self,
        connection: &mut C,
        poll: impl Fn(&mut C, &mut Context<'_>) -> Poll<hyper::Result<()>>,
        finish: impl Fn(&mut C),
    ) -> Option<hyper::Result<()>> {
        let repoll = Repoll::for_this_task().await;
        let mut closing = pin!(self.closing.cancelled().fuse());
        let overdue = || self.progress.overdue(&self.peer.relay.settings.timeouts, Instant::now());
        let (mut deadline, mut was_idle) = (pin!(overdue()), false);
        loop {
            tokio::select! {
                biased;
                outcome = poll_fn(|_| repoll.poll(|cx| poll(connection, cx))) => return Some(outcome),
                () = &mut closing => {}
                phase = &mut deadline => {
                    if matches!(phase, Phase::Head(_)) || std::mem::replace(&mut was_idle, true) {
                        return None;
                    }
                    deadline.set(overdue());
                }
            }
            finish(connection);
        }
    }
}

/// Closing with bytes unread resets the connection, and the caller could lose a refusal that it has not read yet.
async fn linger(mut socket: Socket) {
    let drain = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    _ = timeout(LINGER, drain).await;
}
