//! did:plc and did:web resolution, cached.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use url::Url;

use super::fetch::is_json;
use super::{DidDocument, FetchError, Fetcher};
use crate::cache::{Cache, CacheCounts};
use crate::identity::{Did, is_dns_label};
use crate::settings::{duration, duration_or_zero, http_url};
use crate::tls::Roots;

const MAX_DOCUMENT_LEN: usize = 64 * 1024;
const CACHE_BYTES: u64 = 64 << 20;
/// What a cached DID costs besides its document.
const ENTRY_BYTES: usize = 3 * 1024;
/// Short, since an account may be made a moment before its first call.
const FAILURE_LIFE: Duration = Duration::from_secs(2);
/// Anyone can send a bad signature, so it cannot cause a fetch each time.
const REFETCH_PAUSE: Duration = Duration::from_secs(10);
const MAX_PENDING_FETCHES: usize = 4096;

/// Where DID documents come from, and for how long they are believed.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "DID resolution")]
pub struct DirectorySettings {
    /// The PLC directory, trusted as given
    #[arg(long, value_name = "URL", env = "KEYRELAY_PLC_URL", default_value = "https://plc.directory", value_parser = http_url)]
    pub plc_url: Url,
    /// Let fetches that peers cause use plain HTTP and private addresses (for development)
    #[arg(long, env = "KEYRELAY_ALLOW_PRIVATE_ADDRESSES", value_parser = clap::builder::BoolishValueParser::new())]
    pub allow_private_addresses: bool,
    /// How long a DID document is used before it is fetched again; a removed key works this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub did_cache_ttl: Duration,
    /// How much longer a document is used while its server is down
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration_or_zero)]
    pub did_stale_ttl: Duration,
}

impl Default for DirectorySettings {
    fn default() -> Self {
        crate::settings::defaults()
    }
}

/// Resolves DIDs, fetching each document once however many wait for it. Cloning is cheap.
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

struct Shared {
    settings: DirectorySettings,
    // Apart, so that slow did:web servers, which anyone can run, cannot crowd out the PLC directory.
    plc: Source,
    web: Source,
    cache: Cache<Did, Arc<Mutex<Entry>>>,
    counts: CacheCounts,
}

struct Source {
    fetcher: Fetcher,
    pending: Arc<Semaphore>,
}

#[derive(Default)]
struct Entry {
    latest: Option<Arc<Resolved>>,
    failure: Option<(FetchError, Instant)>,
    last_refetch: Option<Instant>,
    /// Its sender is dropped when the running fetch has stored its result.
    fetch: Option<watch::Receiver<()>>,
}

/// A document as it was at one fetch.
#[derive(Debug)]
pub struct Resolved {
    /// The keys and services.
    pub document: DidDocument,
    pub(super) fetched_at: Instant,
    fresh_until: Instant,
    replaced: AtomicBool,
}

impl Resolved {
    /// Whether conclusions drawn from the document still hold: it is fresh, and no later fetch has replaced it.
    pub fn is_current(&self) -> bool {
        !self.replaced.load(Ordering::Relaxed) && Instant::now() < self.fresh_until
    }
}

impl Resolver {
    /// A resolver with an empty cache.
    pub fn new(settings: DirectorySettings, roots: &Roots) -> Result<Self, reqwest::Error> {
        let source = |allow_private| {
            let pending = Arc::new(Semaphore::new(MAX_PENDING_FETCHES));
            Fetcher::new(allow_private, roots).map(|fetcher| Source { fetcher, pending })
        };
        let (plc, web) = (source(true)?, source(settings.allow_private_addresses)?);
        let (cache, counts) = (Cache::new(CACHE_BYTES, ENTRY_BYTES), CacheCounts::default());
        Ok(Self(Arc::new(Shared { settings, plc, web, cache, counts })))
    }

    /// The document of a did:plc or did:web.
    pub async fn resolve(&self, did: &Did) -> Result<Arc<Resolved>, FetchError> {
        let entry = self.entry(did);
        let fetch = {
            let mut state = entry.lock();
            let is_known = state.failed_lately() || state.latest.as_ref().is_some_and(|latest| latest.is_current());
            self.0.counts.record(is_known);
            if is_known {
                return self.answer(&state);
            }
            let fetch = self.start_fetch(did, &entry, &mut state);
            // Once the server is known to be down, nobody waits for the next try.
            match self.answer(&state) {
                Ok(stale) if state.failure.is_some() => return Ok(stale),
                _ => fetch,
            }
        };
        self.answer_after(fetch, &entry).await
    }

    /// A document that was fetched within `max_age`, and so never one that outlives an outage.
    pub(super) async fn resolve_within(&self, did: &Did, max_age: Duration) -> Result<Arc<Resolved>, FetchError> {
        let (entry, asked) = (self.entry(did), Instant::now());
        let recent =
            |state: &Entry| state.latest.clone().filter(|latest| asked.duration_since(latest.fetched_at) <= max_age);
        let fetch = {
            let mut state = entry.lock();
            if let Some(known) = recent(&state) {
                return Ok(known);
            }
            if state.failed_lately() { None } else { self.start_fetch(did, &entry, &mut state) }
        };
        _ = self.answer_after(fetch, &entry).await;
        let state = entry.lock();
        recent(&state).ok_or_else(|| state.error())
    }

    pub(super) fn settings(&self) -> &DirectorySettings {
        &self.0.settings
    }

    /// The document that has replaced `outdated`, whose key failed a signature check, if there is one.
    pub async fn refetch(&self, did: &Did, outdated: &Arc<Resolved>) -> Option<Arc<Resolved>> {
        let entry = self.entry(did);
        let fetch = {
            let mut state = entry.lock();
            if state.last_refetch.is_none_or(|when| when.elapsed() >= REFETCH_PAUSE) {
                state.last_refetch = Some(Instant::now());
                self.start_fetch(did, &entry, &mut state)
            } else {
                state.fetch.clone()
            }
        };
        self.answer_after(fetch, &entry).await.ok().filter(|latest| !Arc::ptr_eq(latest, outdated))
    }

    pub(crate) fn cache_counts(&self) -> &CacheCounts {
        &self.0.counts
    }

    fn entry(&self, did: &Did) -> Arc<Mutex<Entry>> {
        self.0.cache.get_or_insert_with(did, ENTRY_BYTES, Arc::default)
    }

    fn answer(&self, state: &Entry) -> Result<Arc<Resolved>, FetchError> {
        let is_usable = |latest: &Arc<Resolved>| latest.fresh_until.elapsed() <= self.0.settings.did_stale_ttl;
        state.latest.clone().filter(is_usable).ok_or_else(|| state.error())
    }

    async fn answer_after(
        &self,
        fetch: Option<watch::Receiver<()>>,
        entry: &Mutex<Entry>,
    ) -> Result<Arc<Resolved>, FetchError> {
        if let Some(mut fetch) = fetch {
            _ = fetch.changed().await;
        }
        self.answer(&entry.lock())
    }

    /// Joins the running fetch, or starts one in a task of its own, which a waiter's leaving does not end.
    fn start_fetch(&self, did: &Did, entry: &Arc<Mutex<Entry>>, state: &mut Entry) -> Option<watch::Receiver<()>> {
        if state.fetch.is_none() {
            let place = self.0.source(did).pending.clone().try_acquire_owned().ok()?;
            let (done, waiting) = watch::channel(());
            state.fetch = Some(waiting);
            let (shared, did, entry) = (self.0.clone(), did.clone(), entry.clone());
            tokio::spawn(async move {
                let fetched = shared.fetch(&did).await;
                if let Ok((_, len)) = &fetched {
                    shared.cache.insert(did, entry.clone(), ENTRY_BYTES + len);
                }
                entry.lock().store(fetched.map(|(document, _)| document), shared.settings.did_cache_ttl);
                drop((done, place));
            });
        }
        state.fetch.clone()
    }
}

impl Entry {
    fn failed_lately(&self) -> bool {
        self.failure.as_ref().is_some_and(|(_, when)| when.elapsed() < FAILURE_LIFE)
    }

    /// Why there is no document.
    fn error(&self) -> FetchError {
        let not_tried = || FetchError::Unavailable("too many DIDs are being resolved".into());
        self.failure.as_ref().map_or_else(not_tried, |(error, _)| error.clone())
    }

    fn store(&mut self, fetched: Result<DidDocument, FetchError>, life: Duration) {
        self.fetch = None;
        self.failure = fetched.as_ref().err().map(|error| (error.clone(), Instant::now()));
        let resolved = match fetched {
            Ok(document) => Some(Resolved {
                document,
                fetched_at: Instant::now(),
                fresh_until: Instant::now() + life,
                replaced: false.into(),
            }),
            Err(FetchError::Refused(_)) => None,
            Err(FetchError::Unavailable(_) | FetchError::NoSuchName) => return,
        };
        if let Some(earlier) = std::mem::replace(&mut self.latest, resolved.map(Arc::new)) {
            earlier.replaced.store(true, Ordering::Relaxed);
        }
    }
}

impl Shared {
    fn source(&self, did: &Did) -> &Source {
        if did.method_and_id().0 == "plc" { &self.plc } else { &self.web }
    }

    /// The document, and its size as written.
    async fn fetch(&self, did: &Did) -> Result<(DidDocument, usize), FetchError> {
        let url = document_url(did, &self.settings)
            .ok_or_else(|| FetchError::Refused("it is not a well-formed did:plc or did:web".into()))?;
        let reply = self.source(did).fetcher.get(url, MAX_DOCUMENT_LEN).await;
        let (status, body) = if did.method_and_id().0 == "plc" { from_directory(reply) } else { reply }?;
        if !status.is_success() {
            return Err(FetchError::Refused(format!("its document's server answered {status}")));
        }
        let document = DidDocument::parse(did, &body).map_err(|why| FetchError::Refused(why.into()))?;
        Ok((document, body.len()))
    }
}

/// Only the directory's own word may end a DID. Anything else is a fault on the way to it.
fn from_directory(reply: Result<(StatusCode, Bytes), FetchError>) -> Result<(StatusCode, Bytes), FetchError> {
    match reply {
        Ok((StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND | StatusCode::GONE, _)) | Err(FetchError::Refused(_)) => {
            reply
        }
        Ok((StatusCode::OK, ref body)) if is_json(body) => reply,
        Ok((status, _)) => Err(FetchError::Unavailable(format!("the directory answered {status} with no document"))),
        Err(error) => Err(FetchError::Unavailable(error.to_string())),
    }
}

fn document_url(did: &Did, settings: &DirectorySettings) -> Option<Url> {
    match did.method_and_id() {
        ("plc", id) if id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            format!("{}/{did}", settings.plc_url.as_str().trim_end_matches('/')).parse().ok()
        }
        // The AT Protocol allows a host and a port here, but no path.
        ("web", id) => {
            let (name, port) = id.split_once("%3A").or_else(|| id.split_once("%3a")).unwrap_or((id, ""));
            if !name.split('.').all(is_dns_label) || !port.bytes().all(|byte| byte.is_ascii_digit()) {
                return None;
            }
            let is_local = super::is_localhost(name) || name.parse::<std::net::Ipv4Addr>().is_ok();
            let scheme = if settings.allow_private_addresses && is_local { "http" } else { "https" };
            format!("{scheme}://{name}:{port}/.well-known/did.json").parse().ok()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_directorys_own_word_is_final() {
        let is_outage = |reply| matches!(from_directory(reply), Err(FetchError::Unavailable(_)));
        let reply = |status, body: &'static str| Ok((StatusCode::from_u16(status).unwrap(), body.into()));
        assert!(
            [Err(FetchError::NoSuchName), reply(403, "{}"), reply(302, ""), reply(200, "<html>")]
                .into_iter()
                .all(is_outage)
        );
        assert!(![reply(200, "{}"), reply(404, ""), reply(410, "{}")].into_iter().any(is_outage));
    }

    #[test]
    fn a_did_can_name_only_a_server_and_never_a_path() {
        let url = |did: &str| document_url(&did.parse().unwrap(), &DirectorySettings::default()).map(String::from);
        assert_eq!(url("did:web:example.com").unwrap(), "https://example.com/.well-known/did.json");
        assert_eq!(url("did:web:example.com%3A8443").unwrap(), "https://example.com:8443/.well-known/did.json");
        assert_eq!(url("did:plc:abc").unwrap(), "https://plc.directory/did:plc:abc");
        for did in ["did:web:example.com:user", "did:web:a%2Fb", "did:web:a%3A1%40b", "did:plc:..%2Fx", "did:x:y"] {
            assert_eq!(url(did), None, "{did}");
        }
    }
}
