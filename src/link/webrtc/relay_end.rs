//! The relay's end of a `webrtc` link: an HTTP/1.1 client whose connections are channels.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use http::HeaderValue;
use http::header::{CONNECTION, UPGRADE};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use webrtc::peer_connection::PeerConnection;

use super::channel::{self, Channels};
use super::peer::{Channel, Peer, create_channel};
use super::records::sealed::DialFailure;
use super::{CONTROL, DRAIN, SIGNALS, sdp};
use crate::exchange::websocket::BRIEF_CLOSE;
use crate::exchange::{ErrorName, Http1Client, Request, Response, Socket};
use crate::link::{Budgets, Ended, Goodbye, SendError, link_lost, spare_of};

const LABEL: &str = "xrpc";
pub const DIALLED_LABEL: &str = "market";
const OPEN_DEADLINE: Duration = Duration::from_secs(8);
const MAX_IDLE_CHANNELS: usize = 128;
/// Listeners close an idle channel after two minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Some listeners close each channel after its answer without saying so, and would lose a request sent meanwhile. So
/// the second request on a link waits this long after the first answer, to see.
const PROBATION: Duration = Duration::from_millis(100);

/// A host whose offer has been answered.
pub struct Pending(pub(super) Peer);

impl Pending {
    /// Waits until the host opens `control`.
    pub async fn connected(mut self, budgets: &Budgets) -> Option<(Sender, Driver)> {
        let Peer { opened, ended, .. } = &mut self.0;
        let control = loop {
            let channel = ended.run_until_cancelled(opened.recv()).await??;
            if channel.label().await.is_ok_and(|label| label == CONTROL) {
                break channel;
            }
            refuse(channel);
        };
        let has_signals = control.protocol().await.is_ok_and(|protocol| protocol == SIGNALS);
        Some(start(self.0, Some(control), has_signals, budgets))
    }
}

/// A listener to which the relay has made an offer.
pub struct Dialling {
    pub(super) peer: Peer,
    pub(super) first: Channel,
}

impl Dialling {
    pub async fn connect(
        self,
        answer: &str,
        allow_private: bool,
        budgets: &Budgets,
    ) -> Result<(Sender, Driver), DialFailure> {
        let answer = sdp::check_answer(answer, allow_private).map_err(DialFailure::BadAnswer)?;
        self.peer.accept_answer(answer).await.map_err(|_| DialFailure::BadAnswer("is SDP that cannot be used"))?;
        if self.peer.ended.run_until_cancelled(channel::opens(&self.first)).await != Some(true) {
            return Err(DialFailure::NotConnected);
        }
        refuse(self.first);
        Ok(start(self.peer, None, false, budgets))
    }
}

/// A link that the relay has dialled has no `control`, and lasts as long as its peer connection.
fn start(peer: Peer, control: Option<Channel>, has_signals: bool, budgets: &Budgets) -> (Sender, Driver) {
    let label = if control.is_some() { LABEL } else { DIALLED_LABEL };
    let channels = Channels::new(has_signals, budgets.responses.clone(), budgets.requests.clone(), &peer.ended);
    let (connection, for_client, closing) = (peer.connection.clone(), channels.clone(), peer.ended.child_token());
    let client = Http1Client::new(
        move || open(connection.clone(), label, for_client.clone()).boxed(),
        MAX_IDLE_CHANNELS,
        IDLE_TIMEOUT,
    );
    (
        Sender { client, channels, closing: closing.clone(), first_answer: OnceLock::new() },
        Driver { peer, control, closing },
    )
}

fn refuse(channel: Channel) {
    tokio::spawn(async move { channel::close(&channel).await });
}

async fn open(connection: Arc<dyn PeerConnection>, label: &str, channels: Arc<Channels>) -> io::Result<Socket> {
    let channel = create_channel(&*connection, label, "").await.map_err(io::Error::other)?;
    // In a task of its own, so that the channel is closed even if the caller leaves meanwhile.
    let opening = tokio::spawn(async move {
        match channels.ended.run_until_cancelled(timeout(OPEN_DEADLINE, channel::opens(&channel))).await {
            Some(Ok(true)) => return Ok(channels.socket(channel)),
            // Channels are acknowledged below the application, so the host is gone.
            Some(Err(_)) => channels.ended.cancel(),
            _ => refuse(channel),
        }
        Err(io::ErrorKind::NotConnected.into())
    });
    opening.await?
}

pub struct Sender {
    client: Http1Client,
    pub channels: Arc<Channels>,
    /// Cancelled when the link takes no new requests.
    closing: CancellationToken,
    first_answer: OnceLock<Instant>,
}

impl Sender {
    pub fn is_open(&self) -> bool {
        !self.closing.is_cancelled()
    }

    pub async fn send(&self, mut request: Request) -> Result<Response, SendError> {
        let reuses_channels = self.reuses_channels().await;
        if !self.is_open() {
            return Err(SendError::Unsent(Box::new(request)));
        }
        // The client does not give back a request that it could not send.
        let spare = spare_of(&request).map(Box::new);
        if !reuses_channels && !request.headers().contains_key(UPGRADE) {
            request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let error = match self.client.send(request).await {
            Ok(response) => {
                self.first_answer.get_or_init(Instant::now);
                return Ok(response);
            }
            Err(error) => error,
        };
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<hyper::Error>());
        Err(match spare {
            Some(spare) if error.is_connect() && !self.is_open() => SendError::Unsent(spare),
            _ if error.is_connect() => {
                ErrorName::HostBusy.because("no channel to the host opened; nothing was sent").into()
            }
            _ if cause.is_some_and(hyper::Error::is_parse) => {
                ErrorName::BadHostResponse.because("the answer is not HTTP/1.1").into()
            }
            _ => link_lost().into(),
        })
    }

    async fn reuses_channels(&self) -> bool {
        let Some(&answered) = self.first_answer.get().filter(|_| !self.channels.has_signals) else { return true };
        let verdict_at = answered + PROBATION;
        if self.channels.first_hang_up.get().is_none() && Instant::now() < verdict_at {
            sleep_until(verdict_at).await;
        }
        self.channels.first_hang_up.get().is_none_or(|&hung_up| hung_up > verdict_at + 10 * PROBATION)
    }
}

pub struct Driver {
    peer: Peer,
    control: Option<Channel>,
    closing: CancellationToken,
}

impl Driver {
    pub async fn run(&mut self, goodbye: &mut oneshot::Receiver<Goodbye>) -> Ended {
        let Self { peer: Peer { opened, ended, .. }, control, closing } = self;
        let on_signal = |text: &[u8]| {
            if text == DRAIN.as_bytes() {
                closing.cancel();
            }
        };
        let refuse_channels = async {
            while let Some(channel) = opened.recv().await {
                refuse(channel);
            }
        };
        let ended = tokio::select! {
            told = goodbye => Ended::Here(told.unwrap_or(Goodbye::SHUTDOWN)),
            Some(()) = OptionFuture::from(control.as_ref().map(|control| channel::closed(control, on_signal))) => Ended::Closed(String::new()),
            _ = ended.run_until_cancelled(refuse_channels) => Ended::Broken("the peer connection ended".into()),
        };
        if let (Ended::Here(goodbye), Some(control)) = (&ended, &self.control) {
            self.closing.cancel();
            _ = timeout(BRIEF_CLOSE, async {
                _ = control.send_text(goodbye.reason).await;
                channel::close(control).await;
            })
            .await;
        }
        self.peer.close().await;
        ended
    }
}
