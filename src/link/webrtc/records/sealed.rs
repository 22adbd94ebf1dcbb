//! `computer.socialweb.ingress.*`: the caller offers, and both descriptions are encrypted with age.

#![expect(deprecated, reason = "the market's records use X25519")]

use age::x25519::{Identity, Recipient};
use serde_json::{Value, json};

pub const LISTEN: &str = "computer.socialweb.ingress.listen";
pub const OFFER: &str = "computer.socialweb.ingress.offer";
pub const ANSWER: &str = "computer.socialweb.ingress.answer";
const MAX_CIPHERTEXT_LEN: usize = 16 * 1024;

/// Why a dial came to nothing. The name is a metric's label.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
pub enum DialFailure {
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    RepoUnavailable(String),
    #[error("the listener has no listen record of that name with an age key and a fingerprint")]
    NoListenRecord,
    #[error("no offer could be made: {0}")]
    NoOffer(String),
    #[error("no answer came; the listener may be down, or its streams may not carry the relay's repo")]
    NoAnswer,
    #[error("the answer {0}")]
    BadAnswer(&'static str),
    #[error("the answer's fingerprint is not the one in the listen record")]
    WrongFingerprint,
    #[error("the listener answered, but WebRTC did not connect")]
    NotConnected,
}

/// One offer to a listener, and the key for its answer.
pub struct Envelope {
    listener: Recipient,
    fingerprint: String,
    reply_key: Identity,
}

impl Envelope {
    pub fn to(listen_record: &Value) -> Result<Self, DialFailure> {
        let listener = listen_record["key"].as_str().and_then(|key| key.parse().ok());
        let (listener, fingerprint) =
            listener.zip(listen_record["fingerprint"].as_str()).ok_or(DialFailure::NoListenRecord)?;
        Ok(Self { listener, fingerprint: fingerprint.trim().to_owned(), reply_key: Identity::generate() })
    }

    pub fn offer_record(&self, listen_name: &str, sdp: &str) -> Result<Value, DialFailure> {
        let plain = json!({"sdp": sdp, "replyTo": self.reply_key.to_public().to_string()}).to_string();
        let ciphertext = age::encrypt_and_armor(&self.listener, plain.as_bytes())
            .map_err(|error| DialFailure::NoOffer(error.to_string()))?;
        if ciphertext.len() > MAX_CIPHERTEXT_LEN {
            return Err(DialFailure::NoOffer("it has too many candidates for a record; set --webrtc-advertise".into()));
        }
        Ok(json!({"$type": OFFER, "ciphertext": ciphertext, "to": listen_name, "createdAt": super::now()}))
    }

    /// The answer's SDP, if it is from the holder of the certificate that the listen record names.
    pub fn open(&self, answer_record: &Value) -> Result<String, DialFailure> {
        let ciphertext = answer_record["ciphertext"].as_str().filter(|text| text.len() <= MAX_CIPHERTEXT_LEN);
        let plain = ciphertext.and_then(|text| age::decrypt(&self.reply_key, text.as_bytes()).ok());
        let answer: Value =
            serde_json::from_slice(&plain.ok_or(DialFailure::BadAnswer("does not decrypt"))?).unwrap_or_default();
        let sdp = answer["sdp"].as_str().ok_or(DialFailure::BadAnswer("has no sdp"))?;
        let mut fingerprints = sdp.lines().filter_map(|line| line.trim().strip_prefix("a=fingerprint:")).peekable();
        let is_the_listeners =
            fingerprints.peek().is_some() && fingerprints.all(|it| it.trim().eq_ignore_ascii_case(&self.fingerprint));
        if is_the_listeners { Ok(sdp.to_owned()) } else { Err(DialFailure::WrongFingerprint) }
    }
}
