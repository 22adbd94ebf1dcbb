//! Bodies that arrive on the link, and the bound on what stalled readers can make it hold.
//!
//! A window wide enough for a long path is too wide to give a thousand streams. So all streams start wide, and
//! the link narrows them while much lies unread. No stream is refused or reset, and none waits for another.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use parking_lot::Mutex;
use slab::Slab;

use crate::exchange::{Body, headers};

/// Credit returns a third of a window at a time, so this moves at least 40 MB/s at 100 ms of round trip.
pub const WIDE_WINDOW: u32 = 6 << 20;
pub const NARROW_WINDOW: u32 = 128 << 10;
/// Streams cannot fill this unless the peer ignores the narrowing.
pub const CONNECTION_WINDOW: u32 = 512 << 20;
const MAX_UNTRACKED_LEN: usize = 16 << 10;
const PACKED_PIECE_LEN: usize = 64 << 10;

/// The link's unfinished bodies.
#[derive(Clone, Default)]
pub struct Inbound(Arc<Mutex<Slab<Arc<Mutex<Flow>>>>>);

struct Flow {
    stream: RecvStream,
    /// Taken from the stream, but not yet credited to the sender.
    taken: VecDeque<Bytes>,
    was_read: bool,
}

impl Inbound {
    /// The body of a message with these headers.
    pub fn body(&self, mut stream: RecvStream, headers: &HeaderMap) -> Body {
        if stream.is_end_stream() {
            return Body::default();
        }
        // A small body has mostly come with its head, and then needs no place here.
        let first = headers.contains_key(CONTENT_LENGTH).then(|| take_ready(&mut stream)).flatten();
        match first {
            Some(whole) if stream.is_end_stream() && whole.len() <= MAX_UNTRACKED_LEN => whole.into(),
            first => Body::stream(self.track(stream, first)),
        }
    }

    pub fn track(&self, stream: RecvStream, first: Option<Bytes>) -> Received {
        let flow = Arc::new(Mutex::new(Flow { stream, taken: first.into_iter().collect(), was_read: true }));
        Received { key: self.0.lock().insert(flow.clone()), flow, inbound: self.clone() }
    }

    /// The bytes that wait for a reader.
    pub fn unread(&self) -> usize {
        self.0.lock().iter().map(|(_, flow)| flow.lock().pack_if_stalled()).sum()
    }
}

fn take_ready(stream: &mut RecvStream) -> Option<Bytes> {
    match stream.poll_data(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(data))) => Some(data),
        // An end or an error is reported again at the next poll.
        _ => None,
    }
}

impl Flow {
    /// Returns the unread bytes. A tiny frame takes far more room than it is counted for, and `h2` would end the link
    /// over too many, so a stalled stream's frames are packed together.
    fn pack_if_stalled(&mut self) -> usize {
        let unread = self.stream.flow_control().used_capacity();
        // With bytes unread the reader is not waiting, so its waker can be overwritten.
        if unread > 0 && !std::mem::take(&mut self.was_read) {
            let mut packed = BytesMut::new();
            while let Some(data) = take_ready(&mut self.stream) {
                let is_large = data.len() >= PACKED_PIECE_LEN;
                if (is_large || packed.len() >= PACKED_PIECE_LEN) && !packed.is_empty() {
                    self.taken.push_back(std::mem::take(&mut packed).freeze());
                }
                if is_large { self.taken.push_back(data) } else { packed.extend_from_slice(&data) }
            }
            self.taken.extend((!packed.is_empty()).then(|| packed.freeze()));
        }
        unread
    }
}

/// A body whose sender gets credit as it is read. Any reset is an error: a body that broke off never looks complete.
pub struct Received {
    flow: Arc<Mutex<Flow>>,
    inbound: Inbound,
    key: usize,
}

impl http_body::Body for Received {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let flow = &mut *self.flow.lock();
        flow.was_read = true;
        let data = match flow.taken.pop_front() {
            Some(data) => Some(data),
            None => ready!(flow.stream.poll_data(cx)).transpose()?,
        };
        if let Some(data) = data {
            _ = flow.stream.flow_control().release_capacity(data.len());
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        Poll::Ready(ready!(flow.stream.poll_trailers(cx))?.map(|mut trailers| {
            headers::remove_where(&mut trailers, headers::is_relays_own);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        let flow = self.flow.lock();
        flow.taken.is_empty() && flow.stream.is_end_stream()
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        self.inbound.0.lock().remove(self.key);
    }
}
