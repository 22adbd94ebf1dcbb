//! How far a connection has come, and whether it is taking too long.

use std::sync::Arc;

use http::Version;
use http_body::Body as _;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::Timeouts;
use crate::exchange::{Observer, Request, Response, Takeover};

/// A smaller body has arrived before anything can answer it.
const LONG_UPLOAD_LEN: u64 = 16 * 1024;

#[derive(Clone)]
pub struct Progress(Arc<Mutex<State>>);

pub struct State {
    open: usize,
    phase: Phase,
    pub takeover: Option<Takeover>,
    /// An HTTP/1.0 body may be ended by the connection's close alone.
    pub is_http10: bool,
}

#[derive(Clone, Copy)]
pub enum Phase {
    Idle(Instant),
    Head(Instant),
    Busy,
}

impl Progress {
    /// The first request's head is due from now on.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            open: 0,
            phase: Phase::Head(Instant::now()),
            takeover: None,
            is_http10: false,
        })))
    }

    pub fn state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Keeps the connection busy until both the request's body and the response's have ended.
    pub fn begin(&self, request: &mut Request) -> OpenRequest {
        if request.body().size_hint().upper().is_none_or(|len| len > LONG_UPLOAD_LEN) {
            *request.body_mut() = std::mem::take(request.body_mut()).holding(self.open(request.version()));
        }
        self.open(request.version())
    }

    fn open(&self, version: Version) -> OpenRequest {
        let mut state = self.state();
        state.open += 1;
        (state.phase, state.is_http10) = (Phase::Busy, version == Version::HTTP_10);
        OpenRequest(self.clone())
    }

    /// Completes when the connection has spent too long in one phase. One coarse timer serves all its requests.
    pub async fn overdue(&self, timeouts: &Timeouts) -> Phase {
        loop {
            let (now, phase) = (Instant::now(), self.state().phase);
            // A phase that starts after now cannot be overdue before this.
            let next_look = now + timeouts.head_timeout.min(timeouts.idle_timeout);
            let deadline = match phase {
                Phase::Idle(since) => since + timeouts.idle_timeout,
                Phase::Head(since) => since + timeouts.head_timeout,
                Phase::Busy => next_look,
            };
            if deadline <= now {
                return phase;
            }
            sleep_until(deadline.min(next_look)).await;
        }
    }
}

/// On HTTP/1, the first byte after a pause starts a head.
impl Observer for Progress {
    fn read(&mut self, _bytes: usize) {
        if let phase @ Phase::Idle(_) = &mut self.state().phase {
            *phase = Phase::Head(Instant::now());
        }
    }
}

pub struct OpenRequest(Progress);

impl OpenRequest {
    pub fn answer(self, mut response: Response) -> Response {
        if let Some(takeover) = response.body_mut().take_takeover() {
            self.0.state().takeover = Some(takeover);
        }
        response.map(|body| body.holding(self))
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.open -= 1;
        if state.open == 0 {
            state.phase = Phase::Idle(Instant::now());
        }
    }
}
