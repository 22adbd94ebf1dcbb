//! How far a connection has come, and whether it is taking too long.

use std::sync::Arc;

use http::Version;
use http_body::Body as _;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::stall::{COPY_LEN, Direction, PIECE_LEN, Watch};
use crate::exchange::{Body, Observer, Request, Response, Takeover};
use crate::relay::Timeouts;

/// A smaller body has arrived before anything can answer it.
const LONG_UPLOAD_LEN: u64 = 16 * 1024;

#[derive(Clone)]
pub struct Progress(Arc<Mutex<State>>);

pub struct State {
    open: usize,
    phase: Phase,
    /// Bodies that only the caller keeps open.
    watched: Vec<Watch>,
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
            watched: Vec::new(),
            takeover: None,
            is_http10: false,
        })))
    }

    pub fn state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Keeps the connection busy until both the request's body and the response's have ended.
    pub fn begin(&self, request: &mut Request) -> OpenRequest {
        let mut open = self.open(request.version());
        if request.body().size_hint().upper().is_none_or(|len| len > LONG_UPLOAD_LEN) {
            *request.body_mut() = std::mem::take(request.body_mut()).holding(self.open(request.version()));
            open.upload = Some(Watch::new(request.body_mut(), Direction::Upload));
        }
        open
    }

    fn open(&self, version: Version) -> OpenRequest {
        let mut state = self.state();
        state.open += 1;
        (state.phase, state.is_http10) = (Phase::Busy, version == Version::HTTP_10);
        OpenRequest { progress: self.clone(), version, upload: None }
    }

    fn watch(&self, watch: Watch) {
        let watched = &mut self.state().watched;
        if watched.len() == watched.capacity() {
            watched.retain(Watch::is_in_use);
        }
        watched.push(watch);
    }

    /// Completes when the connection has spent too long in one phase. Idle time counts from `not_before` at the
    /// earliest. One coarse timer serves all its requests.
    pub async fn overdue(&self, timeouts: &Timeouts, not_before: Instant) -> Phase {
        loop {
            // Not under the lock, which dropping a body takes.
            let mut watched = std::mem::take(&mut self.state().watched);
            watched.retain(|watch| watch.goes_on(timeouts.idle_timeout));
            self.state().watched.append(&mut watched);

            let (now, phase) = (Instant::now(), self.state().phase);
            // A phase that starts after now cannot be overdue before this.
            let next_look = now + timeouts.head_timeout.min(timeouts.idle_timeout);
            let deadline = match phase {
                Phase::Idle(since) => since.max(not_before) + timeouts.idle_timeout,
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

pub struct OpenRequest {
    progress: Progress,
    version: Version,
    /// It may pause for as long as the answer goes on.
    upload: Option<Watch>,
}

impl OpenRequest {
    pub fn answer(self, mut response: Response) -> Response {
        if let Some(takeover) = response.body_mut().take_takeover() {
            self.progress.state().takeover = Some(takeover);
        }
        let direction = match response.body().as_whole() {
            Some(body) if self.version == Version::HTTP_2 && body.len() > COPY_LEN => Direction::DownloadInCopies,
            Some(body) if body.len() <= PIECE_LEN => return response,
            _ => Direction::Download,
        };
        let progress = self.progress.clone();
        // As a stream, even a whole body keeps its guard.
        *response.body_mut() = Body::stream(std::mem::take(response.body_mut())).holding(self);
        progress.watch(Watch::new(response.body_mut(), direction));
        response
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        if let Some(upload) = self.upload.take().filter(Watch::is_in_use) {
            self.progress.watch(upload);
        }
        let mut state = self.progress.state();
        state.open -= 1;
        if state.open == 0 {
            state.phase = Phase::Idle(Instant::now());
        }
    }
}
