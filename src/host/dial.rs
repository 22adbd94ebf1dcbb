//! One attempt to register and open a link.

use std::time::Duration;

use http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::Host;
use crate::exchange::{Body, Socket, websocket};
use crate::identity::Grant;
use crate::link::registration::{NONCE_METHOD, NONCE_PATH, Nonce, Registration, SUBSCRIBE_METHOD, decode_nonce};
use crate::link::{Ended, json};
use crate::text::{causes, excerpt};

const DEADLINE: Duration = Duration::from_secs(15);
/// Also how long the link lasts on a relay that closes links when their tokens expire.
const TOKEN_LIFE: Duration = Duration::from_secs(300);
const MAX_REPLY_LEN: usize = 16 * 1024;
const POLICY_VIOLATION: u16 = 1008;

pub enum DialError {
    Passing(String),
    Final(String),
}

impl DialError {
    /// A relay's "no". One that time may cure is told only by its words: a nonce lost in a restart, or the clock of a
    /// machine that has just booted.
    fn refusal(reason: String) -> Self {
        let may_pass = ["expired", "clock", "too many"].iter().any(|word| reason.contains(word));
        if may_pass { Self::Passing(reason) } else { Self::Final(reason) }
    }
}

impl From<reqwest::Error> for DialError {
    fn from(error: reqwest::Error) -> Self {
        // The URL holds a token.
        Self::Passing(format!("cannot reach the relay: {}", causes(&error.without_url())))
    }
}

impl From<Ended> for DialError {
    fn from(ended: Ended) -> Self {
        match ended {
            Ended::There { code: POLICY_VIOLATION, reason } => Self::refusal(reason),
            other => Self::Passing(other.to_string()),
        }
    }
}

pub struct Dialer<'a> {
    host: &'a Host,
    client: reqwest::Client,
}

impl<'a> Dialer<'a> {
    pub fn new(host: &'a Host) -> reqwest::Result<Self> {
        Ok(Self { host, client: crate::client::http_client(&host.relay.endpoint("/"), &host.roots)? })
    }

    pub async fn dial(&self) -> Result<json::HostEnd, DialError> {
        let dial = async {
            let socket = self.upgrade(json::PATH, websocket::request_headers()).await?;
            Ok(json::HostEnd::registered(socket).await?)
        };
        let late = |_| DialError::Passing(format!("the relay did not answer within {DEADLINE:?}"));
        tokio::time::timeout(DEADLINE, dial).await.map_err(late)?
    }

    async fn upgrade(&self, path: &str, headers: http::HeaderMap) -> Result<Socket, DialError> {
        let response = self.client.get(self.link_url(path).await?).headers(headers).send().await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(unexpected(response).await);
        }
        Ok(Box::new(response.upgrade().await?))
    }

    /// The URL that opens a link, with a newly signed nonce.
    async fn link_url(&self, path: &str) -> Result<Url, DialError> {
        let Host { relay, key, audiences, .. } = self.host;
        let registration = Registration::sign(key, &self.nonce().await?);
        let mut url = relay.endpoint(path);
        url.query_pairs_mut()
            .append_pair("registration", &serde_json::json!(registration).to_string())
            .append_pair("did", key.did_key().as_str())
            .append_pair("service_auth", &self.token(SUBSCRIBE_METHOD))
            .extend_pairs(audiences.iter().map(|did| ("audience", did.as_str())));
        Ok(url)
    }

    async fn nonce(&self) -> Result<Nonce, DialError> {
        #[derive(Deserialize)]
        struct Output {
            nonce: String,
        }
        let input = serde_json::json!({"key": self.host.key.did_key().as_str(), "signatures": []});
        let request = self.client.post(self.host.relay.endpoint(NONCE_PATH)).bearer_auth(self.token(NONCE_METHOD));
        let response = request.header("content-type", "application/json").body(input.to_string()).send().await?;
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

/// Only a relay's own refusal is final. A proxy in front of one that is down may answer with any status.
async fn unexpected(response: reqwest::Response) -> DialError {
    #[derive(Deserialize)]
    struct XrpcError {
        error: String,
        #[serde(default)]
        message: String,
    }
    let status = response.status();
    match read_json::<XrpcError>(response).await.map(|it| excerpt(&format!("{}: {}", it.error, it.message))) {
        Some(reason) if matches!(status.as_u16(), 400 | 401 | 403 | 413) => DialError::refusal(reason),
        Some(reason) => DialError::Passing(format!("the relay answered {status}: {reason}")),
        None => DialError::Passing(format!("the relay answered {status}")),
    }
}

async fn read_json<T: DeserializeOwned>(response: reqwest::Response) -> Option<T> {
    serde_json::from_slice(&Body::stream(reqwest::Body::from(response)).read(MAX_REPLY_LEN).await.ok()?).ok()
}
