//! The host's end of a `json` link: each `#request` goes to the handler, and its answer goes back whole.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{Either, maybe_done, select};
use http::header::ACCEPT_ENCODING;
use http::{HeaderValue, StatusCode};
use http_body_util::LengthLimitError;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_websockets::Message;

use super::frame::Frame;
use super::streams::{Close, Stream, Streams};
use super::{MAX_FRAME_LEN, bridge, request, response};
use crate::exchange::{
    Body, Budget, ErrorName, Failure, Handler, Request, Response, Socket, headers, respond, respond_error, websocket,
};
use crate::link::wire::{End, Wire, frame_text};
use crate::link::{Ended, Goodbye};
use crate::text::causes;

/// How other relays ask whether the host is alive.
const PROBE_PATH: &str = "/xrpc/com.publicdomainrelay.temp.keepalive.ping";
const MAX_RESPONSE_LEN: usize = 32 << 20;
/// The link never says that a caller has left, so work that outlasts any caller is ended.
const ANSWER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_STREAM_BYTES: usize = 128 << 20;
const STREAM_BUFFER_LEN: usize = 128 << 10;
/// The link cannot tell the relay to stop sending. Requests that were on their way are served, later ones refused.
const STRAGGLER_WAIT: Duration = Duration::from_secs(1);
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
        let mut wire = Wire::as_client(socket, MAX_FRAME_LEN);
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
        let mut drain = pin!(maybe_done(drain));
        let budget = Budget::new(MAX_STREAM_BYTES);
        let mut end = Answering {
            handler,
            answers: JoinSet::new(),
            streams: Streams::new(&budget),
            budget,
            draining_since: None,
        };
        let ended = poll_fn(|cx| {
            if drain.as_mut().poll(cx).is_ready() {
                end.draining_since.get_or_insert_with(Instant::now);
            }
            match self.wire.poll_run(cx, &mut end) {
                Poll::Pending if end.draining_since.is_some() && end.is_idle() && self.wire.is_flushed() => {
                    Poll::Ready(Ended::Here(Goodbye::SHUTDOWN))
                }
                other => other,
            }
        })
        .await;
        drop(end);
        match ended {
            // The last answers may still be on their way.
            Ended::Here(Goodbye::SHUTDOWN) => {
                self.wire.close_patiently(Goodbye::SHUTDOWN.code, Goodbye::SHUTDOWN.reason).await
            }
            _ => self.wire.finish(&ended).await,
        }
        ended
    }
}

struct Answering<H> {
    handler: Arc<H>,
    /// A request's task ends with its answer, a stream's with nothing.
    answers: JoinSet<Option<Vec<u8>>>,
    streams: Streams,
    budget: Arc<Budget>,
    draining_since: Option<Instant>,
}

impl<H: Handler> End for Answering<H> {
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message> {
        while let Poll::Ready(Some(answer)) = self.answers.poll_join_next(cx) {
            if let Ok(Some(frame)) = answer {
                return Poll::Ready(Message::text(frame));
            }
        }
        self.streams.poll_outgoing(cx).map(Message::text)
    }

    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.streams.poll_may_read(cx)
    }

    fn receive(&mut self, message: Message) {
        let Some(frame) = frame_text(&message).and_then(|text| Frame::parse(text).ok()) else { return };
        match frame.kind() {
            // A relay that does not even read the refusals gets no more of them.
            "request" | "subscribe" if self.answers.len() > 2 * MAX_OPEN_REQUESTS => {}
            "request" => self.answer(frame),
            "subscribe" => self.open_stream(&frame),
            _ => self.streams.receive(&frame),
        }
    }
}

impl<H: Handler> Answering<H> {
    fn is_idle(&self) -> bool {
        self.answers.is_empty() && self.streams.is_idle()
    }

    fn check_room(&self) -> Result<(), Failure> {
        if self.draining_since.is_some_and(|since| since.elapsed() > STRAGGLER_WAIT) {
            return Err(ErrorName::HostOffline.because("the host is shutting down, and did not read the request"));
        }
        let busy = || ErrorName::HostBusy.because("the host has too many open requests");
        if self.answers.len() < MAX_OPEN_REQUESTS { Ok(()) } else { Err(busy()) }
    }

    fn open_stream(&mut self, frame: &Frame<'_>) {
        let (Some(id), Some(nsid)) = (&frame.subscription_id, &frame.nsid) else { return };
        let request = self.check_room().and_then(|()| request::decode_head(&format!("/xrpc/{}", &**nsid), frame));
        let stream = self.streams.open(id, "subscriptionClose");
        self.answers.spawn(serve_stream(self.handler.clone(), request, stream, self.budget.clone()));
    }

    fn answer(&mut self, mut frame: Frame<'_>) {
        let Some(id) = frame.request_id.take().map(|id| id.0.into_owned()) else { return };
        let request = self.check_room().and_then(|()| request::decode(frame));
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
                Ok(frame) => Some(frame),
                Err(what) => encode(&id, not_carried(&what)).await.ok(),
            }
        });
    }
}

/// Shows the handler a stream as the WebSocket request that it was.
async fn serve_stream(
    handler: Arc<impl Handler>,
    request: Result<Request, Failure>,
    mut stream: Stream,
    budget: Arc<Budget>,
) -> Option<Vec<u8>> {
    let mut response = match request {
        Ok(mut request) => {
            request.headers_mut().extend(websocket::request_headers());
            stream.farewell = Close::new(1011, "the origin did not answer");
            timeout(ANSWER_DEADLINE, handler.handle(request)).await.ok()?
        }
        Err(failure) => failure.to_response(),
    };
    stream.farewell = Close::new(1011, &format!("the origin answered {}", response.status()));
    let takeover = response.body_mut().take_takeover()?;
    let (near, far) = tokio::io::duplex(STREAM_BUFFER_LEN);
    let (bridge, origin) = (pin!(bridge::to_origin(Box::new(near), stream, budget)), takeover(Box::new(far)));
    match select(bridge, origin).await {
        Either::Left(((), origin)) => _ = timeout(websocket::PATIENT_CLOSE, origin).await,
        Either::Right(((), bridge)) => bridge.await,
    }
    None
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
