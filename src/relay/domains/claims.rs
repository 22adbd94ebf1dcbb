//! A host's word that a custom domain is its own, which makes the domain's `did:web` its audience.
//!
//! A record alone is not enough for that: anyone could point their domain at a host, and replay to it the tokens that
//! were meant for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;
use tokio::sync::Semaphore;

use crate::exchange::Failure;
use crate::gate::Credential;
use crate::link::Link;
use crate::link::json::ALIAS;
use crate::relay::admission::Admitted;
use crate::relay::registry::Session;
use crate::relay::route::Destination;
use crate::relay::{State, domains};
use crate::text::excerpt;

pub const MAX_DOMAINS: usize = 16;
/// A frame past these gets no answer, and deployed hosts repeat it.
const MAX_FRAMES_AT_ONCE: usize = 4;

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Claims(Mutex<Vec<String>>);

impl Claims {
    /// False if there is no room for `name`.
    pub fn add(&self, name: &str) -> bool {
        let mut names = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if names.len() < MAX_DOMAINS && !names.iter().any(|held| held == name) {
            names.push(name.to_owned());
        }
        names.iter().any(|held| held == name)
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// A domain that the host has claimed, that `credential` is addressed to, and whose record still names the host.
pub async fn confirmed(
    relay: &Arc<State>,
    admitted: &Admitted,
    claimed: Vec<String>,
    credential: &Credential,
) -> Result<Option<String>, Failure> {
    let Some(name) = claimed.into_iter().find(|name| credential.is_for_domain(name)) else { return Ok(None) };
    Ok(domains::labels_of(relay, &name, admitted.address).await?.contains(&admitted.label()).then_some(name))
}

/// Looks a new link's domains up at its own expense, so that strangers who use up the limits cannot keep them unknown.
pub fn look_ahead(relay: &Arc<State>, admitted: &Admitted) {
    for name in admitted.domains.names() {
        let (relay, address) = (relay.clone(), admitted.address);
        tokio::spawn(async move { domains::labels_of(&relay, &name, address).await.map(drop) });
    }
}

/// What takes the names in the alias frames of a `json` link.
pub fn on_alias(relay: Arc<State>, session: Arc<Session>) -> Box<dyn Fn(Vec<String>) + Send> {
    let frames = Arc::new(Semaphore::new(MAX_FRAMES_AT_ONCE));
    Box::new(move |names| {
        let Ok(permit) = frames.clone().try_acquire_owned() else { return };
        let (relay, session) = (relay.clone(), session.clone());
        tokio::spawn(async move {
            let (mut accepted, mut rejected) = (Vec::new(), BTreeMap::new());
            for (index, name) in names.iter().enumerate() {
                match if index < MAX_DOMAINS {
                    claim(&relay, &session, name).await
                } else {
                    Err("too many hosts in one frame".into())
                } {
                    Ok(name) => accepted.push(name),
                    Err(why) => _ = rejected.insert(domains::parse(name).unwrap_or_else(|| excerpt(name)), why),
                }
            }
            relay.registry.note_change(&session.admitted.label());
            if let Link::Json(sender) = &session.link {
                let result = json!({"$type": format!("{ALIAS}#result"), "accepted": accepted, "rejected": rejected});
                sender.notify(result.to_string(), permit);
            }
        });
    })
}

async fn claim(relay: &Arc<State>, session: &Session, name: &str) -> Result<String, String> {
    let (name, admitted) = (domains::parse(name).ok_or("invalid hostname")?, &session.admitted);
    if Destination::of(&name, &relay.settings) != Destination::Domain {
        return Err("reserved host".into());
    }
    let labels = domains::labels_of(relay, &name, admitted.address).await.map_err(|_| "alias lookup failed")?;
    if !labels.contains(&admitted.label()) {
        return Err(format!("no matching _xrpc.{name} TXT record"));
    }
    if admitted.domains.add(&name) { Ok(name) } else { Err("alias limit reached".into()) }
}
