//! Reading records from the PDS that a repo's DID document names.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use super::fetch::is_json;
use super::{FetchError, Fetcher, Resolved, Resolver};
use crate::cache::Cache;
use crate::identity::{AtUri, Did};
use crate::tls::Roots;

/// A PDS takes no larger record.
const MAX_REPLY_LEN: usize = 1 << 20;
const CACHE_BYTES: u64 = 64 << 20;
const ENTRY_BYTES: usize = 1024;
const FAILURE_LIFE: Duration = Duration::from_secs(1);
/// Polling for a record must not poll the directory too.
const DOCUMENT_MAX_AGE: Duration = Duration::from_secs(60);
const PAGE_LEN: usize = 100;
const MAX_PAGES: usize = 20;

/// A record as its PDS reports it.
#[derive(Debug, Clone, Deserialize)]
pub struct Record {
    /// Its at-uri.
    #[serde(default)]
    pub uri: String,
    /// Its record CID.
    #[serde(default)]
    pub cid: String,
    /// Its JSON.
    pub value: Value,
}

type Reply = (Result<(StatusCode, Bytes), FetchError>, Instant);

/// Reads repos through the address guard. All who ask for one record at once share a fetch.
#[derive(Clone)]
pub struct Repos {
    shared: Arc<Shared>,
    max_age: Duration,
    document_max_age: Duration,
    oldest: Arc<parking_lot::Mutex<Instant>>,
}

struct Shared {
    resolver: Resolver,
    fetcher: Fetcher,
    /// Replies are kept as text, whose size is known. The lock is held over the fetch that fills it.
    replies: Cache<Url, Arc<tokio::sync::Mutex<Option<Reply>>>>,
}

impl Repos {
    /// A reader that fetches every record anew.
    pub fn new(resolver: Resolver, roots: &Roots) -> Result<Self, reqwest::Error> {
        let fetcher = Fetcher::new(resolver.settings().allow_private_addresses, roots)?;
        let shared = Arc::new(Shared { resolver, fetcher, replies: Cache::new(CACHE_BYTES, ENTRY_BYTES) });
        Ok(Self {
            shared,
            max_age: Duration::ZERO,
            document_max_age: DOCUMENT_MAX_AGE,
            oldest: Arc::new(Instant::now().into()),
        })
    }

    /// A reader on the same cache that accepts what was fetched up to `max_age` ago.
    #[must_use]
    pub fn within(&self, max_age: Duration) -> Self {
        Self {
            shared: self.shared.clone(),
            max_age,
            document_max_age: max_age,
            oldest: Arc::new(Instant::now().into()),
        }
    }

    /// When the oldest thing that this reader has used was fetched.
    pub fn as_of(&self) -> Instant {
        *self.oldest.lock()
    }

    /// A repo's DID document. Unlike a token's issuer, it is never taken stale.
    pub async fn document(&self, repo: &Did) -> Result<Arc<Resolved>, FetchError> {
        let resolved = self.shared.resolver.resolve_within(repo, self.document_max_age).await?;
        self.note_use(resolved.fetched_at);
        Ok(resolved)
    }

    /// The current version of a record, or nothing if its PDS says that there is none.
    pub async fn get(&self, uri: &AtUri) -> Result<Option<Record>, FetchError> {
        self.get_version(uri, None).await
    }

    /// The version with this CID, if one is given.
    pub async fn get_version(&self, uri: &AtUri, cid: Option<&str>) -> Result<Option<Record>, FetchError> {
        let query =
            [("collection", uri.collection()), ("rkey", uri.rkey())].into_iter().chain(cid.map(|cid| ("cid", cid)));
        let record: Option<Record> = self.query(uri.repo(), "getRecord", query.collect()).await?;
        Ok(record.filter(|record| cid.is_none_or(|cid| record.cid == cid)))
    }

    /// Whether one of the first 2,000 records of a collection `matches`.
    pub async fn any(
        &self,
        repo: &Did,
        collection: &str,
        mut matches: impl FnMut(&Record) -> bool,
    ) -> Result<bool, FetchError> {
        #[derive(Deserialize)]
        struct Page {
            records: Vec<Record>,
            cursor: Option<String>,
        }
        let (limit, mut cursor) = (PAGE_LEN.to_string(), None::<String>);
        for _ in 0..MAX_PAGES {
            let query = [("collection", collection), ("limit", &limit)]
                .into_iter()
                .chain(cursor.as_deref().map(|it| ("cursor", it)));
            let Some::<Page>(page) = self.query(repo, "listRecords", query.collect()).await? else { break };
            if page.records.iter().any(&mut matches) {
                return Ok(true);
            }
            cursor = page.cursor.filter(|cursor| (1..=1024).contains(&cursor.len()) && !page.records.is_empty());
            if cursor.is_none() {
                break;
            }
        }
        Ok(false)
    }

    async fn query<T: DeserializeOwned>(
        &self,
        repo: &Did,
        method: &str,
        query: Vec<(&str, &str)>,
    ) -> Result<Option<T>, FetchError> {
        let pds = self.document(repo).await?.document.service_url("atproto_pds");
        let mut url = pds.ok_or_else(|| FetchError::Refused("its DID document names no PDS".into()))?;
        url.set_path(&format!("/xrpc/com.atproto.repo.{method}"));
        url.query_pairs_mut().append_pair("repo", repo.as_str()).extend_pairs(query);
        let (status, body) = self.fetch(url).await?;
        let is_absent = || serde_json::from_slice::<Value>(&body).is_ok_and(|reply| reply["error"] == "RecordNotFound");
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map_err(|_| FetchError::Refused("the PDS's reply is malformed or too deep".into())),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::BAD_REQUEST if is_absent() => Ok(None),
            _ => Err(FetchError::Refused(format!("the PDS answered {status}"))),
        }
    }

    async fn fetch(&self, url: Url) -> Result<(StatusCode, Bytes), FetchError> {
        let (Shared { fetcher, replies, .. }, asked) = (&*self.shared, Instant::now());
        let key_bytes = ENTRY_BYTES + url.as_str().len();
        let entry = replies.get_or_insert_with(&url, key_bytes, Arc::default);
        let mut reply = entry.lock().await;
        let is_usable = |(outcome, at): &Reply| {
            asked.duration_since(*at) <= if outcome.is_ok() { self.max_age } else { FAILURE_LIFE }
        };
        let (outcome, at) = match reply.take().filter(is_usable) {
            Some(known) => reply.insert(known),
            None => {
                let outcome = fetcher.get(url.clone(), MAX_REPLY_LEN).await.and_then(from_pds);
                replies.insert(url, entry.clone(), key_bytes + outcome.as_ref().map_or(0, |(_, body)| body.len()));
                reply.insert((outcome, Instant::now()))
            }
        };
        self.note_use(*at);
        outcome.clone()
    }

    fn note_use(&self, fetched_at: Instant) {
        let mut oldest = self.oldest.lock();
        *oldest = fetched_at.min(*oldest);
    }
}

/// A proxy in front of a PDS that is down may answer with any status. A 404 counts all the same, so that trust fails closed.
fn from_pds((status, body): (StatusCode, Bytes)) -> Result<(StatusCode, Bytes), FetchError> {
    let is_xrpc = match status {
        StatusCode::NOT_FOUND => true,
        StatusCode::OK => is_json(&body),
        _ => serde_json::from_slice::<Value>(&body).is_ok_and(|reply| reply["error"].is_string()),
    };
    if is_xrpc {
        Ok((status, body))
    } else {
        Err(FetchError::Unavailable(format!("the PDS's address answered {status}, but not in XRPC")))
    }
}
