//! Noticing a dead peer: any byte from it is a sign of life, and a quiet link is pinged.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use crate::exchange::{Observed, Observer, Socket};

const TICK: Duration = Duration::from_secs(10);
/// So a dead link is found 30 to 40 s after its last byte.
const QUIET_TICKS_UNTIL_DEAD: u8 = 3;

/// Wraps `socket` so that the returned pulse can watch it.
pub fn watch(socket: Socket) -> (Metered, Pulse) {
    let meter = Arc::new(Meter::default());
    let pulse = Pulse { meter: meter.clone(), tick: Box::pin(tokio::time::sleep(TICK)), signs: 0, quiet_ticks: 0 };
    (meter.wrap(socket), pulse)
}

#[derive(Default)]
pub struct Meter {
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    /// Times that a full socket took bytes again. A ping can wait long behind a large message, but only a
    /// live peer makes room.
    unblockings: AtomicU64,
}

impl Meter {
    pub fn wrap(self: Arc<Self>, socket: Socket) -> Metered {
        Observed { socket, observer: Metering { meter: self, is_blocked: false } }
    }

    /// Bytes read and written.
    pub fn traffic(&self) -> (u64, u64) {
        (self.bytes_read.load(Relaxed), self.bytes_written.load(Relaxed))
    }
}

pub struct Pulse {
    pub meter: Arc<Meter>,
    tick: Pin<Box<Sleep>>,
    signs: u64,
    quiet_ticks: u8,
}

pub enum Silence {
    NeedsPing,
    Dead,
}

impl Pulse {
    pub fn bytes_read(&self) -> u64 {
        self.meter.bytes_read.load(Relaxed)
    }

    pub fn unblockings(&self) -> u64 {
        self.meter.unblockings.load(Relaxed)
    }

    /// This end is not reading, so the peer's silence means nothing.
    pub fn excuse(&mut self) {
        self.quiet_ticks = 0;
    }

    pub fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<Silence> {
        loop {
            ready!(self.tick.as_mut().poll(cx));
            self.tick.as_mut().reset(Instant::now() + TICK);
            let signs = self.bytes_read() + self.unblockings();
            if std::mem::replace(&mut self.signs, signs) != signs {
                self.quiet_ticks = 0;
                continue;
            }
            self.quiet_ticks += 1;
            return Poll::Ready(if self.quiet_ticks < QUIET_TICKS_UNTIL_DEAD {
                Silence::NeedsPing
            } else {
                Silence::Dead
            });
        }
    }
}

pub type Metered = Observed<Metering>;

pub struct Metering {
    meter: Arc<Meter>,
    pub is_blocked: bool,
}

impl Observer for Metering {
    fn read(&mut self, bytes: usize) {
        self.meter.bytes_read.fetch_add(bytes as u64, Relaxed);
    }

    fn wrote(&mut self, _: &mut Context<'_>, outcome: Poll<std::io::Result<usize>>) -> Poll<std::io::Result<usize>> {
        if std::mem::replace(&mut self.is_blocked, outcome.is_pending()) && outcome.is_ready() {
            self.meter.unblockings.fetch_add(1, Relaxed);
        }
        if let Poll::Ready(Ok(bytes)) = outcome {
            self.meter.bytes_written.fetch_add(bytes as u64, Relaxed);
        }
        outcome
    }
}
