//! Signing and posting a callback.

use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use url::Url;

use super::RelayUrl;
use crate::atproto::{AddressGuard, DirectorySettings, FetchError, Resolver};
use crate::cache::Cache;
use crate::exchange::{Body, BodyError, headers};
use crate::gate::{Callback, EVENT_SERVICE, MARKET_SERVICE};
use crate::identity::{Did, DidKey, Grant, Nsid, SecretKey};
use crate::tls::Roots;

const TOKEN_LIFE: Duration = Duration::from_secs(60);
/// Longer than a relay waits for a host to return and then to answer.
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_REPLY_LEN: usize = 64 << 20;

/// Whom to call.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Target {
    /// The host with this key, on the caller's relay.
    Key(DidKey),
    /// Any server; `/xrpc/<NSID>` is added to it.
    Url(Url),
    /// A service in a DID's document. Without an id, it is the market's service for the method.
    Service(Did, Option<String>),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (did, service) = text.split_once('#').map_or((text, None), |(did, id)| (did, Some(id.to_owned())));
        if did.starts_with("did:key:") {
            did.parse().map(Self::Key).map_err(|error| error.to_string())
        } else if did.starts_with("did:") {
            did.parse().map(|did| Self::Service(did, service)).map_err(|error| error.to_string())
        } else if text.contains("://") {
            crate::settings::http_url(text).map(Self::Url)
        } else {
            Err("write a did:key, a DID with #serviceId, or a URL that starts with http:// or https://".into())
        }
    }
}

/// Where a call goes, and whom its token must name.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Destination {
    /// The procedure's URL.
    pub url: Url,
    /// The audience to try first.
    pub audience: String,
    /// Some receivers know themselves only by the name of their endpoint, not by their DID.
    fallback_audience: Option<String>,
    /// Whether a stranger's document chose the URL, which must then be public.
    is_guarded: bool,
}

/// Why a call got no reply.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The target's DID did not resolve.
    #[error("cannot resolve {0}")]
    Unresolved(Did, #[source] FetchError),
    /// The target's document does not say where to call.
    #[error("the document of {0} has no service #{1} with an http or https endpoint")]
    NoService(Did, String),
    /// The target's document names an endpoint that may not be reached.
    #[error(
        "the document of {0} names an endpoint that is not HTTPS at a public address; to permit it, give --allow-private-addresses"
    )]
    NotPublic(Did),
    /// The relay is known only by an address, so its hosts have no names.
    #[error("{0} is not a usable URL; say what the relay is called with --relay-hostname")]
    NoName(String),
    /// The request or its reply did not get through.
    #[error("the call failed")]
    Http(#[from] reqwest::Error),
    /// The reply broke off or is too large.
    #[error("cannot read the reply")]
    Reply(#[source] BodyError),
}

/// Signs and posts callbacks, reusing connections.
pub struct Caller {
    relay: RelayUrl,
    key: SecretKey,
    issuer: Did,
    audience: Option<String>,
    directory: DirectorySettings,
    roots: Roots,
    /// For public addresses only, and for any.
    resolvers: [tokio::sync::OnceCell<Resolver>; 2],
    clients: Cache<(url::Origin, bool), reqwest::Client>,
}

impl Caller {
    /// A caller that signs as `key`'s did:key.
    pub fn new(relay: RelayUrl, key: SecretKey) -> Self {
        Self {
            relay,
            issuer: key.did_key().into(),
            key,
            audience: None,
            directory: DirectorySettings::default(),
            roots: Roots::default(),
            resolvers: Default::default(),
            clients: Cache::new(1024, 1),
        }
    }

    /// Signs as a repo whose DID document has this caller's key as `#atproto`.
    #[must_use]
    pub fn issuer(self, issuer: Did) -> Self {
        Self { issuer, ..self }
    }

    /// Puts this `aud` in tokens, in place of the one that fits the target.
    #[must_use]
    pub fn audience(self, audience: String) -> Self {
        Self { audience: Some(audience), ..self }
    }

    /// Resolves did:plc targets at this directory. One on this machine allows private addresses.
    #[must_use]
    pub fn plc_url(mut self, url: Url) -> Self {
        self.directory.allow_private_addresses |= super::is_loopback(&url);
        self.directory.plc_url = url;
        self
    }

    /// Lets a target's DID and its document lead to plain HTTP and private addresses.
    #[must_use]
    pub fn allow_private_addresses(mut self) -> Self {
        self.directory.allow_private_addresses = true;
        self
    }

    /// Trusts these certificate authorities.
    #[must_use]
    pub fn roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    /// Posts a JSON body and returns the reply, whatever its status.
    pub async fn call(&self, target: &Target, method: &Nsid, body: Bytes) -> Result<http::Response<Bytes>, CallError> {
        let to = self.locate(target, method).await?;
        let reply = self.post(&to, self.token(&to.audience, method, TOKEN_LIFE), body.clone()).await?;
        match &to.fallback_audience {
            Some(audience) if reply.status() == StatusCode::UNAUTHORIZED => {
                self.post(&to, self.token(audience, method, TOKEN_LIFE), body).await
            }
            _ => Ok(reply),
        }
    }

    /// A service-auth token from this caller.
    pub fn token(&self, audience: &str, method: &Nsid, lifetime: Duration) -> String {
        Grant { issuer: self.issuer.as_str(), audience, method: method.as_str(), lifetime }.sign(&self.key)
    }

    /// Works out where a call goes, resolving a DID if need be.
    pub async fn locate(&self, target: &Target, method: &Nsid) -> Result<Destination, CallError> {
        let (mut url, service) = match target {
            Target::Url(url) => (url.clone(), None),
            Target::Key(key) => {
                let url = self.relay.host_url(&key.label());
                (url.parse().map_err(|_| CallError::NoName(url))?, None)
            }
            Target::Service(did, id) => {
                let is_event = method.as_str() == Callback::SubmitEvent.nsid();
                let id = id.as_deref().unwrap_or(if is_event { EVENT_SERVICE } else { MARKET_SERVICE });
                (self.endpoint(did, id).await?, Some(format!("{did}#{id}")))
            }
        };
        // Every receiver accepts its name without the port; not all accept it with one.
        let by_name = format!("did:web:{}", url.host_str().unwrap_or_default());
        let suffix = format!("/xrpc/{method}");
        let base = url.path().trim_end_matches('/').trim_end_matches(&suffix).trim_end_matches("/xrpc");
        url.set_path(&format!("{base}{suffix}"));
        let is_guarded = matches!(target, Target::Service(did, _) if !self.allows_private(did));
        let (audience, fallback_audience) = match (&self.audience, service) {
            (None, Some(audience)) => (audience, Some(by_name)),
            (chosen, _) => (chosen.clone().unwrap_or(by_name), None),
        };
        Ok(Destination { url, audience, fallback_audience, is_guarded })
    }

    /// A DID that names this machine is the user's own choice, and no stranger's.
    fn allows_private(&self, did: &Did) -> bool {
        let url = did.as_str().strip_prefix("did:web:").and_then(|id| {
            Url::parse(&format!("http://{}", percent_encoding::percent_decode_str(id).decode_utf8_lossy())).ok()
        });
        self.directory.allow_private_addresses || url.is_some_and(|url| super::is_loopback(&url))
    }

    async fn endpoint(&self, did: &Did, service: &str) -> Result<Url, CallError> {
        let allow_private = self.allows_private(did);
        let directory = DirectorySettings { allow_private_addresses: allow_private, ..self.directory.clone() };
        let resolver = &self.resolvers[usize::from(allow_private)];
        let resolver = resolver.get_or_try_init(async || Resolver::new(directory, &self.roots)).await?;
        let resolved = resolver.resolve(did).await.map_err(|why| CallError::Unresolved(did.clone(), why))?;
        let endpoint = resolved.document.service_url(service);
        let endpoint = endpoint.ok_or_else(|| CallError::NoService(did.clone(), service.to_owned()))?;
        AddressGuard { allow_private }.check_url(&endpoint).map_err(|_| CallError::NotPublic(did.clone()))?;
        Ok(endpoint)
    }

    async fn post(&self, to: &Destination, token: String, body: Bytes) -> Result<http::Response<Bytes>, CallError> {
        let (url, key) = (&to.url, (to.url.origin(), to.is_guarded));
        let client = match self.clients.get(&key) {
            Some(client) => client,
            None => {
                let client = super::guarded_client(url, &self.roots, AddressGuard { allow_private: !to.is_guarded })?;
                self.clients.get_or_insert_with(&key, 1, || client)
            }
        };
        let request = client.post(url.clone()).bearer_auth(token).header(CONTENT_TYPE, headers::JSON).body(body);
        let (head, body) = http::Response::from(request.timeout(DEADLINE).send().await?).into_parts();
        let body = Body::stream(body).read(MAX_REPLY_LEN).await.map_err(CallError::Reply)?;
        Ok(http::Response::from_parts(head, body))
    }
}
