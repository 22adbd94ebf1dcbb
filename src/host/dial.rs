//! One attempt to register and open a link.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use tokio::time::timeout;
use url::Url;

use super::Host;
use super::announce::Announcer;
use super::link::HostLink;
use crate::client::{DialError, expect, in_time, is_loopback, read_json, read_small, unexpected};
use crate::exchange::{Socket, headers, websocket};
use crate::identity::Grant;
use crate::link::registration::{NONCE_METHOD, NONCE_PATH, Nonce, Registration, SUBSCRIBE_METHOD, decode_nonce};
use crate::link::{Transport, h2, json, webrtc};

/// Also how long the link lasts on a relay that closes links when their tokens expire.
const TOKEN_LIFE: Duration = Duration::from_secs(300);
/// A proxy that does not know the upgrade may hang on to it.
const TRIAL_DEADLINE: Duration = Duration::from_secs(5);
const UDP_DEADLINE: Duration = Duration::from_secs(10);

pub struct Dialer<'a> {
    host: &'a Host,
    client: reqwest::Client,
    announcer: Option<Announcer<'a>>,
}

impl<'a> Dialer<'a> {
    pub fn new(host: &'a Host) -> reqwest::Result<Self> {
        let announcer = host.account.as_ref().map(|account| Announcer::new(host, account)).transpose()?;
        Ok(Self { host, announcer, client: crate::client::http_client(&host.relay.endpoint("/"), &host.roots)? })
    }

    /// The link that the host asks for, or else the best that gets through.
    pub async fn dial(&self) -> Result<HostLink, DialError> {
        if let Some(announcer) = &self.announcer {
            // Each of its steps has a deadline, and being cut short would leave its offer in the repo.
            return Box::pin(announcer.dial(&self.client)).await;
        } else if let Some(transport) = self.host.transport {
            return self.dial_only(transport).await;
        }
        let nonce = in_time(self.nonce()).await?;
        match timeout(TRIAL_DEADLINE, self.open(Transport::H2, nonce)).await {
            Ok(Ok(link)) => Ok(link),
            _ => self.dial_only(Transport::Json).await,
        }
    }

    pub async fn dial_only(&self, transport: Transport) -> Result<HostLink, DialError> {
        in_time(async { self.open(transport, self.nonce().await?).await }).await
    }

    async fn open(&self, transport: Transport, nonce: Nonce) -> Result<HostLink, DialError> {
        Ok(match transport {
            Transport::Json => {
                let socket = self.upgrade(self.link_url(json::PATH, &nonce), websocket::request_headers()).await?;
                HostLink::Json(Box::new(json::HostEnd::registered(socket).await?))
            }
            Transport::H2 => {
                let mut request = HeaderMap::new();
                headers::set_upgrade(&mut request, HeaderValue::from_static(h2::PROTOCOL));
                let socket = self.upgrade(self.link_url(h2::PATH, &nonce), request).await?;
                HostLink::H2(Box::new(h2::HostEnd::registered(socket).await?))
            }
            Transport::WebRtc => {
                let url = self.link_url(webrtc::PATH, &nonce);
                let offer = Box::pin(webrtc::Offer::new(is_loopback(&url))).await?;
                let request =
                    self.client.post(url).header("content-type", webrtc::CONTENT_TYPE).body(offer.sdp.clone());
                let answer = read_small(expect(StatusCode::CREATED, request).await?).await;
                let answer = answer.and_then(|bytes| String::from_utf8(bytes.into()).ok()).unwrap_or_default();
                connect_webrtc(offer, answer).await?
            }
        })
    }

    async fn upgrade(&self, url: Url, headers: HeaderMap) -> Result<Socket, DialError> {
        let response = expect(StatusCode::SWITCHING_PROTOCOLS, self.client.get(url).headers(headers)).await?;
        Ok(Box::new(response.upgrade().await?))
    }

    /// The URL that opens a link, with the nonce signed.
    fn link_url(&self, path: &str, nonce: &Nonce) -> Url {
        let Host { relay, key, .. } = self.host;
        let registration = Registration::sign(key, nonce);
        let mut url = self.host.with_policy(relay.endpoint(path));
        url.query_pairs_mut()
            .append_pair("registration", &serde_json::json!(registration).to_string())
            .append_pair("did", key.did_key().as_str())
            .append_pair("service_auth", &self.token(SUBSCRIBE_METHOD));
        url
    }

    async fn nonce(&self) -> Result<Nonce, DialError> {
        #[derive(Deserialize)]
        struct Output {
            nonce: String,
        }
        let input = serde_json::json!({"key": self.host.key.did_key().as_str(), "signatures": []});
        let request = self.client.post(self.host.relay.endpoint(NONCE_PATH)).bearer_auth(self.token(NONCE_METHOD));
        let response = request.json(&input).send().await?;
        if !response.status().is_success() {
            return Err(unexpected(response).await);
        }
        let output: Option<Output> = read_json(response).await;
        let output = output.ok_or_else(|| DialError::Passing("the reply has no nonce; is this a relay?".into()))?;
        decode_nonce(&output.nonce)
            .ok_or_else(|| DialError::Final("its nonce is not 64 bytes, and the key signs nothing else for it".into()))
    }

    fn token(&self, method: &str) -> String {
        let Host { relay, key, .. } = self.host;
        Grant { issuer: key.did_key().as_str(), audience: &relay.audience(), method, lifetime: TOKEN_LIFE }.sign(key)
    }
}

pub async fn connect_webrtc(offer: webrtc::Offer, answer: String) -> Result<HostLink, DialError> {
    let blocked = |_| DialError::Passing("WebRTC did not connect; is UDP to the relay blocked?".into());
    Ok(HostLink::WebRtc(timeout(UDP_DEADLINE, offer.connect(answer)).await.map_err(blocked)??))
}
