//! Which node has which host. Another node's host is a link in the registry like any other, so no request waits on NATS.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, hops};
use crate::identity::Label;
use crate::link::{Link, hop};
use crate::relay::State;
use crate::relay::admission::Admitted;
use crate::relay::registry::Registration;

/// For a node that can be neither reached nor heard. Its hosts' requests have waited for other links all along.
const FORGET_AFTER: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Entry<A> {
    node: SocketAddr,
    since: u64,
    transport: String,
    admitted: A,
}

#[derive(Default)]
pub struct Directory(HashMap<String, Member>);

struct Member {
    node: Arc<hop::Node>,
    heard: Instant,
    hosts: HashMap<Label, Registration>,
    _dialling: AbortOnDropHandle<()>,
}

/// What this node has to say of `label`.
pub(super) fn entry_of(relay: &State, cluster: &Cluster, label: &Label) -> Option<Vec<u8>> {
    let session = relay.registry.find(label.as_str())?.newest_local()?;
    let transport = session.link.transport().to_string();
    serde_json::to_vec(&Entry { node: cluster.address, since: session.since, transport, admitted: &session.admitted })
        .ok()
}

impl Directory {
    /// `is_news` is false for what was written before this connection to NATS.
    pub(super) fn apply(
        &mut self,
        relay: &Arc<State>,
        cluster: &Cluster,
        key: &str,
        value: Option<&[u8]>,
        is_news: bool,
    ) -> Option<()> {
        let mut parts = key.splitn(3, '.').skip(1);
        match (parts.next()?, parts.next().and_then(Label::parse), value) {
            // Its host may have left while NATS was away.
            (id, Some(label), Some(_)) if id == cluster.id && !is_news => relay.registry.note_change(&label),
            (id, ..) if id == cluster.id => {}
            (id, None, Some(address)) => {
                self.member(relay, id, str::from_utf8(address).ok()?.parse().ok()?).heard = Instant::now()
            }
            (id, None, None) => _ = self.0.remove(id),
            (id, Some(label), None) => _ = self.0.get_mut(id)?.hosts.remove(&label),
            (id, Some(label), Some(entry)) => {
                let Entry::<Admitted> { node, since, transport, admitted } = serde_json::from_slice(entry).ok()?;
                let member = self.member(relay, id, node);
                let link = Link::Hop(hop::Sender::new(member.node.clone(), transport.parse().ok()?, &label, since)?);
                member.hosts.insert(
                    label.clone(),
                    relay.registry.find_or_add(label).register_since(admitted, link, Some(since)),
                );
            }
        }
        Some(())
    }

    fn member(&mut self, relay: &Arc<State>, id: &str, address: SocketAddr) -> &mut Member {
        self.0.entry(id.to_owned()).or_insert_with(|| {
            let node = Arc::new(hop::Node { address, links: Default::default() });
            let dialling = tokio::spawn(hops::keep_dialled(relay.clone(), id.to_owned(), node.clone()));
            Member { node, heard: Instant::now(), hosts: HashMap::new(), _dialling: AbortOnDropHandle::new(dialling) }
        })
    }

    pub fn knows(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    /// This node could not hear anyone.
    pub fn excuse_silence(&mut self) {
        self.0.values_mut().for_each(|member| member.heard = Instant::now());
    }

    /// Returns their ids.
    pub fn forget_the_dead(&mut self) -> Vec<String> {
        self.0
            .extract_if(|_, it| it.heard.elapsed() > FORGET_AFTER && !it.node.is_connected())
            .map(|(id, _)| id)
            .collect()
    }
}
