//! A WebRTC listener of the market's kind: plain HTTP/1.1 on channels, and none of our signals.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use keyrelay::identity::SecretKey;
use tokio::sync::{Notify, mpsc};
use webrtc::data_channel::{DataChannel, DataChannelEvent};
use webrtc::peer_connection::{
    PeerConnection, PeerConnectionBuilder, PeerConnectionEventHandler, RTCIceGatheringState, RTCSessionDescription,
    SettingEngineBuilder,
};

use crate::deployed::{link_query, registration};
use crate::{http, soon};

/// A data channel.
pub type Channel = Arc<dyn DataChannel>;

struct Events(mpsc::Sender<Channel>, Arc<Notify>);

#[async_trait::async_trait]
impl PeerConnectionEventHandler for Events {
    async fn on_ice_gathering_state_change(&self, state: RTCIceGatheringState) {
        if state == RTCIceGatheringState::Complete {
            self.1.notify_one();
        }
    }

    async fn on_data_channel(&self, channel: Channel) {
        _ = self.0.try_send(channel);
    }
}

/// Posts `offer` as the host with this key.
pub async fn post_offer(relay: SocketAddr, key: &SecretKey, offer: String) -> Result<http::Reply> {
    let query = link_query(key, &registration(relay, key).await?, &[]);
    let request =
        ::http::Request::post(format!("/link/webrtc?{query}")).header("host", format!("localhost:{}", relay.port()));
    http::send(relay, request.header("content-type", "application/sdp").body(offer.into())?).await
}

/// A listener that answers nothing by itself.
pub struct Listener {
    /// Its peer connection.
    pub connection: Arc<dyn PeerConnection>,
    /// Its offer.
    pub offer: String,
    /// The channel that keeps the link alive.
    pub control: Channel,
    opened: mpsc::Receiver<Channel>,
}

impl Listener {
    /// Makes an offer with a loopback candidate.
    pub async fn new() -> Result<Self> {
        let ((sender, opened), gathered) = (mpsc::channel(1024), Arc::new(Notify::new()));
        let settings = SettingEngineBuilder::new().with_multicast_dns_mode(rtc::ice::mdns::MulticastDnsMode::Disabled);
        let builder = PeerConnectionBuilder::new()
            .with_setting_engine(settings.with_include_loopback_candidate(true).build())
            .with_handler(Arc::new(Events(sender, gathered.clone())))
            .with_data_channel_send_buffer_limit(1 << 20);
        let connection = Arc::new(builder.with_udp_addrs(vec!["127.0.0.1:0"]).build().await?);
        let control = connection.create_data_channel("control", None).await?;
        connection.set_local_description(connection.create_offer(None).await?).await?;
        soon(gathered.notified()).await?;
        Ok(Self { offer: connection.local_description().await.context("no offer")?.sdp, connection, control, opened })
    }

    /// Registers, and returns the relay's 201 once `control` is open.
    pub async fn connect(&self, relay: SocketAddr, key: &SecretKey) -> Result<http::Reply> {
        let reply = post_offer(relay, key, self.offer.clone()).await?;
        ensure!(reply.status() == 201, "the offer got {reply:?}");
        self.connection
            .set_remote_description(RTCSessionDescription::answer(String::from_utf8(reply.body().to_vec())?)?)
            .await?;
        ensure!(matches!(soon(self.control.poll()).await?, Some(DataChannelEvent::OnOpen)), "control did not open");
        Ok(reply)
    }

    /// The next channel that the relay opens.
    pub async fn accept(&mut self) -> Result<Channel> {
        soon(self.opened.recv()).await?.context("the connection ended")
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let connection = self.connection.clone();
        tokio::spawn(async move { connection.close().await });
    }
}

/// The next message on a channel, or nothing once it has closed.
pub async fn receive(channel: &Channel) -> Result<Option<String>> {
    loop {
        match soon(channel.poll()).await? {
            Some(DataChannelEvent::OnMessage(message)) => return Ok(Some(String::from_utf8(message.data.into())?)),
            Some(DataChannelEvent::OnClose) | None => return Ok(None),
            Some(_) => {}
        }
    }
}
