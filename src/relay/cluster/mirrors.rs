//! Events between nodes. Each node reports its own publishers' events, and declares and publishes the others' anew.
//!
//! A report is whole in itself, guard included, so losing one cannot widen a guard. After a loss a mirror starts a new run,
//! which is how watchers tell.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Cluster;
use super::nats::Stores;
use crate::events::hub::{Declaration, Guard, Peer, Report};
use crate::events::outbox::Outbox;
use crate::exchange::{BodyError, Budget, Charge};
use crate::relay::State;

const MAX_UNSENT_REPORTS: usize = 256 * 1024;
const MAX_UNSENT_BYTES: usize = 128 << 20;

/// The queue of this node's reports. Each is the node's id, the report and the data, a line each. An id alone asks all nodes
/// to report again.
pub(super) fn tap(relay: &State, cluster: &Cluster) -> mpsc::Receiver<Bytes> {
    let ((sender, reports), id, budget) =
        (mpsc::channel(MAX_UNSENT_REPORTS), cluster.id.clone(), Budget::new(MAX_UNSENT_BYTES));
    _ = relay.hub.tap.set(Box::new(move |report| {
        let text = match report {
            Some((report, data)) => format!("{id}\n{}\n{data}", serde_json::to_string(report).unwrap_or_default()),
            None => id.clone(),
        };
        let charge = Charge::new(&budget);
        if charge.has_room() {
            _ = sender.try_send(charge.attach(text.into()));
        }
    }));
    reports
}

pub async fn send(stores: &Stores, reports: &mut mpsc::Receiver<Bytes>) -> Result<Infallible, BodyError> {
    loop {
        let report = reports.recv().await.ok_or("the relay has stopped")?;
        // One that is over the server's limit is lost like any other.
        if report.len() <= stores.client.max_payload() {
            stores.client.publish(stores.events.clone(), report).await?;
        }
    }
}

/// By node, publisher and event.
pub struct Mirrors(HashMap<(String, String, String), Mirror>);

struct Mirror {
    peer: Arc<Peer>,
    declaration: Declaration,
    guard: Option<Guard>,
    run: String,
    seq: u64,
}

impl Mirrors {
    pub(super) fn start(relay: &State) -> Self {
        if let Some(tap) = relay.hub.tap.get() {
            tap(None);
        }
        relay.hub.report_all();
        Self(HashMap::new())
    }

    pub fn retain(&mut self, is_alive: impl Fn(&str) -> bool) {
        self.0.retain(|(node, ..), _| is_alive(node));
    }

    pub(super) fn apply(&mut self, relay: &State, message: &[u8]) -> Option<()> {
        let mut lines = str::from_utf8(message).ok()?.splitn(3, '\n');
        let (node, Some(report), Some(data)) = (lines.next()?, lines.next(), lines.next()) else {
            self.retain(|other| other.as_bytes() != message);
            relay.hub.report_all();
            return None;
        };
        let Report { publisher, event, run, seq, since, guard, has_ended } = serde_json::from_str(report).ok()?;
        let (key, guard) = ((node.to_owned(), publisher.to_string(), event.to_string()), guard.into_owned());
        let topic = relay.hub.topic(&publisher, &event.parse().ok()?);
        let held = self.0.remove(&key).filter(|_| topic.is_declared());
        // A late report must not take the event from a newer declaration, nor bring back its guard.
        if has_ended || topic.declared_since().is_some_and(|current| current > since) {
            return None;
        }
        let declare = |peer: &Arc<Peer>| {
            let held = Charge::new(&relay.event_budget.share(relay.settings.events.max_watcher_backlog));
            topic.clone().declare(peer, guard.clone(), held).backdated(since)
        };
        let mut mirror = match held.filter(|held| held.run == run && seq <= held.seq + 1) {
            Some(held) if held.guard == guard => held,
            Some(held) => Mirror { declaration: declare(&held.peer), guard, ..held },
            None => {
                let peer = Arc::new(Peer {
                    did: (*publisher).into(),
                    outbox: Outbox::new(&relay.event_budget),
                    is_local: false,
                });
                Mirror { declaration: declare(&peer), peer, guard, run: run.into(), seq: 0 }
            }
        };
        if seq > mirror.seq && mirror.declaration.publish(data).is_ok() {
            mirror.seq = seq;
        }
        self.0.insert(key, mirror);
        Some(())
    }
}
