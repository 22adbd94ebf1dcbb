//! The connections between nodes. Each node dials every other, and sends its own requests on those that it dialled.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Cluster;
use super::keys::tls_name;
use crate::backoff::Backoff;
use crate::exchange::{BodyError, Budget, Handler, Request, Response};
use crate::link::{Budgets, h2, hop};
use crate::relay::accept::listener::Listener;
use crate::relay::{State, forward};
use crate::text::causes;

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
const PROBE_EVERY: Duration = Duration::from_millis(500);
/// Requests that went into a silent connection can only be reported as lost, so it is given up early.
const QUIET_PROBES_UNTIL_DEAD: u8 = 5;

pub(super) async fn keep_dialled(relay: Arc<State>, id: String, node: Arc<hop::Node>) {
    let keep = async |kind: usize| {
        let mut backoff = Backoff::between(PAUSES);
        while let Some(cluster) = &relay.cluster {
            let Err(error) = carry(&relay, cluster, &id, &node, kind).await;
            if node.links[kind].write().take().is_some() {
                backoff = Backoff::between(PAUSES);
            } else {
                relay.faults.log("NodeUnreachable", &format!("{}: {}", node.address, causes(&*error)));
            }
            sleep(backoff.next_pause()).await;
        }
    };
    tokio::join!(keep(0), keep(1));
}

async fn carry(
    relay: &State,
    cluster: &Cluster,
    id: &str,
    node: &hop::Node,
    kind: usize,
) -> Result<Infallible, BodyError> {
    let dial = async {
        let socket = TcpStream::connect(node.address).await?;
        socket.set_nodelay(true)?;
        let socket = cluster.keys.connector.connect(tls_name(id).try_into()?, socket).await?;
        let all = Budget::new(relay.settings.limits.max_total_unread);
        let budgets = Budgets { callbacks: all.clone(), requests: all.clone(), responses: all };
        Ok::<_, BodyError>(h2::open(Box::new(socket), &budgets).await?)
    };
    let (sender, mut driver) = timeout(CONNECT_DEADLINE, dial).await??;
    let sender = Arc::new(sender);
    let mut driver = AbortOnDropHandle::new(tokio::spawn(async move {
        let (_stay, mut goodbye) = oneshot::channel();
        driver.run(&mut goodbye).await
    }));
    let watch = async {
        // Only an answer shows that the other node has accepted this one.
        timeout(CONNECT_DEADLINE, sender.send(probe())).await?.map_err(|_| "it did not accept this node")?;
        *node.links[kind].write() = Some(sender.clone());
        if node.is_connected() {
            tracing::info!("connected to the node at {}", node.address);
            relay.registry.hosts().iter().for_each(|host| host.wake());
        }
        let mut quiet = 0;
        while sender.is_open() {
            if quiet == QUIET_PROBES_UNTIL_DEAD {
                return Err::<(), BodyError>("it has gone silent".into());
            }
            let received = sender.meter.traffic().0;
            _ = tokio::join!(timeout(PROBE_EVERY, sender.send(probe())), sleep(PROBE_EVERY));
            quiet = if sender.meter.traffic().0 == received { quiet + 1 } else { 0 };
        }
        Ok(())
    };
    tokio::select! {
        ended = &mut driver => return Err(ended?.into()),
        watched = watch => watched?,
    }
    // Its stream ids have run out, or the node is leaving. What is open on it goes on.
    driver.detach();
    Err("the connection takes no new requests".into())
}

fn probe() -> Request {
    Request::default()
}

struct Inbound(Arc<State>);

impl Handler for Inbound {
    async fn handle(&self, request: Request) -> Response {
        hop::answer(request, async |label, since, request| forward::from_node(&self.0, label, since, request).await)
            .await
    }
}

pub(super) async fn serve(relay: &Arc<State>, cluster: &Cluster, listener: Listener) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let (socket, _) = listener.next(relay).await;
        while connections.try_join_next().is_some() {}
        let (relay, handshake) = (relay.clone(), cluster.keys.acceptor.accept(socket));
        connections.spawn(async move {
            let open = async { Ok::<_, BodyError>(h2::HostEnd::registered(Box::new(handshake.await?)).await?) };
            match timeout(CONNECT_DEADLINE, open).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(link) => {
                    let (handler, drain) = (Arc::new(Inbound(relay.clone())), relay.draining.cancelled());
                    relay.upgraded.track_future(link.serve(handler, drain)).await;
                }
                Err(error) => relay.faults.log("NodeRefused", &causes(&*error)),
            }
        });
    }
}
