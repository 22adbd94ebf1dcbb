//! Byte streams of any kind.

use std::any::Any;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

const MAX_JOINED_LEN: usize = 8 * 1024;
const SPLICE_BUFFER_LEN: usize = 64 * 1024;

/// Anything that carries bytes both ways.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + Any {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + Any> Io for T {}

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

/// Copies both ways until both directions have ended. If one side breaks, the other is reset.
pub(crate) async fn splice(mut one: Socket, mut other: Socket) {
    let copied = tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, SPLICE_BUFFER_LEN, SPLICE_BUFFER_LEN);
    if copied.await.is_err() {
        [one, other].into_iter().for_each(reset);
    }
}

/// Closes a socket so that its peer sees an error, not an end. Dropping does that for all but plain TCP.
pub(crate) fn reset(socket: Socket) {
    if let Some(socket) = (&*socket as &dyn Any).downcast_ref::<tokio::net::TcpStream>() {
        _ = socket.set_zero_linger();
    }
}

/// Hears of a socket's activity, which a protocol library that owns the socket would hide.
pub(crate) trait Observer: Unpin {
    fn read(&mut self, _bytes: usize) {}

    /// Sees how a write went, and says what the writer is told.
    fn wrote(&mut self, _cx: &mut Context<'_>, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        outcome
    }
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
        let written = match bufs {
            [only] => socket.poll_write(cx, only),
            // `writev` takes a longer way through the kernel than `send`, longer than this copy.
            [head, body] if head.len() + body.len() <= MAX_JOINED_LEN => {
                socket.poll_write(cx, &[&**head, &**body].concat())
            }
            _ => socket.poll_write_vectored(cx, bufs),
        };
        self.observer.wrote(cx, written)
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
