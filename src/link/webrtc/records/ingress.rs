//! `com.publicdomainrelay.temp.ingress.webRTC`: the listener offers, in plain text.

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::atproto::Repos;
use crate::identity::{Did, StrongRef};
use crate::trust::{Denial, refused};

pub const COLLECTION: &str = "com.publicdomainrelay.temp.ingress.webRTC";
pub const LISTEN_RKEY: &str = "webrtc";
pub const PATH: &str = "/link/webrtc/records";
const MAX_REFERENCES: usize = 8;

/// What is posted to the relay, and what it replies.
#[derive(Serialize, Deserialize)]
pub struct References {
    pub ingress: Vec<StrongRef>,
}

/// What an offer and its answer have in common.
#[derive(Deserialize)]
pub struct Session {
    /// Of the listener.
    id: String,
    session: String,
    descriptor: Option<StrongRef>,
}

fn ingress_id(listener: &Did) -> String {
    hex::encode(&digest(&SHA256, format!("socialweb.computer/ingress/{listener}").as_bytes()).as_ref()[..16])
}

pub fn listen_record(listener: &Did) -> Value {
    record("listen", &ingress_id(listener))
}

fn record(mode: &str, id: &str) -> Value {
    json!({"$type": COLLECTION, "kind": "webrtc", "mode": mode, "id": id, "createdAt": super::now()})
}

impl Session {
    pub fn new(listener: &Did, descriptor: StrongRef) -> Self {
        Self {
            id: ingress_id(listener),
            session: hex::encode(rand::random::<[u8; 16]>()),
            descriptor: Some(descriptor),
        }
    }

    /// An `offer` or `answer` record for `peer`.
    pub fn record(&self, mode: &str, peer: &Did, sdp: &str) -> Value {
        let mut record = record(mode, &self.id);
        (record["peer"], record["session"], record["sdp"]) =
            (peer.as_str().into(), self.session.as_str().into(), sdp.into());
        if let Some(descriptor) = &self.descriptor {
            record["descriptor"] = json!(descriptor);
        }
        record
    }
}

impl References {
    /// The offer that `listener` has made to `relay`, and its SDP.
    pub async fn offer(&self, repos: &Repos, listener: &Did, relay: &Did) -> Result<(Session, String), Denial> {
        let (session, sdp) = self.read(repos, "offer", listener, relay).await?;
        if session.id == ingress_id(listener) {
            Ok((session, sdp))
        } else {
            refused("the offer's id is not its repo's ingress id")
        }
    }

    /// The SDP with which `relay` has answered `listener`'s offer.
    pub async fn answer(
        &self,
        repos: &Repos,
        offered: &Session,
        listener: &Did,
        relay: &Did,
    ) -> Result<String, Denial> {
        let (session, sdp) = self.read(repos, "answer", relay, listener).await?;
        if (&session.id, &session.session) == (&offered.id, &offered.session) {
            Ok(sdp)
        } else {
            refused("the answer is for another offer")
        }
    }

    async fn read(&self, repos: &Repos, mode: &str, author: &Did, peer: &Did) -> Result<(Session, String), Denial> {
        if self.ingress.len() > MAX_REFERENCES {
            return refused("ingress has more than 8 references");
        }
        if self.ingress.iter().any(|it| it.uri.repo() != author || it.uri.collection() != COLLECTION) {
            return refused(format!("each ingress reference must be a {COLLECTION} record in {author}"));
        }
        for reference in &self.ingress {
            let record = repos.get(&reference.uri).await.map_err(|error| Denial::unreadable(&reference.uri, error))?;
            let Some(record) = record.filter(|record| record.cid == reference.cid).map(|record| record.value) else {
                return refused(format!("{} has been changed or deleted", reference.uri));
            };
            if record["kind"] != "webrtc" || record["mode"] != mode {
                continue;
            } else if record["peer"] != peer.as_str() {
                return refused(format!("the {mode}'s peer is not {peer}"));
            }
            let session = Session::deserialize(&record).ok().filter(|it| (1..=64).contains(&it.session.len()));
            let found = session.zip(record["sdp"].as_str().map(str::to_owned));
            return found.map_or_else(|| refused(format!("the {mode} needs an id, a session and an sdp")), Ok);
        }
        refused(format!("ingress names no {mode}"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ingress_id_is_the_markets() {
        assert_eq!(
            super::ingress_id(&"did:plc:aaaaaaaaaaaaaaaaaaaaaaaa".parse().unwrap()),
            "28be0602f006f3e57a409c6dd22abf90"
        );
    }
}
