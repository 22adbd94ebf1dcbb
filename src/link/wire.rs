//! The WebSocket under a `json` link, one of its streams or an event channel: batched writes, pings, and reads that a
//! blocked write never stops.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::time::Instant;
use tokio_websockets::{ClientBuilder, Limits, Message, ServerBuilder, WebSocketStream};

use crate::exchange::websocket::MAX_UNSENT_PONGS;
use crate::exchange::{Charge, Socket, time_earned, websocket};
use crate::link::liveness::{self, Metered, Pulse, Silence};
use crate::link::{Ended, Goodbye};
use crate::text::excerpt;

/// A frame cannot be withdrawn once it is in a batch, so batches are no larger than pays off.
const BATCH_LEN: usize = 96 * 1024;
/// The header and mask of a host's ping or pong.
const CONTROL_OVERHEAD: usize = 6;
/// A smaller part of a message is not worth counting.
const UNCHARGED_LEN: usize = 64 * 1024;
/// A counted message has this long to arrive, besides the time that its size earns.
const ARRIVAL_ALLOWANCE: Duration = Duration::from_secs(60);

/// What one end does with text and binary messages.
pub trait End {
    /// The next message to send.
    fn poll_outgoing(&mut self, cx: &mut Context<'_>) -> Poll<Message>;
    /// Ready when it can take another message.
    fn poll_may_read(&mut self, cx: &mut Context<'_>) -> Poll<()>;
    fn receive(&mut self, message: Message);
}

pub struct Wire {
    socket: WebSocketStream<Metered>,
    pub pulse: Pulse,
    needs_flush: bool,
    unsent_pongs: usize,
    /// How many of the bytes read belong to finished messages.
    bytes_finished: u64,
    /// For the message that is still arriving.
    arriving: Option<Charge>,
    /// When that charge began.
    arriving_since: Option<Instant>,
}

impl Wire {
    pub fn as_server(socket: Socket, max_len: usize, arriving: Charge) -> Self {
        Self::new(socket, Some(arriving), |socket| ServerBuilder::new().limits(limits(max_len)).serve(socket))
    }

    pub fn as_client(socket: Socket, max_len: usize) -> Self {
        Self::new(socket, None, |socket| ClientBuilder::new().limits(limits(max_len)).take_over(socket))
    }

    fn new(socket: Socket, arriving: Option<Charge>, open: impl FnOnce(Metered) -> WebSocketStream<Metered>) -> Self {
        let (socket, pulse) = liveness::watch(socket);
        let socket = open(socket);
        Self { socket, pulse, needs_flush: false, unsent_pongs: 0, bytes_finished: 0, arriving, arriving_since: None }
    }

    /// Moves frames both ways until the link ends.
    pub fn poll_run(&mut self, cx: &mut Context<'_>, end: &mut impl End) -> Poll<Ended> {
        loop {
            if end.poll_may_read(cx).is_pending() {
                self.pulse.excuse();
                break;
            }
            match self.poll_frame(cx) {
                Poll::Ready(Ok(message)) => end.receive(message),
                Poll::Ready(Err(ended)) => return Poll::Ready(ended),
                Poll::Pending => break,
            }
        }
        while let Poll::Ready(silence) = self.pulse.poll_silence(cx) {
            match silence {
                Silence::NeedsPing => self.queue(Message::ping(Bytes::new())),
                Silence::Dead => return Poll::Ready(Ended::Here(Goodbye::SILENT)),
            }
        }
        self.poll_write(cx, end)
    }

    /// Sends what is queued, and waits for the next message.
    pub async fn next_frame(&mut self) -> Result<Message, Ended> {
        self.socket.flush().await.map_err(broken)?;
        std::future::poll_fn(|cx| self.poll_frame(cx)).await
    }

    pub fn set_max_len(&mut self, max_len: usize) {
        *self.socket.limits_mut() = limits(max_len);
    }

    /// The next text or binary message.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message, Ended>> {
        loop {
            let Poll::Ready(next) = self.socket.poll_next_unpin(cx) else { return self.charge_arriving().map(Err) };
            let message = next.ok_or_else(|| Ended::Broken("the connection closed".into()))?.map_err(broken)?;
            if let Some((code, reason)) = message.as_close() {
                return Poll::Ready(Err(Ended::There { code: code.into(), reason: excerpt(reason) }));
            } else if message.is_text() || message.is_binary() {
                (self.bytes_finished, self.arriving_since) = (self.pulse.bytes_read(), None);
                return Poll::Ready(Ok(message));
            }
            self.bytes_finished += (CONTROL_OVERHEAD + message.as_payload().len()) as u64;
            if message.is_ping() {
                self.needs_flush = true;
                self.unsent_pongs += 1;
                if self.unsent_pongs > MAX_UNSENT_PONGS {
                    return Poll::Ready(Err(Ended::Here(Goodbye::OVERLOADED)));
                }
            }
        }
    }

    fn charge_arriving(&mut self) -> Poll<Ended> {
        let Some(charge) = &mut self.arriving else { return Poll::Pending };
        let excess =
            (self.pulse.bytes_read().saturating_sub(self.bytes_finished) as usize).saturating_sub(UNCHARGED_LEN);
        charge.set(excess);
        if excess == 0 {
            return Poll::Pending;
        }
        // A trickle would hold the room for ever. The pulse wakes this task if nothing else does.
        let earned = ARRIVAL_ALLOWANCE + time_earned(excess);
        if self.arriving_since.get_or_insert_with(Instant::now).elapsed() > earned {
            return Poll::Ready(Ended::Here(Goodbye::TRICKLED));
        }
        if charge.has_room() { Poll::Pending } else { Poll::Ready(Ended::Here(Goodbye::OVERLOADED)) }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, end: &mut impl End) -> Poll<Ended> {
        let mut may_have_more = true;
        loop {
            if self.needs_flush {
                if let Err(error) = ready!(self.socket.poll_flush_unpin(cx)) {
                    return Poll::Ready(broken(error));
                }
                (self.needs_flush, self.unsent_pongs) = (false, 0);
            }
            if !may_have_more {
                return Poll::Pending;
            }
            let mut batch_len = 0;
            while batch_len < BATCH_LEN
                && let Poll::Ready(message) = end.poll_outgoing(cx)
            {
                batch_len += CONTROL_OVERHEAD + message.as_payload().len();
                self.queue(message);
            }
            may_have_more = batch_len >= BATCH_LEN;
        }
    }

    pub fn queue(&mut self, message: Message) {
        // It fails only on a socket that has closed, which the next read reports.
        _ = self.socket.start_send_unpin(message);
        self.needs_flush = true;
    }

    pub fn is_flushed(&self) -> bool {
        !self.needs_flush
    }

    pub async fn finish(&mut self, ended: &Ended) {
        let goodbye = if let Ended::Here(goodbye) = ended { *goodbye } else { Goodbye::SHUTDOWN };
        websocket::close(&mut self.socket, goodbye.code, goodbye.reason, websocket::BRIEF_CLOSE).await;
    }

    pub async fn close_patiently(&mut self, code: u16, reason: &str) {
        websocket::close(&mut self.socket, code, reason, websocket::PATIENT_CLOSE).await;
    }
}

fn limits(max_len: usize) -> Limits {
    Limits::default().max_payload_len(Some(max_len))
}

pub fn frame_text(message: &Message) -> Option<&str> {
    // The library takes a text for valid if its last fragment is empty, even when that ends it within a character.
    simdutf8::basic::from_utf8(message.as_payload()).ok()
}

fn broken(error: tokio_websockets::Error) -> Ended {
    match error {
        tokio_websockets::Error::PayloadTooLong { .. } => Ended::Here(Goodbye::TOO_LARGE),
        other => Ended::Broken(other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::exchange::Budget;

    struct Silent;

    impl End for Silent {
        fn poll_outgoing(&mut self, _: &mut Context<'_>) -> Poll<Message> {
            Poll::Pending
        }

        fn poll_may_read(&mut self, _: &mut Context<'_>) -> Poll<()> {
            Poll::Ready(())
        }

        fn receive(&mut self, _: Message) {}
    }

    fn server() -> (Wire, tokio::io::DuplexStream) {
        let (near, far) = tokio::io::duplex(1 << 20);
        (Wire::as_server(Box::new(near), 64 << 20, Charge::new(&Budget::new(64 << 20))), far)
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_message_that_trickles_in_ends_the_link() {
        let ((mut wire, mut host), started) = (server(), Instant::now());
        tokio::spawn(async move {
            let head = [&[0x82, 0xff][..], &(8_u64 << 20).to_be_bytes(), &[0; 4]].concat();
            host.write_all(&[head, vec![0; 128 << 10]].concat()).await.unwrap();
            for _ in 0..100 {
                tokio::time::sleep(Duration::from_secs(5)).await;
                host.write_all(&[0]).await.unwrap();
            }
        });
        let ended = std::future::poll_fn(|cx| wire.poll_run(cx, &mut Silent)).await;
        assert!(matches!(ended, Ended::Here(Goodbye::TRICKLED)), "{ended}");
        assert!((60..75).contains(&started.elapsed().as_secs()));
    }

    #[tokio::test]
    async fn a_text_that_ends_within_a_character_is_no_text() {
        let (mut wire, mut host) = server();
        host.write_all(&[0x01, 0x81, 0, 0, 0, 0, 0xf0, 0x80, 0x80, 0, 0, 0, 0]).await.unwrap();
        assert!(wire.next_frame().await.ok().is_none_or(|message| frame_text(&message).is_none()));
    }
}
