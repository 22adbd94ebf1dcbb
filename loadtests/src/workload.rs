//! What callers send, and what hosts answer.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use keyrelay::gate::Callback;
use keyrelay::identity::{Grant, Label, SecretKey, attestation, record_cid};
use serde_json::{Value, json};

pub const ANSWER: &str = r#"{"ok":true}"#;
pub const BID_LEN: usize = 1300;
pub const BIDDER: &str = "did:plc:b7xq2mzv4k3wn6ty5rj2hdfa";
const CID: &str = "bafyreideep4kr4sjxpvtbq3j6iqpkm5emqu3q3npcnotoot63m6jgznsna";
/// A larger body goes to a path that is no callback's.
const MAX_CALLBACK_LEN: usize = 2 << 20;

fn uri(collection: &str) -> String {
    format!("at://{BIDDER}/com.publicdomainrelay.temp.{collection}/bid-5f0c1d2e3a4b5c6d7e8f")
}

/// A bid's record, unsigned. Signed and wrapped, it comes to just under `len` bytes, or to 1.3 KB if that is more.
pub fn record(len: usize) -> Value {
    let reference = |collection| json!({"$type": "com.atproto.repo.strongRef", "uri": uri(collection), "cid": CID});
    let mut record = json!({
        "$type": "com.publicdomainrelay.temp.market.bid",
        "rfp": reference("market.rfp"),
        "payload": reference("market.bids.free"),
        "config": reference("compute.config.wif.simple"),
        "createdAt": "2026-11-10T15:08:00Z",
    });
    let padding = reference("market.rfp");
    if let count @ 1.. = len.saturating_sub(BID_LEN + 100) / (padding.to_string().len() + 1) {
        record["ingress"] = vec![padding; count].into();
    }
    record
}

/// A `submitBid` as the market writes it, whose record `key` has signed.
pub fn attested_bid(key: &SecretKey, len: usize) -> Result<Bytes> {
    let (mut record, bidder) = (record(len), BIDDER.parse()?);
    attestation::sign(&mut record, &bidder, key, Some(&bidder))?;
    Ok(json!({"uri": uri("market.bid"), "cid": record_cid(&record)?.to_string(), "record": record}).to_string().into())
}

/// The same by any key. Under 1.3 KB, it is a bid without its record.
pub fn bid(len: usize) -> Bytes {
    if len < BID_LEN {
        return json!({"uri": uri("market.bid"), "cid": CID}).to_string().into();
    }
    attested_bid(&testkit::new_key(), len).expect("the record is well formed")
}

/// A request as it goes on the wire. Requests share their body.
pub struct Wire {
    pub head: String,
    pub body: Bytes,
}

impl Wire {
    pub fn to_http2(&self) -> Result<http::Request<()>> {
        let mut headers = [httparse::EMPTY_HEADER; 8];
        let mut head = httparse::Request::new(&mut headers);
        head.parse(self.head.as_bytes())?;
        let uri = format!("https://{}{}", str::from_utf8(head.headers[0].value)?, head.path.unwrap_or_default());
        let request =
            head.headers[1..].iter().fold(http::Request::post(uri), |all, one| all.header(one.name, one.value));
        Ok(request.body(())?)
    }
}

pub fn token(key: &SecretKey, issuer: &str, host: &Label) -> String {
    let (audience, method) = (&host.did_web("localhost"), Callback::SubmitBid.nsid());
    Grant { issuer, audience, method, lifetime: Duration::from_secs(3600) }.sign(key)
}

/// A `submitBid` with a new token.
pub fn callback(caller: &SecretKey, host: &Label, body: &Bytes) -> Wire {
    post(&format!("{host}.localhost"), &token(caller, caller.did_key().as_str(), host), body)
}

/// With the headers that the market's Go callers send.
pub fn post(name: &str, token: &str, body: &Bytes) -> Wire {
    let path = if body.len() > MAX_CALLBACK_LEN { "/upload".into() } else { testkit::path_of(Callback::SubmitBid) };
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: {name}\r\nUser-Agent: Go-http-client/1.1\r\nContent-Length: {}\r\n\
         Authorization: Bearer {token}\r\nContent-Type: application/json\r\nAccept-Encoding: gzip\r\n\r\n",
        body.len(),
    );
    Wire { head, body: body.clone() }
}
