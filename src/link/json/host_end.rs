//! The host's end of a `json` link: each `#request` goes to the handler, and its answer goes back whole.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderValue, StatusCode};
use http_body_util::LengthLimitError;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::frame::Frame;
use super::wire::{End, Wire, frame_text};
use super::{request, response};
use crate::exchange::{Body, ErrorName, Handler, Request, Response, Socket, headers, respond, respond_error};
use crate::link::{Ended, Goodbye};
use crate::text::causes;

/// How other relays ask whether the host is alive.
const PROBE_PATH: &str = "/xrpc/com.publicdomainrelay.temp.keepalive.ping";
const MAX_RESPONSE_LEN: usize = 32 << 20;
/// The link never says that a caller has left, so work that outlasts any caller is ended.
const ANSWER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_OPEN_REQUESTS: usize = 4096;

/// A link on which the relay has admitted this host.
pub struct HostEnd {
    wire: Wire,
    /// Whether the relay checks callbacks and keeps callers from writing its headers.
    pub has_gate: bool,
}

impl HostEnd {
    /// Waits for the relay's verdict.
    pub async fn registered(socket: Socket) -> Result<Self, Ended> {
        let mut wire = Wire::at_host(socket);
        loop {
            let message = poll_fn(|cx| wire.poll_frame(cx)).await?;
            let frame = frame_text(&message).and_then(|text| Frame::parse(text).ok());
            if let Some(frame) = frame.filter(|frame| frame.kind() == "registered") {
                return Ok(Self { wire, has_gate: frame.gate });
            }
        }
    }

    /// Serves until the link ends, or until `drain` has completed and no request is open.
    pub async fn serve(mut self, handler: Arc<impl Handler>, drain: impl Future<Output = ()>) -> Ended {
        let mut drain = pin!(futures_util::future::maybe_done(drain));
        let mut end = Answering { handler, answers: JoinSet::new() };
        let ended = poll_fn(|cx| match self.wire.poll_run(cx, &mut end) {
            Poll::Pending if drain.as_mut().poll(cx).is_ready() && end.answers.is_empty() && self.wire.is_flushed() => {
                Poll::Ready(Ended::Here(Goodbye::SHUTDOWN))
            }
            other => other,
        })
        .await;
        drop(end);
        self.wire.finish(&ended).await;
        ended
    }
}

struct Answering<H> {
    handler: Arc<H>,
    answers: JoinSet<Vec<u8>>,
}

impl<H: Handler> End for Answering<H> {
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        // With nothing open there is nothing to wait for: the next request comes through `receive`.
        while let Some(answer) = ready!(self.answers.poll_join_next(cx)) {
            if let Ok(frame) = answer {
                return Poll::Ready(frame.into());
            }
        }
        Poll::Pending
    }

    fn receive(&mut self, text: &str) {
        let Some(mut frame) = Frame::parse(text).ok().filter(|frame| frame.kind() == "request") else { return };
        let Some(id) = frame.request_id.take().map(|id| id.0.into_owned()) else { return };
        let request = match self.answers.len() {
            ..MAX_OPEN_REQUESTS => request::decode(frame),
            // A relay that does not even read the refusals gets no more of them.
            open if open > 2 * MAX_OPEN_REQUESTS => return,
            _ => Err(ErrorName::HostBusy.because("the host has too many open requests")),
        };
        let handler = self.handler.clone();
        self.answers.spawn(async move {
            let answer = async {
                match request {
                    Ok(request) => encode(&id, handle(&*handler, request).await).await,
                    Err(failure) => encode(&id, failure.to_response()).await,
                }
            };
            let late = |_| Err("an answer that takes over two minutes to end".to_owned());
            match timeout(ANSWER_DEADLINE, answer).await.unwrap_or_else(late) {
                Ok(frame) => frame,
                Err(what) => encode(&id, not_carried(&what)).await.unwrap_or_default(),
            }
        });
    }
}

async fn handle(handler: &impl Handler, mut request: Request) -> Response {
    if request.uri().path() == PROBE_PATH {
        return respond(StatusCode::NO_CONTENT, Body::default());
    }
    // A compressed answer is not text.
    if let Some(accepted) = request.headers_mut().get_mut(ACCEPT_ENCODING) {
        *accepted = HeaderValue::from_static("identity");
    }
    handler.handle(request).await
}

async fn encode(id: &str, response: Response) -> Result<Vec<u8>, String> {
    let (mut head, body) = response.into_parts();
    headers::remove_hop_by_hop(&mut head.headers, |_| false);
    let body = body.read(MAX_RESPONSE_LEN).await.map_err(|error| match error.is::<LengthLimitError>() {
        true => "a body over 32 MiB".to_owned(),
        false => format!("a body that broke off ({})", causes(&*error)),
    })?;
    Ok(response::encode(id, head.status, &head.headers, &body)?)
}

fn not_carried(what: &str) -> Response {
    let message = format!("the host answered, but its json link cannot carry {what}");
    respond_error(StatusCode::BAD_GATEWAY, ErrorName::BadHostResponse.into(), &message)
}
