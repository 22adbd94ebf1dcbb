//! Byte streams of any kind.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

/// Anything that carries bytes both ways.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection, or a stream within one.
pub type Socket = Box<dyn Io>;

/// `socket`, with bytes that were read from it too early put back in front.
pub(crate) fn prepend(early: &[u8], socket: Socket) -> Socket {
    if early.is_empty() {
        return socket;
    }
    let (reader, writer) = tokio::io::split(socket);
    Box::new(tokio::io::join(io::Cursor::new(early.to_vec()).chain(reader), writer))
}

/// Hears of a socket's activity, which a protocol library that owns the socket would hide.
pub(crate) trait Observer: Unpin {
    fn read(&mut self, bytes: usize);
    fn tried_write(&mut self, _is_blocked: bool) {}
}

pub(crate) struct Observed<O> {
    pub socket: Socket,
    pub observer: O,
}

impl<O: Observer> AsyncRead for Observed<O> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        self.observer.read(buf.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<O: Observer> AsyncWrite for Observed<O> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let socket = Pin::new(&mut self.socket);
        let written =
            if let [only] = bufs { socket.poll_write(cx, only) } else { socket.poll_write_vectored(cx, bufs) };
        self.observer.tried_write(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
