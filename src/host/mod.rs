//! Being a host: register with a relay, stay connected, and answer requests.

mod announce;
mod dial;
mod document;
mod front;
mod inbox;
mod link;
mod origin;
mod supervisor;
mod tcp;

use std::sync::Arc;
use std::time::Duration;

pub use inbox::{Delivery, Inbox};
pub use origin::{Origin, OriginUrl};
pub use tcp::{TcpTarget, WithTcp};
use tokio_util::sync::CancellationToken;

use crate::account::Account;
use crate::atproto::DirectorySettings;
use crate::client::RelayUrl;
use crate::exchange::Handler;
use crate::identity::{Did, Label, SecretKey, StrongRef};
use crate::link::Transport;
use crate::tls::Roots;

/// How long open requests get to finish at shutdown: as long as a relay waits for an answer.
const DRAIN_DEADLINE: Duration = Duration::from_secs(30);

/// What has happened to a host's link.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// Callers can reach the host.
    Connected {
        /// The kind of link.
        transport: Transport,
        /// Whether the relay checks callbacks. If it does not, the host checks those that it must.
        relay_has_gate: bool,
    },
    /// The host's `listen` record, for the `ingress` of market records.
    Announced(StrongRef),
    /// The link could not be made, or has ended.
    Disconnected {
        /// Why.
        reason: String,
        /// The pause before the next attempt.
        retry_in: Duration,
    },
}

/// Why a host has stopped for good.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// The relay said no, and would say so again.
    #[error("the relay refused this host: {0}")]
    Refused(String),
    /// An HTTP client could not be built.
    #[error("cannot set up outbound HTTP")]
    Client(#[from] reqwest::Error),
}

/// A key's presence on a relay.
pub struct Host {
    relay: RelayUrl,
    key: SecretKey,
    transport: Option<Transport>,
    audiences: Vec<Did>,
    domains: Vec<String>,
    account: Option<Account>,
    repo: Option<Did>,
    requires_attestation: bool,
    directory: DirectorySettings,
    roots: Roots,
    on_event: Box<dyn Fn(Event) + Send + Sync>,
}

impl Host {
    /// A host that declares no audience. Callbacks that the relay cannot judge then arrive without
    /// `x-relay-caller`, for the handler to verify.
    pub fn new(relay: RelayUrl, key: SecretKey) -> Self {
        let (audiences, domains, directory, roots) = Default::default();
        Self {
            relay,
            key,
            transport: None,
            account: None,
            repo: None,
            requires_attestation: false,
            audiences,
            domains,
            directory,
            roots,
            on_event: Box::new(drop),
        }
    }

    /// Uses this kind of link only. By default the host takes `h2`, falls back to `json`, and tries `h2` again later.
    #[must_use]
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Lets a callback reach the handler only if it is verified, with its issuer in `x-relay-caller`. Other paths stay open.
    #[must_use]
    pub fn verified_only(self) -> Self {
        let own = self.key.did_key().into();
        if self.audiences.is_empty() { self.audience(own) } else { self }
    }

    /// Also accepts tokens that are addressed to `did`, such as the host's repo. Implies [`Self::verified_only`].
    #[must_use]
    pub fn audience(mut self, did: Did) -> Self {
        self.audiences.push(did);
        self
    }

    /// Also accepts tokens for this custom domain's `did:web`. A TXT record at `_xrpc.<name>` that holds the host's
    /// did:key brings the domain's requests.
    #[must_use]
    pub fn domain(mut self, name: String) -> Self {
        self.domains.push(name);
        self
    }

    /// Names the repo that binds this host's key, for a relay that admits hosts by their operator.
    #[must_use]
    pub fn repo(self, repo: Did) -> Self {
        Self { repo: Some(repo), ..self }
    }

    /// Lets a callback through only from the repo in its body's at-uri, and with any record that it carries signed by a
    /// key of that repo. Implies [`Self::verified_only`].
    #[must_use]
    pub fn require_attestation(self) -> Self {
        Self { requires_attestation: true, ..self.verified_only() }
    }

    /// Is reached under the account's label and not the key's, on a `webrtc` link that is signalled through its repo.
    #[must_use]
    pub fn announced_by(self, account: Account) -> Self {
        Self { account: Some(account), ..self }
    }

    /// How issuers are resolved when the relay has no gate and the host verifies for itself.
    #[must_use]
    pub fn directory(self, directory: DirectorySettings) -> Self {
        Self { directory, ..self }
    }

    /// Trusts these certificate authorities.
    #[must_use]
    pub fn roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    /// Calls `on_event` whenever the link comes or goes.
    #[must_use]
    pub fn on_event(self, on_event: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { on_event: Box::new(on_event), ..self }
    }

    /// Where callers reach this host.
    pub fn url(&self) -> String {
        self.relay.host_url(&self.label())
    }

    fn label(&self) -> Label {
        self.account.as_ref().map_or_else(|| self.key.did_key().label(), |account| Label::of(account.did().as_str()))
    }

    /// Adds what the host declares to the URL that opens its link.
    fn with_policy(&self, mut url: url::Url) -> url::Url {
        url.query_pairs_mut()
            .append_pair("can_move", "true")
            .extend_pairs(self.repo.iter().map(|did| ("repo", did.as_str())))
            .extend_pairs(self.requires_attestation.then_some(("require_attestation", "true")))
            .extend_pairs(self.domains.iter().map(|name| ("domain", name)))
            .extend_pairs(self.audiences.iter().map(|did| ("audience", did.as_str())));
        url
    }

    /// Serves requests, reconnecting for ever. Once `shutdown` completes, it finishes open requests and returns.
    pub async fn run(self, handler: impl Handler, shutdown: impl Future<Output = ()>) -> Result<(), HostError> {
        let stop = CancellationToken::new();
        let deadline = async {
            shutdown.await;
            stop.cancel();
            tokio::time::sleep(DRAIN_DEADLINE).await;
        };
        tokio::select! {
            stopped = supervisor::run(&self, Arc::new(handler), &stop) => stopped,
            () = deadline => Ok(()),
        }
    }
}
