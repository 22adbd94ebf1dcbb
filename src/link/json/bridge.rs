//! Joins a WebSocket to a stream of the link: a caller's at the relay, the origin's at the host.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use serde::de::IgnoredAny;
use tokio_websockets::Message;

use super::streams::{Close, Stream};
use crate::exchange::{Budget, Charge, Socket};
use crate::link::Ended;
use crate::link::wire::{End, Wire, frame_text};

const MAX_CALLER_MESSAGE_LEN: usize = 4 << 20;
/// Its base64 must fit in a frame.
const MAX_ORIGIN_MESSAGE_LEN: usize = 32 << 20;

pub async fn to_caller(socket: Socket, stream: Stream, budget: Arc<Budget>) {
    let wire = Wire::as_server(socket, MAX_CALLER_MESSAGE_LEN, Charge::new(&budget));
    Bridge { stream, budget, is_at_host: false, close: None }.run(wire).await;
}

pub async fn to_origin(socket: Socket, stream: Stream, budget: Arc<Budget>) {
    Bridge { stream, budget, is_at_host: true, close: None }.run(Wire::as_client(socket, MAX_ORIGIN_MESSAGE_LEN)).await;
}

struct Bridge {
    stream: Stream,
    budget: Arc<Budget>,
    is_at_host: bool,
    /// Set once nothing more is to be written to the WebSocket.
    close: Option<Close>,
}

impl Bridge {
    async fn run(mut self, mut wire: Wire) {
        let ended = poll_fn(|cx| match wire.poll_run(cx, &mut self) {
            Poll::Pending => {
                self.close.take_if(|_| wire.is_flushed()).map_or(Poll::Pending, |close| Poll::Ready(Ok(close)))
            }
            Poll::Ready(ended) => Poll::Ready(Err(ended)),
        });
        let close = ended.await.unwrap_or_else(|ended| match ended {
            Ended::There { code, reason } => Close { code, reason },
            Ended::Here(goodbye) => Close::new(goodbye.code, goodbye.reason),
            Ended::Closed(_) | Ended::Broken(_) => Close::new(1011, "the connection broke"),
        });
        if self.is_at_host {
            self.stream.farewell = close.clone();
        } else if (1007..=1013).contains(&close.code) {
            // A caller's own code is not passed on, but an upload that broke off must not look complete.
            self.stream.farewell.code = 1011;
        }
        drop(self);
        wire.close_patiently(close.code, &close.reason).await;
    }
}

impl End for Bridge {
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message> {
        if self.close.is_none() {
            match ready!(self.stream.poll_receive(cx)) {
                Ok(message) => return Poll::Ready(message),
                Err(close) => self.close = Some(close),
            }
        }
        Poll::Pending
    }

    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.close.is_some() { Poll::Ready(()) } else { self.stream.poll_may_send(cx) }
    }

    fn receive(&mut self, message: Message) {
        let (payload, charge) = (message.as_payload(), Charge::new(&self.budget));
        if !charge.has_room() {
            self.close.get_or_insert_with(|| Close::new(1013, "the relay's queues are full"));
        }
        if self.close.is_some() {
            return;
        }
        // Only JSON from a host can travel as text. Anything else keeps its bytes, and arrives as binary.
        let json = (self.is_at_host && message.is_text()).then(|| frame_text(&message)).flatten();
        let json = json.filter(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
        let mut frame =
            self.stream.frame(json.map_or("subscriptionData", |_| "subscriptionEvent"), payload.len() / 3 * 4);
        match json {
            Some(json) => frame.name("message").raw(json),
            None => frame.name("data").base64(payload),
        };
        self.stream.send(charge.attach(frame.finish().into()));
    }
}
