//! What waits to be sent to one peer. Adding to it never waits.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use serde_json::Value;

use crate::exchange::{Budget, Charge, wake};

/// The budget is shared with other threads, so it is touched once in this many bytes.
const CHARGE_STEP: usize = 32 * 1024;
const MAX_MESSAGE_LEN: usize = 256 * 1024;

pub struct Outbox(Mutex<State>);

struct State {
    /// Frames, a line each.
    lines: Vec<u8>,
    /// How much of `lines` has been taken.
    taken: usize,
    charge: Charge,
    has_overflowed: bool,
    reader: Option<Waker>,
}

/// The peer fell too far behind, and what waited for it is gone.
pub struct Overflow;

impl Outbox {
    pub fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            lines: Vec::new(),
            taken: 0,
            charge: Charge::new(budget),
            has_overflowed: false,
            reader: None,
        })))
    }

    /// Adds a frame that is encoded but for its end, which is `tag_and_brace`.
    pub fn push(&self, start: &[u8], tag_and_brace: &str) {
        let state = &mut *self.0.lock();
        if state.has_overflowed {
            return;
        }
        state.lines.extend_from_slice(start);
        state.lines.extend_from_slice(tag_and_brace.as_bytes());
        state.lines.push(b'\n');
        if state.lines.len() - state.taken > state.charge.bytes() + CHARGE_STEP {
            state.charge.set(state.lines.len() - state.taken);
            if !state.charge.fits() {
                (state.lines, state.taken, state.has_overflowed) = (Vec::new(), 0, true);
                state.charge.set(0);
            }
        }
        wake(state.reader.take());
    }

    pub fn send(&self, frame: &Value) {
        self.push(frame.to_string().as_bytes(), "");
    }

    /// Some whole lines.
    pub fn poll_lines(&self, cx: &mut Context<'_>) -> Poll<Result<Vec<u8>, Overflow>> {
        let state = &mut *self.0.lock();
        if state.has_overflowed {
            return Poll::Ready(Err(Overflow));
        } else if state.lines.is_empty() {
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let waiting = &state.lines[state.taken..];
        let rest_of_line = waiting.iter().skip(MAX_MESSAGE_LEN).position(|&byte| byte == b'\n');
        let lines = match rest_of_line.map(|rest| MAX_MESSAGE_LEN + rest + 1).filter(|&len| len < waiting.len()) {
            Some(len) => {
                let lines = waiting[..len].to_vec();
                state.taken += len;
                if state.taken > state.lines.len() / 2 {
                    state.lines.drain(..std::mem::take(&mut state.taken));
                }
                lines
            }
            None => {
                let mut lines = std::mem::take(&mut state.lines);
                lines.drain(..std::mem::take(&mut state.taken));
                lines
            }
        };
        state.charge.set(state.lines.len() - state.taken);
        Poll::Ready(Ok(lines))
    }

    /// Ready once the peer has fallen too far behind, also while nothing is being taken.
    pub fn poll_overflow(&self, cx: &mut Context<'_>) -> Poll<Overflow> {
        let mut state = self.0.lock();
        state.reader = Some(cx.waker().clone());
        if state.has_overflowed { Poll::Ready(Overflow) } else { Poll::Pending }
    }
}
