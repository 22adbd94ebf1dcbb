//! A peer connection with data channels only, which closes on drop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rtc::peer_connection::configuration::setting_engine::SctpMaxMessageSize;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use webrtc::data_channel::{DataChannel, RTCDataChannelInit};
use webrtc::error::{Error, Result};
use webrtc::peer_connection::transport::udp_mux::UDPMux;
use webrtc::peer_connection::{
    PeerConnection, PeerConnectionBuilder, PeerConnectionEventHandler, RTCIceGatheringState, RTCPeerConnectionState,
    RTCSessionDescription, SettingEngineBuilder,
};
use webrtc::runtime::{Runtime, TokioRuntime};

/// Bytes of one channel that the peer has not acknowledged. The library has no limit of its own.
pub const SEND_BUFFER_LEN: usize = 512 * 1024;
/// Both ends' channels, of which the relay's can be one for each open request.
const MAX_CHANNELS: u16 = 8192;
// Together they find a dead peer in 30 s.
const DISCONNECTED_AFTER: Duration = Duration::from_secs(15);
const FAILED_AFTER: Duration = Duration::from_secs(15);
const KEEPALIVE_EVERY: Duration = Duration::from_secs(4);
const GATHERING_DEADLINE: Duration = Duration::from_secs(10);
/// A lone lost packet waits this long at least. The usual second is a tenth of a caller's patience.
const MIN_RETRANSMIT_AFTER: Duration = Duration::from_millis(300);
const MAX_RETRANSMIT_AFTER: Duration = Duration::from_secs(3);

pub type Channel = Arc<dyn DataChannel>;

pub fn runtime() -> Arc<dyn Runtime> {
    Arc::new(TokioRuntime)
}

pub enum Setup {
    /// Only answers checks, on a shared port.
    Lite(Arc<dyn UDPMux>),
    /// Sends checks too, on a shared port.
    Shared(Arc<dyn UDPMux>),
    /// Sends checks, from sockets of its own at these addresses.
    Full(Vec<SocketAddr>),
}

pub struct Peer {
    pub connection: Arc<dyn PeerConnection>,
    /// The channels that the other side opens.
    pub opened: mpsc::Receiver<Channel>,
    /// Cancelled when the connection has failed or closed. Cancelling it ends the channels.
    pub ended: CancellationToken,
    gathered: Arc<Notify>,
}

struct Events {
    opened: mpsc::Sender<Channel>,
    ended: CancellationToken,
    gathered: Arc<Notify>,
}

#[async_trait::async_trait]
impl PeerConnectionEventHandler for Events {
    async fn on_ice_gathering_state_change(&self, state: RTCIceGatheringState) {
        if state == RTCIceGatheringState::Complete {
            self.gathered.notify_one();
        }
    }

    async fn on_connection_state_change(&self, state: RTCPeerConnectionState) {
        if matches!(state, RTCPeerConnectionState::Failed | RTCPeerConnectionState::Closed) {
            self.ended.cancel();
        }
    }

    async fn on_data_channel(&self, channel: Channel) {
        if self.opened.try_send(channel).is_err() {
            self.ended.cancel();
        }
    }
}

impl Peer {
    pub async fn new(setup: Setup) -> Result<Self> {
        let (sender, opened) = mpsc::channel(MAX_CHANNELS.into());
        let (ended, gathered) = (CancellationToken::new(), Arc::new(Notify::new()));
        let settings = SettingEngineBuilder::new()
            .with_lite(matches!(setup, Setup::Lite(_)))
            .with_multicast_dns_mode(rtc::ice::mdns::MulticastDnsMode::Disabled)
            .with_include_loopback_candidate(true)
            .with_ice_timeouts(Some(DISCONNECTED_AFTER), Some(FAILED_AFTER), Some(KEEPALIVE_EVERY))
            // The library keeps a buffer of this size for each peer.
            .with_sctp_max_message_size(SctpMaxMessageSize::Bounded(super::channel::MAX_MESSAGE_LEN as u32))
            .with_sctp_max_inbound_streams(MAX_CHANNELS)
            .with_sctp_rto(MIN_RETRANSMIT_AFTER, MIN_RETRANSMIT_AFTER, MAX_RETRANSMIT_AFTER)
            .with_sctp_rack_tlp(true)
            // So that a callback does not queue behind a download.
            .with_sctp_weighted_fair_queueing(true);
        let builder = PeerConnectionBuilder::new()
            .with_runtime(runtime())
            .with_setting_engine(settings.build())
            .with_data_channel_send_buffer_limit(SEND_BUFFER_LEN)
            .with_handler(Arc::new(Events { opened: sender, ended: ended.clone(), gathered: gathered.clone() }));
        let builder = match setup {
            Setup::Lite(mux) | Setup::Shared(mux) => builder.with_udp_mux(mux),
            Setup::Full(addresses) => builder.with_udp_addrs(addresses),
        };
        Ok(Self { connection: Arc::new(Box::pin(builder.build()).await?), opened, ended, gathered })
    }

    /// A complete offer. A channel must have been made first.
    pub async fn offer(&mut self) -> Result<String> {
        self.describe(self.connection.create_offer(None).await?).await
    }

    /// A complete answer.
    pub async fn answer(&mut self, offer: String) -> Result<String> {
        self.connection.set_remote_description(RTCSessionDescription::offer(offer)?).await?;
        self.describe(self.connection.create_answer(None).await?).await
    }

    pub async fn accept_answer(&self, answer: String) -> Result<()> {
        self.connection.set_remote_description(RTCSessionDescription::answer(answer)?).await
    }

    async fn describe(&mut self, description: RTCSessionDescription) -> Result<String> {
        self.connection.set_local_description(description).await?;
        _ = tokio::time::timeout(GATHERING_DEADLINE, self.gathered.notified()).await;
        Ok(self.connection.local_description().await.ok_or(Error::ErrPeerConnLocalDescriptionNil)?.sdp)
    }

    /// Tells the other side, which dropping does too but without waiting.
    pub async fn close(&self) {
        self.ended.cancel();
        _ = self.connection.close().await;
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.ended.cancel();
        let connection = self.connection.clone();
        tokio::spawn(async move { connection.close().await });
    }
}

/// Starts an ordered, reliable channel.
pub async fn create_channel(connection: &dyn PeerConnection, label: &str, protocol: &str) -> Result<Channel> {
    let options = RTCDataChannelInit { ordered: true, protocol: protocol.to_owned(), ..Default::default() };
    connection.create_data_channel(label, Some(options)).await
}
