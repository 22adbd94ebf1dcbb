//! Bodies that are given up when their caller stands still. TCP cannot tell that of one HTTP/2 stream, of a unix
//! socket, or of an upload whose answer has ended.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::exchange::{Body, BodyError, wake};

/// Each piece that is asked for is a sign of life, so a slow reader of one large frame gives some too.
pub const PIECE_LEN: usize = 256 * 1024;
/// One HTTP/2 frame. An answer of this size is not charged.
pub const COPY_LEN: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Upload,
    Download,
    /// An answer in memory, on HTTP/2. hyper keeps the last piece of a stream that stands still, and a slice would
    /// keep the whole answer charged to its host.
    DownloadInCopies,
}

struct Flow {
    /// Absent once it has been given up.
    body: Option<Body>,
    rest: Bytes,
    direction: Direction,
    /// Since when the next move has been the caller's.
    waiting_since: Option<Instant>,
    reader: Option<Waker>,
}

/// Can give a body up, for as long as that is in use.
pub struct Watch(Weak<Mutex<Flow>>);

impl Watch {
    pub fn new(body: &mut Body, direction: Direction) -> Self {
        let (waiting_since, rest) = ((direction != Direction::Upload).then(Instant::now), Bytes::new());
        let flow = Flow { body: Some(std::mem::take(body)), rest, direction, waiting_since, reader: None };
        let flow = Arc::new(Mutex::new(flow));
        let watch = Self(Arc::downgrade(&flow));
        *body = Body::stream(Watched(flow));
        watch
    }

    pub fn is_in_use(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Drops the body, and all that it holds, if it has waited for its caller for `patience`. Returns whether it goes on.
    pub fn goes_on(&self, patience: Duration) -> bool {
        let Some(flow) = self.0.upgrade() else { return false };
        let mut flow = flow.lock();
        if flow.waiting_since.is_none_or(|since| since.elapsed() < patience) {
            return true;
        }
        (flow.body, flow.rest) = (None, Bytes::new());
        wake(flow.reader.take());
        false
    }
}

struct Watched(Arc<Mutex<Flow>>);

impl Flow {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let body = self.body.as_mut().ok_or("the caller stood still")?;
        if self.rest.is_empty() {
            match ready!(Pin::new(body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.rest = data,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        let mut take = |max_len| self.rest.split_to(self.rest.len().min(max_len));
        Poll::Ready(Some(Ok(Frame::data(match self.direction {
            Direction::DownloadInCopies => Bytes::copy_from_slice(&take(COPY_LEN)),
            _ => take(PIECE_LEN),
        }))))
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let flow = &mut *self.0.lock();
        let piece = flow.poll_piece(cx);
        flow.waiting_since = match (flow.direction, piece.is_ready()) {
            (Direction::Download | Direction::DownloadInCopies, true) => Some(Instant::now()),
            (Direction::Upload, false) => flow.waiting_since.or_else(|| Some(Instant::now())),
            _ => None,
        };
        if piece.is_pending() {
            flow.reader = Some(cx.waker().clone());
        }
        piece
    }

    fn is_end_stream(&self) -> bool {
        let flow = self.0.lock();
        flow.rest.is_empty() && flow.body.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let flow = self.0.lock();
        flow.body
            .as_ref()
            .map(|body| body.size_hint() + SizeHint::with_exact(flow.rest.len() as u64))
            .unwrap_or_default()
    }
}
