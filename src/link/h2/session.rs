//! What both ends do for the connection as a whole: pings, windows and flushing.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::time::Sleep;

use super::batch::Batched;
use super::inbound::{Inbound, NARROW_WINDOW, WIDE_WINDOW};
use crate::exchange::{Charge, Socket};
use crate::link::liveness::{self, Pulse, Silence};
use crate::link::{Ended, Goodbye};
use crate::text::excerpt;

const NARROW_ABOVE: usize = 48 << 20;
const WIDEN_BELOW: usize = 24 << 20;
/// What a link may still grow to when the relay's budget is spent: a little over one stalled stream.
const SHED_ABOVE: usize = 8 << 20;
const COUNT_EVERY_BYTES: u64 = 1 << 20;
const RECOUNT_AFTER: Duration = Duration::from_millis(250);

pub struct Session {
    pub socket: Batched,
    pub inbound: Inbound,
    pub pings: Option<PingPong>,
    pub pulse: Pulse,
    window: u32,
    unread: Charge,
    counted_at: u64,
    /// Runs only while something is unread.
    recount: Option<Pin<Box<Sleep>>>,
}

impl Session {
    pub fn new(socket: Socket, unread: Charge) -> Self {
        let (socket, pulse) = liveness::watch(socket);
        let (socket, inbound) = (Batched::new(socket), Inbound::default());
        Self { socket, inbound, pings: None, pulse, window: WIDE_WINDOW, unread, counted_at: 0, recount: None }
    }

    /// Call it after each poll of the connection. `resize` sets the window of all streams.
    pub fn poll_upkeep(
        &mut self,
        cx: &mut Context<'_>,
        resize: impl FnOnce(u32) -> Result<(), h2::Error>,
    ) -> Poll<Ended> {
        if let Poll::Ready(Err(error)) = self.socket.poll_send(cx) {
            return Poll::Ready(Ended::Broken(error.to_string()));
        }
        while let Poll::Ready(silence) = self.pulse.poll_silence(cx) {
            let (Silence::NeedsPing, Some(pings)) = (silence, &mut self.pings) else {
                return Poll::Ready(Ended::Here(Goodbye::SILENT));
            };
            // The last pong must be collected first. The pulse has counted its bytes already.
            _ = pings.poll_pong(cx);
            _ = pings.send_ping(Ping::opaque());
        }
        let is_due = self.recount.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready());
        if !is_due && self.pulse.bytes_read() - self.counted_at < COUNT_EVERY_BYTES {
            return Poll::Pending;
        }

        let (unread, before, has_room) = (self.inbound.unread(), self.unread.bytes(), self.unread.has_room());
        if !has_room && unread > before.max(SHED_ABOVE) {
            return Poll::Ready(Ended::Here(Goodbye::OVERLOADED));
        }
        self.unread.set(unread);
        self.counted_at = self.pulse.bytes_read();
        let limit = if self.window == WIDE_WINDOW { NARROW_ABOVE } else { WIDEN_BELOW };
        let window = if unread > limit || !has_room { NARROW_WINDOW } else { WIDE_WINDOW };
        // It fails while an earlier change is unacknowledged; the next count tries again.
        if window != self.window && resize(window).is_ok() {
            self.window = window;
        }
        let is_settled = unread == 0 && self.window == WIDE_WINDOW;
        self.recount = (!is_settled).then(|| Box::pin(tokio::time::sleep(RECOUNT_AFTER)));
        // The new timer and any new settings need a poll.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

pub fn ended(result: Result<(), h2::Error>) -> Ended {
    match result {
        Ok(()) => Ended::Closed(String::new()),
        // `h2` gives the relay's reason only as part of this text.
        Err(error) => match error.to_string().split_once(" (b\"").filter(|_| error.is_go_away() && error.is_remote()) {
            Some((_, reason)) => Ended::Closed(excerpt(reason.trim_end_matches("\")"))),
            None => Ended::Broken(error.to_string()),
        },
    }
}
