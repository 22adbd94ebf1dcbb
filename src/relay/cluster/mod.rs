//! Several nodes as one relay. NATS holds what they agree on; requests go from node to node.
//!
//! `nats` keeps this node joined, `directory` turns other nodes' hosts into links in the registry, `hops` carries
//! requests, `mirrors` carries events, and `leave` moves hosts off before the node stops.

mod directory;
mod hops;
mod keys;
mod leave;
mod mirrors;
mod nats;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::jetstream::kv::CreateErrorKind;
use bytes::Bytes;
use parking_lot::RwLock;
use tokio::time::timeout;

use self::keys::Keys;
pub(super) use self::leave::move_hosts_off;
use self::nats::Stores;
use super::accept::listener::Listener;
use super::admission::spent::SpendError;
use super::{Settings, StartError, State};
use crate::exchange::{BodyError, ErrorName, Failure};
use crate::settings::duration_or_zero;

/// How long the cluster remembers what has been spent: the longest life that a PDS gives a token, and leeway.
pub const SPENT_FOR: Duration = Duration::from_secs(3600 + 60);

/// How this node joins a cluster.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
#[non_exhaustive]
pub struct ClusterSettings {
    /// NATS servers with JetStream, through which nodes of one --hostname act as one relay
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub cluster: Vec<async_nats::ServerAddr>,
    /// Where other nodes connect
    #[arg(long, value_name = "ADDR", value_parser = super::settings::listen_address)]
    pub cluster_listen: Option<SocketAddr>,
    /// The address at which other nodes reach --cluster-listen [default: its own]
    #[arg(long, value_name = "ADDR", value_parser = super::settings::listen_address)]
    pub cluster_advertise: Option<SocketAddr>,
    /// A file with the secret that all nodes share
    #[arg(long, value_name = "FILE")]
    pub cluster_secret_file: Option<PathBuf>,
    /// Copies of the stores that the first node asks NATS for
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=5))]
    pub cluster_replicas: u8,
    /// The time over which a node that stops moves its hosts to others
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration_or_zero)]
    pub drain_spread: Duration,
}

pub struct Cluster {
    /// New at each start.
    id: String,
    address: SocketAddr,
    pub keys: Keys,
    /// Absent while this node is not in step with NATS.
    stores: RwLock<Option<Arc<Stores>>>,
    has_joined: AtomicBool,
}

impl Cluster {
    pub fn bind(settings: &Settings) -> Result<Option<(Self, Listener)>, StartError> {
        let ClusterSettings {
            cluster_listen: Some(listen), cluster_secret_file: Some(secret), cluster_advertise, ..
        } = &settings.cluster
        else {
            return Ok(None);
        };
        let id = format!("{:016x}", rand::random::<u64>());
        let (keys, listener) = (Keys::derive(secret, &id)?, Listener::tcp("cluster-listen", *listen, settings)?);
        let address = cluster_advertise.unwrap_or(listener.address);
        Ok(Some((Self { id, address, keys, stores: RwLock::default(), has_joined: false.into() }, listener)))
    }

    pub(super) async fn run(&self, relay: &Arc<State>, listener: Listener) -> Infallible {
        tokio::select! {
            never = nats::keep_joined(relay, self) => never,
            never = hops::serve(relay, self, listener) => never,
        }
    }

    /// Whether this node has ever learnt where hosts are.
    pub fn has_joined(&self) -> bool {
        self.has_joined.load(Relaxed)
    }

    pub fn is_degraded(&self) -> bool {
        self.stores.read().is_none()
    }

    fn stores(&self) -> Result<Arc<Stores>, BodyError> {
        self.stores.read().clone().ok_or_else(|| "this node cannot reach NATS".into())
    }

    /// Succeeds once for `id` in the whole cluster. Without NATS nobody can tell, so it fails.
    pub async fn spend(&self, id: &[u8]) -> Result<(), SpendError> {
        let stores = self.stores().map_err(|_| SpendError::Unknown)?;
        match timeout(nats::DEADLINE, stores.spent.create(hex::encode(id), Bytes::new())).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) if error.kind() == CreateErrorKind::AlreadyExists => Err(SpendError::SpentOrExpired),
            _ => Err(SpendError::Unknown),
        }
    }

    /// Sets or removes a lasting value, which every node is then told of.
    pub async fn share(&self, kind: Shared, name: &str, value: Option<&[u8]>) -> Result<(), BodyError> {
        let sealed = value.map(|value| self.keys.seal(value)).transpose()?;
        nats::write(&self.stores()?.lasting, format!("{kind}.{name}"), sealed).await
    }
}

/// What [`Cluster::share`] carries.
#[derive(Clone, Copy, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Shared {
    Disabled,
    Certificate,
    Challenge,
}

pub fn unavailable(why: &str) -> Failure {
    ErrorName::ClusterUnavailable.because(format!("{why}; try again"))
}
