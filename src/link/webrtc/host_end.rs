//! The host's end of a `webrtc` link: an HTTP/1.1 server on each channel that the relay opens.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::channel::{self, Channels};
use super::peer::{Channel, Peer, Setup, create_channel};
use super::{CONTROL, DRAIN, SIGNALS};
use crate::exchange::{Body, Budget, Handler, Socket, headers, prepend};
use crate::link::{Ended, Goodbye};
use crate::text::excerpt;

/// For requests that were on their way when the relay was told to send no more.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// A caller's hundred, and those that the relay adds.
const MAX_HEADERS: usize = 128;

/// A link that waits for the relay's answer.
pub struct Offer {
    peer: Peer,
    control: Channel,
    pub sdp: String,
}

fn broken(error: webrtc::error::Error) -> Ended {
    Ended::Broken(error.to_string())
}

impl Offer {
    /// The relay learns the host's address from its checks, so no STUN server is needed.
    pub async fn new(relay_is_local: bool) -> Result<Self, Ended> {
        let addresses = match relay_is_local {
            true => vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()],
            false => vec![(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()],
        };
        let mut peer = Peer::new(Setup::Full(addresses)).await.map_err(broken)?;
        let control = create_channel(&*peer.connection, CONTROL, SIGNALS).await.map_err(broken)?;
        Ok(Self { sdp: peer.offer().await.map_err(broken)?, peer, control })
    }

    pub async fn connect(self, answer: String) -> Result<HostEnd, Ended> {
        let Self { peer, control, .. } = self;
        peer.accept_answer(answer).await.map_err(broken)?;
        match peer.ended.run_until_cancelled(channel::opens(&control)).await {
            Some(true) => Ok(HostEnd { peer, control }),
            _ => Err(Ended::Broken("the WebRTC handshake failed".into())),
        }
    }
}

/// A link on which the relay has admitted this host.
pub struct HostEnd {
    peer: Peer,
    control: Channel,
}

impl HostEnd {
    /// Serves until the link ends, or until `drain` has completed and no request is open.
    pub async fn serve(self, handler: Arc<impl Handler>, drain: impl Future<Output = ()>) -> Ended {
        let Self { mut peer, control } = self;
        let channels = Channels::new(true, Budget::new(usize::MAX), Budget::new(usize::MAX), &peer.ended);
        let (closing, mut connections) = (CancellationToken::new(), JoinSet::new());
        let accept = async {
            while let Some(channel) = peer.opened.recv().await {
                connections.spawn(serve_channel(channels.socket(channel), handler.clone(), closing.child_token()));
                while connections.try_join_next().is_some() {}
            }
        };
        let finish = async {
            drain.await;
            _ = control.send_text(DRAIN).await;
            tokio::time::sleep(STRAGGLER_WAIT).await;
            closing.cancel();
            channels.tasks.close();
            channels.tasks.wait().await;
        };
        let dismissal = async {
            let mut reason = String::new();
            channel::closed(&control, |text| reason = excerpt(&String::from_utf8_lossy(text))).await;
            Ended::Closed(reason)
        };
        let ended = tokio::select! {
            biased;
            () = finish => Ended::Here(Goodbye::SHUTDOWN),
            ended = dismissal => ended,
            _ = peer.ended.run_until_cancelled(accept) => Ended::Broken("the peer connection ended".into()),
        };
        peer.close().await;
        ended
    }
}

async fn serve_channel(socket: Socket, handler: Arc<impl Handler>, closing: CancellationToken) {
    let takeover = Mutex::new(None);
    let answer = async |request: http::Request<Incoming>| {
        let mut response = handler.handle(request.map(Body::from)).await;
        headers::keep_end_to_end(&mut response, headers::is_relays_own);
        *takeover.lock() = response.body_mut().take_takeover();
        Ok::<_, Infallible>(response)
    };
    let service = hyper::service::service_fn(|request| Box::pin(answer(request)));
    let mut connection = hyper::server::conn::http1::Builder::new()
        .max_headers(MAX_HEADERS)
        .serve_connection(TokioIo::new(socket), service);
    let mut closing = pin!(closing.cancelled().fuse());
    let served = poll_fn(|cx| {
        if closing.as_mut().poll(cx).is_ready() {
            Pin::new(&mut connection).graceful_shutdown();
        }
        connection.poll_without_shutdown(cx)
    });
    if served.await.is_ok() {
        let parts = connection.into_parts();
        let (mut socket, takeover) = (parts.io.into_inner(), takeover.lock().take());
        match takeover {
            Some(takeover) => takeover(prepend(&parts.read_buf, socket)).await,
            None => _ = socket.shutdown().await,
        }
    }
}
