//! Gathers small writes. The `h2` crate flushes after nearly every DATA frame, which is a system call per request.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::link::liveness::Metered;

/// Copying more than this costs more than a system call.
const MAX_COPIED_LEN: usize = 24 * 1024;
const LONE_MESSAGE_LEN: usize = 4 * 1024;
const BATCH_LEN: usize = 96 * 1024;

/// One clone belongs to `h2`, whose flushes do nothing. The link's driver calls [`Self::poll_send`] on the other.
#[derive(Clone)]
pub struct Batched(Arc<Mutex<Inner>>);

struct Inner {
    socket: Metered,
    batch: BytesMut,
    needs_flush: bool,
}

impl Batched {
    pub fn new(socket: Metered) -> Self {
        Self(Arc::new(Mutex::new(Inner { socket, batch: BytesMut::new(), needs_flush: false })))
    }

    /// Sends all that has been written.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let inner = &mut *self.0.lock();
        if inner.needs_flush {
            ready!(inner.poll_write_batch(cx))?;
            ready!(Pin::new(&mut inner.socket).poll_flush(cx))?;
            // An idle link keeps no buffer.
            (inner.batch, inner.needs_flush) = (BytesMut::new(), false);
        }
        Poll::Ready(Ok(()))
    }

    pub fn is_blocked(&self) -> bool {
        self.0.lock().socket.observer.is_blocked
    }
}

impl Inner {
    fn poll_write_batch(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.batch.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.batch))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.batch.advance(written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Batched {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().socket).poll_read(cx, buf)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let inner = &mut *self.0.lock();
        let len = bufs.iter().map(|buf| buf.len()).sum();
        inner.needs_flush = true;
        if len > MAX_COPIED_LEN || inner.batch.len() >= BATCH_LEN {
            ready!(inner.poll_write_batch(cx))?;
        }
        if len > MAX_COPIED_LEN {
            return Pin::new(&mut inner.socket).poll_write_vectored(cx, bufs);
        }
        // A lone message gets a buffer of its size, and a batch is not copied again each time that it doubles.
        let is_batch = inner.batch.len() > LONE_MESSAGE_LEN;
        inner.batch.reserve(if is_batch { BATCH_LEN.saturating_sub(inner.batch.len()).max(len) } else { len });
        bufs.iter().for_each(|buf| inner.batch.extend_from_slice(buf));
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.0.lock().socket).poll_shutdown(cx)
    }
}
