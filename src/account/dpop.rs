//! Proofs that the sender of an OAuth token holds the key that it is bound to (RFC 9449).

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use parking_lot::Mutex;
use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize, de, ser};
use serde_json::{Value, json};
use url::{Position, Url};

use super::AccountError;
use super::web::{Reply, Web};
use crate::identity::{BASE64_URL, Curve, SecretKey, unix_time};

const PROOF_LIFE_SECONDS: u64 = 30;
const NONCE_WANTED: &str = "use_dpop_nonce";

/// A session's key, and the latest nonce of its PDS and of its authorization server. It is saved as a JWK.
#[derive(Debug, Clone)]
pub struct DpopKey {
    key: SecretKey,
    nonces: Arc<Mutex<HashMap<url::Origin, String>>>,
}

impl DpopKey {
    pub fn generate() -> Self {
        Self { key: SecretKey::generate(Curve::P256), nonces: Arc::default() }
    }

    /// Sends a request with a proof, and once more if the server asks for its nonce.
    pub async fn send(
        &self,
        web: &Web,
        verb: &http::Method,
        url: &Url,
        access_token: Option<&str>,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<Reply, AccountError> {
        let reply = self.send_once(web, verb, url, access_token, request()).await?;
        if wants_nonce(&reply) { self.send_once(web, verb, url, access_token, request()).await } else { Ok(reply) }
    }

    async fn send_once(
        &self,
        web: &Web,
        verb: &http::Method,
        url: &Url,
        access_token: Option<&str>,
        mut request: RequestBuilder,
    ) -> Result<Reply, AccountError> {
        if let Some(token) = access_token {
            request = request.header(AUTHORIZATION, format!("DPoP {token}"));
        }
        let reply = web.send(request.header("dpop", self.proof(verb, url, access_token))).await?;
        if let Some(nonce) = reply.headers.get("dpop-nonce").and_then(|nonce| nonce.to_str().ok()) {
            self.nonces.lock().insert(url.origin(), nonce.into());
        }
        Ok(reply)
    }

    fn proof(&self, verb: &http::Method, url: &Url, access_token: Option<&str>) -> String {
        let algorithm = self.key.did_key().curve().jwt_algorithm();
        let header = json!({"typ": "dpop+jwt", "alg": algorithm, "jwk": self.key.public_jwk()});
        let now = unix_time() as u64;
        let mut claims = json!({
            "jti": hex::encode(rand::random::<[u8; 16]>()),
            "htm": verb.as_str(),
            "htu": url[..Position::AfterPath],
            "iat": now,
            "exp": now + PROOF_LIFE_SECONDS,
        });
        if let Some(nonce) = self.nonces.lock().get(&url.origin()) {
            claims["nonce"] = nonce.as_str().into();
        }
        if let Some(token) = access_token {
            claims["ath"] = BASE64_URL.encode(digest(&SHA256, token.as_bytes())).into();
        }
        self.key.sign_jwt(&header, &claims)
    }
}

/// An authorization server asks in the body (section 8), and a resource server in a header (section 9).
fn wants_nonce(reply: &Reply) -> bool {
    let challenge = reply.headers.get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
    reply.error_name() == NONCE_WANTED || challenge.is_some_and(|challenge| challenge.contains(NONCE_WANTED))
}

impl Serialize for DpopKey {
    fn serialize<S: ser::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<Value>(&self.key.to_jwk()).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for DpopKey {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = Value::deserialize(deserializer)?.to_string().parse().map_err(de::Error::custom)?;
        Ok(Self { key, nonces: Arc::default() })
    }
}
