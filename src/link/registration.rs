//! What a host sends to prove its key, on every kind of link.

use base64::Engine;
use serde::{Deserialize, Serialize};

use crate::identity::{BASE64, SecretKey};

pub const NONCE_METHOD: &str = "com.fedproxy.temp.xrpc.getRegistrationNonce";
pub const NONCE_PATH: &str = "/xrpc/com.fedproxy.temp.xrpc.getRegistrationNonce";
/// The `lxm` of the token that opens a link.
pub const SUBSCRIBE_METHOD: &str = "com.fedproxy.temp.xrpc.subscribe";

/// The key that signs a nonce also signs tokens and record CIDs. Neither has this length.
pub type Nonce = [u8; 64];

pub fn decode_nonce(text: &str) -> Option<Nonce> {
    BASE64.decode(text).ok()?.try_into().ok()
}

/// The `registration` query parameter.
#[derive(Serialize, Deserialize)]
#[serde(tag = "$type", rename = "com.fedproxy.temp.xrpc.registration")]
pub struct Registration {
    pub key: String,
    pub nonce: String,
    pub signatures: Vec<Signature>,
}

#[derive(Serialize, Deserialize)]
pub struct Signature {
    #[serde(default)]
    pub key: String,
    pub signature: String,
}

impl Registration {
    pub fn sign(key: &SecretKey, nonce: &Nonce) -> Self {
        let signature = Signature { key: key.did_key().to_string(), signature: BASE64.encode(key.sign(nonce)) };
        Self { key: key.did_key().to_string(), nonce: BASE64.encode(nonce), signatures: vec![signature] }
    }
}
