//! Leaving the cluster without failing a request.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use http::header::HOST;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Cluster, nats};
use crate::exchange::{Request, headers};
use crate::link::Goodbye;
use crate::relay::State;
use crate::relay::registry::{Host, Session};

/// How long a host has to link to another node, and how long one that cannot may go without new requests.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL_EVERY: Duration = Duration::from_millis(20);

/// Takes the whole spread even with no hosts, so that the load balancer sees in time that this node is not ready.
pub(in crate::relay) async fn move_hosts_off(relay: &Arc<State>) {
    let (started, spread, mut moves) = (Instant::now(), relay.settings.cluster.drain_spread, JoinSet::new());
    // A registration that was under way has finished by then, and few hosts are sent straight back.
    sleep(spread / 5).await;
    let hosts = relay.registry.hosts();
    let links = hosts.iter().flat_map(|host| host.sessions().into_iter().map(move |session| (host.clone(), session)));
    let links: Vec<_> = links.filter(|(_, session)| session.link.is_local()).collect();
    let (count, deadline) = (links.len() as f64, relay.settings.timeouts.shutdown_timeout);
    for (index, (host, session)) in links.into_iter().enumerate() {
        sleep_until(started + spread.mul_f64(0.2 + 0.8 * index as f64 / count)).await;
        moves.spawn(move_off(host, session, deadline));
    }
    sleep_until(started + spread).await;
    moves.join_all().await;
}

async fn move_off(host: Arc<Host>, session: Arc<Session>, shutdown_timeout: Duration) {
    let has_moved = || host.sessions().iter().any(|other| !other.link.is_local() && other.since > session.since);
    if session.admitted.can_move {
        let mut request = Request::default();
        request.headers_mut().insert(headers::RELAY_MOVE, HeaderValue::from_static("true"));
        request.headers_mut().insert(HOST, HeaderValue::from_static("relay"));
        _ = timeout(PATIENCE, session.link.send(request)).await;
        wait_until(PATIENCE, || has_moved() || !session.link.is_open()).await;
    }
    // It is out of reach from now until it has reconnected, so it goes on serving until it has nothing open.
    wait_until(shutdown_timeout, || has_moved() || !session.is_in_use()).await;
    host.retire(&session);
    wait_until(if has_moved() { shutdown_timeout } else { PATIENCE }, || !session.is_in_use()).await;
    host.dismiss(&session, Goodbye::SHUTDOWN);
}

async fn wait_until(patience: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !is_done() && Instant::now() < deadline {
        sleep(POLL_EVERY).await;
    }
}

impl Cluster {
    /// Tells the others at once. If that fails, they forget this node by themselves.
    pub async fn say_goodbye(&self) {
        if let Ok(stores) = self.stores() {
            _ = stores.purge(&self.id).await;
            _ = nats::write(&stores.directory, format!("nodes.{}", self.id), None).await;
        }
    }
}
