//! A host's word that a custom domain is its own, which makes the domain's `did:web` its audience.
//!
//! A record alone is not enough for that: anyone could point their domain at a host, and replay to it the tokens that
//! were meant for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;

use super::registry::Session;
use super::route::Route;
use super::{State, domains};
use crate::link::Link;
use crate::link::json::ALIAS;
use crate::text::excerpt;

pub const MAX_DOMAINS: usize = 16;
/// A frame past these gets no answer, and deployed hosts repeat it.
const MAX_FRAMES_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Claims(Mutex<Vec<String>>);

impl Claims {
    /// False if there is no room for `name`.
    pub fn add(&self, name: &str) -> bool {
        let mut names = self.0.lock();
        if names.len() < MAX_DOMAINS && !names.iter().any(|held| held == name) {
            names.push(name.to_owned());
        }
        names.iter().any(|held| held == name)
    }

    pub fn includes(&self, name: &str) -> bool {
        self.0.lock().iter().any(|held| held.eq_ignore_ascii_case(name))
    }
}

/// What takes the names in the alias frames of a `json` link.
pub(super) fn on_alias(relay: Arc<State>, session: Arc<Session>) -> Box<dyn Fn(Vec<String>) + Send> {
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
            if let Link::Json(sender) = &session.link {
                let result = json!({"$type": format!("{ALIAS}#result"), "accepted": accepted, "rejected": rejected});
                sender.notify(result.to_string(), permit);
            }
        });
    })
}

async fn claim(relay: &Arc<State>, session: &Session, name: &str) -> Result<String, String> {
    let (name, admitted) = (domains::parse(name).ok_or("invalid hostname")?, &session.admitted);
    if Route::of(&name, &relay.settings) != Route::Domain {
        return Err("reserved host".into());
    }
    let labels = domains::labels_of(relay, &name, admitted.address).await.map_err(|_| "alias lookup failed")?;
    if !labels.contains(&admitted.label()) {
        return Err(format!("no matching _xrpc.{name} TXT record"));
    }
    if admitted.domains.add(&name) { Ok(name) } else { Err("alias limit reached".into()) }
}
