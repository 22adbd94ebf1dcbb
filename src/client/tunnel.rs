//! TCP bytes in WebSocket messages, as deployed tunnels carry them, with half-close added.
//!
//! A caller that asks for [`HALF_CLOSE`] and its host each end their direction with an empty message. Any relay
//! passes one on, and a host that does not know it writes nothing.

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use tokio_websockets::{ClientBuilder, Limits, Message, WebSocketStream};
use url::Url;

use crate::exchange::websocket::MAX_UNSENT_PONGS;
use crate::exchange::{Socket, websocket};
use crate::text::{causes, excerpt};
use crate::tls::Roots;

pub(crate) const PATH: &str = "/xrpc/com.fedproxy.temp.xrpc.tunnel";
pub(crate) const HALF_CLOSE: &str = "halfClose=true";
/// The most that deployed hosts send at once.
const CHUNK_LEN: usize = 64 * 1024;
const MAX_MESSAGE_LEN: usize = 4 << 20;
/// Longer than a relay waits for a host to return and then to answer.
const OPEN_DEADLINE: Duration = Duration::from_secs(45);
/// TCP does not say whether a target that has stopped sending still reads, so typed input is forwarded until it pauses.
const QUIET_INPUT_AFTER_END: Duration = Duration::from_secs(2);

/// Why a tunnel could not be opened, or broke.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TunnelError {
    /// The relay could not be reached.
    #[error("cannot reach the relay")]
    Http(#[from] reqwest::Error),
    /// The relay or the host said no.
    #[error("the tunnel was refused: {0}")]
    Refused(String),
    /// It ended before both sides had finished.
    #[error("the tunnel broke: {0}")]
    Broken(String),
    /// The local input or output failed.
    #[error(transparent)]
    Local(#[from] io::Error),
}

impl From<tokio_websockets::Error> for TunnelError {
    fn from(error: tokio_websockets::Error) -> Self {
        Self::Broken(causes(&error))
    }
}

/// A byte stream to the TCP target that a host exposes.
pub struct Tunnel(WebSocketStream<Socket>);

impl Tunnel {
    /// Opens a tunnel to the host at `host_url`.
    pub async fn open(host_url: &Url, roots: &Roots) -> Result<Self, TunnelError> {
        let mut url = host_url.clone();
        url.set_path(PATH);
        url.set_query(Some(HALF_CLOSE));
        let request = super::http_client(&url, roots)?.get(url).headers(websocket::request_headers());
        let open = async {
            let response = request.send().await?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                let status = response.status();
                let reason = super::read_error(response).await.unwrap_or_else(|| status.to_string());
                return Err(TunnelError::Refused(reason));
            }
            Ok(Self(ClientBuilder::new().limits(limits()).take_over(Box::new(response.upgrade().await?) as Socket)))
        };
        tokio::time::timeout(OPEN_DEADLINE, open).await.map_err(|_| TunnelError::Refused("no answer came".into()))?
    }

    /// Copies all of `input` to the target, and its bytes to `output`, which is shut down and dropped at their end.
    pub async fn join(self, input: impl AsyncRead + Unpin, output: impl AsyncWrite + Unpin) -> Result<(), TunnelError> {
        carry(self.0, input, output, Ending::HalfClose).await
    }

    /// Like [`join`](Self::join) for input that never ends by itself: after the target's end, a pause ends it.
    pub async fn join_terminal(
        self,
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin,
    ) -> Result<(), TunnelError> {
        carry(self.0, input, output, Ending::HalfCloseUntilQuiet).await
    }
}

pub(crate) fn limits() -> Limits {
    Limits::default().max_payload_len(Some(MAX_MESSAGE_LEN))
}

/// What the end of one direction means for the other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Close,
    HalfClose,
    HalfCloseUntilQuiet,
}

pub(crate) async fn carry(
    socket: WebSocketStream<Socket>,
    mut input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
    ending: Ending,
) -> Result<(), TunnelError> {
    let socket = Mutex::new(socket);
    let flush = || poll_fn(|cx| socket.lock().poll_flush_unpin(cx));
    let write = |bytes: Bytes| socket.lock().start_send_unpin(Message::binary(bytes));
    let peer_ended = CancellationToken::new();
    let send = async {
        let mut chunk = BytesMut::new();
        loop {
            chunk.reserve(CHUNK_LEN);
            let mut limited = (&mut input).take(CHUNK_LEN as u64);
            let gone_quiet = async {
                peer_ended.cancelled().await;
                tokio::time::sleep(QUIET_INPUT_AFTER_END).await;
            };
            tokio::select! {
                read = limited.read_buf(&mut chunk) => if read? == 0 { break },
                () = gone_quiet, if ending == Ending::HalfCloseUntilQuiet => break,
            }
            write(chunk.split().freeze())?;
            flush().await?;
        }
        if ending != Ending::Close {
            write(Bytes::new())?;
            flush().await?;
            peer_ended.cancelled().await;
        }
        Ok(())
    };
    let receive = async {
        let (mut output, mut pings) = (Some(output), 0);
        while let Some(message) = poll_fn(|cx| socket.lock().poll_next_unpin(cx)).await.transpose()? {
            pings += usize::from(message.is_ping());
            if pings == MAX_UNSENT_PONGS {
                flush().await?;
                pings = 0;
            }
            let close = message.as_close().map(|(code, reason)| (u16::from(code), reason));
            let is_data = message.is_binary() || message.is_text();
            let is_end = is_data && message.as_payload().is_empty() && ending != Ending::Close;
            if let Some((code, reason)) = close.filter(|(code, _)| !matches!(code, 1000 | 1005)) {
                return Err(TunnelError::Broken(format!("closed with {code} {}", excerpt(reason))));
            } else if close.is_some() || is_end {
                if let Some(mut output) = output.take() {
                    _ = output.shutdown().await;
                }
                peer_ended.cancel();
                if close.is_some() {
                    return Ok(());
                }
            } else if let Some(output) = output.as_mut().filter(|_| is_data) {
                output.write_all(message.as_payload()).await?;
                output.flush().await?;
            }
        }
        Err(TunnelError::Broken("the connection closed".into()))
    };
    let outcome = tokio::select! {
        biased;
        outcome = receive => outcome,
        outcome = send => outcome,
    };
    let mut socket = socket.into_inner();
    match &outcome {
        Ok(()) => websocket::close(&mut socket, 1000, "", websocket::PATIENT_CLOSE).await,
        Err(error) => websocket::close(&mut socket, 1011, &error.to_string(), websocket::BRIEF_CLOSE).await,
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_pings_and_never_reads_is_made_to_wait() {
        let ((near, far), (input, _open)) = (tokio::io::duplex(1024), tokio::io::duplex(1));
        let host = tokio_websockets::ServerBuilder::new().serve(Box::new(near) as Socket);
        tokio::spawn(carry(host, input, tokio::io::sink(), Ending::Close));
        let mut caller = ClientBuilder::new().take_over(far);
        let mut pings = futures_util::stream::repeat(Message::ping(vec![0; 125])).take(4 * MAX_UNSENT_PONGS).map(Ok);
        assert!(tokio::time::timeout(Duration::from_secs(1), caller.send_all(&mut pings)).await.is_err());
    }
}
