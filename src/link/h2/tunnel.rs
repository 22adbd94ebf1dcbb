//! A stream after an upgrade, as a socket. Each direction ends by itself.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::TryStreamExt;
use h2::SendStream;
use http_body_util::BodyDataStream;
use tokio::io::AsyncWrite;
use tokio_util::io::StreamReader;

use super::inbound::Received;
use super::outbound::poll_credit;
use crate::exchange::Socket;

const MAX_WRITE_LEN: usize = 256 * 1024;

pub fn socket(received: Received, sent: SendStream<Bytes>) -> Socket {
    let reader = StreamReader::new(BodyDataStream::new(received).map_err(io::Error::other));
    Box::new(tokio::io::join(reader, Writer(sent)))
}

struct Writer(SendStream<Bytes>);

impl AsyncWrite for Writer {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let data = &buf[..buf.len().min(MAX_WRITE_LEN)];
        let sent =
            ready!(poll_credit(cx, &mut self.0)).and_then(|()| self.0.send_data(Bytes::copy_from_slice(data), false));
        Poll::Ready(sent.map(|()| data.len()).map_err(io::Error::other))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // It fails only if this direction has ended already.
        _ = self.0.send_data(Bytes::new(), true);
        Poll::Ready(Ok(()))
    }
}
