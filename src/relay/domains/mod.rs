//! Custom domains: a TXT record at `_xrpc.<name>` says which host serves the name.

pub mod acme;
pub mod caddy;
pub mod certificates;
pub mod claims;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::RData;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::rate::AddressRate;
use super::registry::Session;
use super::route::{self, Destination};
use super::{Settings, StartError, State};
use crate::cache::Cache;
use crate::exchange::{ErrorName, Failure};
use crate::identity::Label;

const LOOKUP_DEADLINE: Duration = Duration::from_secs(5);
/// How long a request waits for a new answer when there is a recent one, or DNS is failing.
const REFRESH_PATIENCE: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// How long an answer outlives the DNS that gave it.
const MAX_STALE: Duration = Duration::from_secs(24 * 3600);
const MAX_LOOKUPS: usize = 256;
const MAX_LABELS: usize = 8;
const CACHE_BYTES: u64 = 16 << 20;
const ENTRY_BYTES: usize = 1024;
/// No public domain can lead to a relay that has such a name (RFC 6761, RFC 6762).
const PRIVATE_SUFFIXES: [&str; 5] = ["localhost", "test", "example", "invalid", "local"];

pub struct Domains {
    dns: Option<TokioResolver>,
    /// Apart from the rest, so that made-up names cannot push them out.
    known: Cache<Box<str>, Arc<Entry>>,
    others: Cache<Box<str>, Arc<Entry>>,
    rate: AddressRate,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct Entry(Mutex<Knowledge>);

#[derive(Default)]
struct Knowledge {
    answer: Option<(Arc<[Label]>, Instant)>,
    /// The latest look-up, and when the next may begin.
    lookup: Option<(Shared<BoxFuture<'static, ()>>, Instant)>,
    has_failed: bool,
}

impl Domains {
    pub fn new(settings: &Settings) -> Result<Self, StartError> {
        let is_private = settings.hostname.rsplit('.').next().is_some_and(|last| PRIVATE_SUFFIXES.contains(&last));
        let (server, rate) = (settings.domains.dns_server, settings.domains.lookup_rate);
        let dns = (server.is_some() || !is_private).then(|| resolver(server)).transpose();
        let [known, others] = [(); 2].map(|()| Cache::new(CACHE_BYTES, ENTRY_BYTES));
        Ok(Self {
            dns: dns.map_err(|error| StartError::Dns(error.to_string()))?,
            known,
            others,
            rate: AddressRate::new(rate, rate.saturating_mul(10)),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
        })
    }
}

fn resolver(server: Option<SocketAddr>) -> Result<TokioResolver, NetError> {
    let mut builder = match server {
        None => TokioResolver::builder_tokio()?,
        Some(address) => {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            let config = ResolverConfig::from_parts(None, vec![], vec![server]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        }
    };
    // Its cache would add a record's own TTL to --domain-refresh.
    builder.options_mut().cache_size = 0;
    builder.build()
}

/// `text` in the form that is looked up, if it can be a custom domain anywhere.
pub fn parse(text: &str) -> Option<String> {
    let name = crate::settings::hostname(&route::bare_name(text.trim())).ok()?;
    (name.contains('.') && name.parse::<IpAddr>().is_err()).then_some(name)
}

/// The host that serves `name`: the first in its records that is connected, or else the first.
pub async fn host_of(relay: &Arc<State>, name: &str, asker: IpAddr) -> Result<Label, Failure> {
    let labels = labels_of(relay, name, asker).await?;
    let connected = (labels.len() > 1).then(|| labels.iter().find(|label| is_connected(relay, label))).flatten();
    connected.or(labels.first()).cloned().ok_or_else(super::forward::not_found)
}

/// The link that `name` leads to, if it is a custom domain. Only such a name may have a certificate.
pub async fn server_of(relay: &Arc<State>, name: &str, asker: IpAddr) -> Option<Arc<Session>> {
    if Destination::of(name, &relay.settings) != Destination::Domain {
        return None;
    }
    let label = host_of(relay, name, asker).await.ok()?;
    relay.registry.find(label.as_str())?.serving()
}

fn is_connected(relay: &State, label: &Label) -> bool {
    relay.registry.find(label.as_str()).is_some_and(|host| host.serving().is_some())
}

/// The hosts that the records of `name` list.
pub async fn labels_of(relay: &Arc<State>, name: &str, asker: IpAddr) -> Result<Arc<[Label]>, Failure> {
    let (domains, refresh) = (&relay.domains, relay.settings.domains.domain_refresh);
    let known = domains.known.get(name);
    let is_known = known.is_some();
    let entry = match known {
        Some(entry) => entry,
        None if domains.dns.is_none() || parse(name).is_none() => return Ok(Arc::default()),
        None => domains.others.get_or_insert_with(&name.into(), ENTRY_BYTES, Arc::default),
    };
    let (lookup, patience) = {
        let mut knowledge = entry.0.lock();
        if let Some((labels, _)) = knowledge.answer.as_ref().filter(|(_, when)| when.elapsed() < refresh) {
            return Ok(labels.clone());
        }
        let lookup = match knowledge.lookup.as_ref().filter(|(_, next)| Instant::now() < *next) {
            Some((lookup, _)) => lookup.clone(),
            None => {
                let lookup = start_lookup(relay, name, &entry, Some(asker).filter(|_| !is_known))?;
                knowledge.lookup.insert((lookup, Instant::now() + LOOKUP_DEADLINE + RETRY_AFTER)).0.clone()
            }
        };
        let is_good_enough = |(labels, when): &(Arc<[Label]>, Instant)| {
            !labels.is_empty() && (knowledge.has_failed || when.elapsed() < 2 * refresh)
        };
        (
            lookup,
            if knowledge.answer.as_ref().is_some_and(is_good_enough) { REFRESH_PATIENCE } else { 2 * LOOKUP_DEADLINE },
        )
    };
    _ = Box::pin(timeout(patience, lookup)).await;
    // Callers take a 404 as final, so an absence is not believed for longer.
    let life = |labels: &[Label]| refresh + if labels.is_empty() { Duration::ZERO } else { MAX_STALE };
    let answer = entry.0.lock().answer.clone().filter(|(labels, when)| when.elapsed() < life(labels));
    let unknown =
        || ErrorName::IdentityUnavailable.because("the name's _xrpc record could not be looked up; nothing was sent");
    answer.map(|(labels, _)| labels).ok_or_else(unknown)
}

/// A `stranger` has asked for a name that no record is known for, and is held to the limits.
fn start_lookup(
    relay: &Arc<State>,
    name: &str,
    entry: &Arc<Entry>,
    stranger: Option<IpAddr>,
) -> Result<Shared<BoxFuture<'static, ()>>, Failure> {
    let domains = &relay.domains;
    let permit = stranger.map(|address| {
        let permit = domains.rate.allows(address).then(|| domains.lookups.clone().try_acquire_owned().ok());
        permit.flatten().ok_or_else(|| ErrorName::RateLimited.because("too many unknown names are being asked for"))
    });
    let (permit, relay, name, entry) = (permit.transpose()?, relay.clone(), Box::<str>::from(name), entry.clone());
    let task = tokio::spawn(async move {
        let found = timeout(LOOKUP_DEADLINE, read_records(&relay, &name)).await;
        drop(permit);
        match found.unwrap_or(Err(NetError::Timeout)) {
            Ok(labels) => {
                if !labels.is_empty() {
                    relay.domains.known.insert(name, entry.clone(), ENTRY_BYTES);
                }
                *entry.0.lock() = Knowledge { answer: Some((labels, Instant::now())), ..Knowledge::default() };
            }
            Err(error) => {
                relay.faults.log("DomainLookupFailed", &format!("{name}: {error}"));
                let mut knowledge = entry.0.lock();
                knowledge.has_failed = true;
                knowledge.lookup.iter_mut().for_each(|(_, next)| *next = Instant::now() + RETRY_AFTER);
            }
        }
    });
    Ok(task.map(drop).boxed().shared())
}

async fn read_records(relay: &State, name: &str) -> Result<Arc<[Label]>, NetError> {
    let Some(dns) = &relay.domains.dns else { return Ok(Arc::default()) };
    let found = match dns.txt_lookup(format!("_xrpc.{name}.")).await {
        Err(error) if error.is_no_records_found() => return Ok(Arc::default()),
        found => found?,
    };
    let labels = found.answers().iter().filter_map(|record| {
        let RData::TXT(text) = &record.data else { return None };
        let text = text.to_string().to_ascii_lowercase();
        let text = text.trim().trim_matches('"').trim_end_matches('.');
        match Destination::of(text, &relay.settings) {
            Destination::Host(label) => Label::parse(label),
            _ if text.starts_with("did:") => Label::parse(Label::of(text).as_str()),
            _ => None,
        }
    });
    Ok(labels.take(MAX_LABELS).collect())
}
