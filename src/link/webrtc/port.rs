//! The one UDP port that all of the relay's WebRTC links share.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use webrtc::peer_connection::transport::udp_mux::{UDPMux, UDPMuxDefault};

use super::peer::{Peer, Setup, create_channel, runtime};
use super::relay_end::{DIALLED_LABEL, Dialling};
use super::{Pending, sdp};
use crate::exchange::{ErrorName, Failure};
use crate::text::excerpt;

/// One socket takes the bursts of all hosts. The system lowers this to its own cap.
const SOCKET_BUFFER_LEN: usize = 8 << 20;

/// Where hosts outside a NAT reach the port: an address, and a port if that differs too.
#[derive(Debug, Clone, Copy)]
pub struct Advertised {
    pub(super) address: IpAddr,
    pub(super) port: Option<u16>,
}

impl FromStr for Advertised {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let with_port = text.parse().map(|it: SocketAddr| Self { address: it.ip(), port: Some(it.port()) });
        let parsed = with_port.or_else(|_| text.parse().map(|address| Self { address, port: None }));
        parsed.map_err(|_| "write an IP address, with a port if that differs, such as 203.0.113.7 or 203.0.113.7:8443")
    }
}

pub struct Port {
    mux: Arc<UDPMuxDefault>,
    pub address: SocketAddr,
    advertised: Option<Advertised>,
}

impl Port {
    pub fn bind(address: SocketAddr, advertised: Option<Advertised>) -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind(address)?;
        let options = socket2::SockRef::from(&socket);
        _ = (options.set_recv_buffer_size(SOCKET_BUFFER_LEN), options.set_send_buffer_size(SOCKET_BUFFER_LEN));
        let (address, crypto) =
            (socket.local_addr()?, webrtc::peer_connection::crypto::default_provider().map_err(io::Error::other)?);
        Ok(Self { mux: UDPMuxDefault::new(runtime(), socket, crypto).map_err(io::Error::other)?, address, advertised })
    }

    /// Answers an offer that has passed [`check_offer`](super::check_offer).
    pub async fn answer(&self, offer: String) -> Result<(String, Pending), Failure> {
        let answering = async {
            let mut peer = Peer::new(Setup::Lite(self.mux.clone())).await?;
            Ok((peer.answer(offer).await?, peer))
        };
        let unusable = |error: webrtc::error::Error| {
            ErrorName::InvalidRequest.because(format!("the offer cannot be used: {}", excerpt(&error.to_string())))
        };
        let (answer, peer) = answering.await.map_err(unusable)?;
        Ok((self.advertise(answer), Pending(peer)))
    }

    /// Makes an offer to a listener.
    pub async fn offer(&self) -> webrtc::error::Result<(String, Dialling)> {
        let mut peer = Peer::new(Setup::Shared(self.mux.clone())).await?;
        let first = create_channel(&*peer.connection, DIALLED_LABEL, "").await?;
        Ok((self.advertise(peer.offer().await?), Dialling { peer, first }))
    }

    fn advertise(&self, description: String) -> String {
        self.advertised.iter().fold(description, |description, &advertised| sdp::advertise(&description, advertised))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.mux.close();
    }
}
