//! What callers send, and what hosts answer.

use bytes::Bytes;
use keyrelay::gate::Callback;
use keyrelay::identity::{Label, SecretKey};
use serde_json::json;

pub const ANSWER: &str = r#"{"ok":true}"#;
pub const BID_LEN: usize = 1300;

/// A signed bid as the market writes it, padded to at least `len` bytes with more references of the same kind.
pub fn bid(len: usize) -> Bytes {
    let (bidder, cid) =
        ("did:plc:b7xq2mzv4k3wn6ty5rj2hdfa", "bafyreideep4kr4sjxpvtbq3j6iqpkm5emqu3q3npcnotoot63m6jgznsna");
    let uri =
        |collection: &str| format!("at://{bidder}/com.publicdomainrelay.temp.{collection}/bid-5f0c1d2e3a4b5c6d7e8f");
    let reference = |collection| json!({"$type": "com.atproto.repo.strongRef", "uri": uri(collection), "cid": cid});
    let mut bid = json!({"uri": uri("market.bid"), "cid": cid});
    if len >= BID_LEN {
        bid["record"] = json!({
            "$type": "com.publicdomainrelay.temp.market.bid",
            "rfp": reference("market.rfp"),
            "payload": reference("market.bids.free"),
            "config": reference("compute.config.wif.simple"),
            "createdAt": "2026-11-10T15:08:00Z",
            "signatures": [{
                "$type": "network.attested.signature",
                "key": "did:key:zQ3shVrR48stw4sGJ1NgWb9TzCGMxZ6dP2CVWbzMbwbUVCNFQ",
                "cid": cid,
                "issuer": bidder,
                "signature": {"$bytes": "5WpdIuEUUfVUYaozsi8G0B3cWO09cgZbIIwg1t2YKdUn/FEznOndsz/qgiYb89zwxYCbB71f7yQK5Lr7NasfoA"},
            }],
        });
    }
    let padding = reference("market.rfp");
    let count = len.saturating_sub(bid.to_string().len()) / (padding.to_string().len() + 1);
    if count > 0 {
        bid["ingress"] = vec![padding; count].into();
    }
    bid.to_string().into()
}

/// A request as it goes on the wire. Requests share their body.
pub struct Wire {
    pub head: String,
    pub body: Bytes,
}

/// A `submitBid` with a new token.
pub fn callback(caller: &SecretKey, host: &Label, body: &Bytes) -> Wire {
    let token = testkit::token(caller, &host.did_web("localhost"), Callback::SubmitBid.nsid());
    post(&testkit::path_of(Callback::SubmitBid), host, &token, body)
}

pub const DOMAIN: &str = "app.customer.test";

/// The same, but sent to a custom domain of the host's, if there is one.
pub fn callback_at(domain: Option<&str>, caller: &SecretKey, host: &Label, body: &Bytes) -> Wire {
    let Wire { head, body } = callback(caller, host, body);
    Wire { head: domain.into_iter().fold(head, |head, name| head.replace(&format!("{host}.localhost"), name)), body }
}

pub fn post(path: &str, host: &Label, token: &str, body: &Bytes) -> Wire {
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: {host}.localhost\r\nUser-Agent: Go-http-client/1.1\r\nContent-Length: {}\r\n\
         Authorization: Bearer {token}\r\nContent-Type: application/json\r\nAccept-Encoding: gzip\r\n\r\n",
        body.len(),
    );
    Wire { head, body: body.clone() }
}
