//! Who vouches for whom, by the records in their repos.
//!
//! The authority is always the repo in a record's at-uri, never a field of the record or an issuer's claim.

mod association;
mod binding;
mod contract;
mod inquiry;
pub mod rkey;
pub mod write;

use std::time::{Duration, SystemTime};

use serde_json::Value;
use tokio::time::Instant;

use self::inquiry::Inquiry;
pub(crate) use self::inquiry::refused;
use crate::atproto::{FetchError, Repos};
use crate::identity::attestation::{self, Signature};
use crate::identity::{Did, DidKey};
use crate::settings::duration;
use crate::text::excerpt;

/// The NSIDs of the records that trust rests on.
pub mod collection {
    /// Signer key bindings, operators' claims, subjects' mirrors and ssh key claims.
    pub const KEYS: &str = "com.publicdomainrelay.temp.badgeBlueKeys";
    /// An operator's word that a subject is its own.
    pub const ASSOCIATION: &str = "com.publicdomainrelay.temp.market.association";
    /// A guest's request for one.
    pub const ASSOCIATION_REQUEST: &str = "com.publicdomainrelay.temp.market.associationRequest";
    /// A requester's side of a contract.
    pub const ACCEPT: &str = "com.publicdomainrelay.temp.market.accept";
    /// The bidder's side.
    pub const RECEIPT: &str = "com.publicdomainrelay.temp.market.receipt";
    /// The requester has released the contract.
    pub const RELEASE: &str = "com.publicdomainrelay.temp.compute.events.vm.delete";
    /// The bidder has ended it.
    pub const TERMINATION: &str = "com.publicdomainrelay.temp.compute.events.vm.terminated";
}

/// A "no" is checked against records this new, so that one written a moment ago counts.
const REFUSAL_MAX_AGE: Duration = Duration::from_secs(1);
/// For a whole decision; under the time for which hosts wait to be admitted.
const DEADLINE: Duration = Duration::from_secs(9);

/// What a subject is to its operator.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
pub enum Role {
    /// It rents compute.
    #[strum(serialize = "requester_associate")]
    Requester,
    /// It provides compute.
    #[strum(serialize = "bidder_associate")]
    Bidder,
}

/// The records by which an operator can own a subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[value(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Kind {
    /// A `badgeBlueKeys` claim.
    Claim,
    /// A `market.association`.
    Association,
    /// A Bluesky post that mentions the subject.
    BskyPost,
    /// A Delve post that mentions the subject.
    DelvePost,
}

/// Whose subjects are trusted, and on what evidence.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Admission by operator")]
#[non_exhaustive]
pub struct TrustSettings {
    /// Admit the hosts of this repo, of the subjects that it owns, and of their guests
    #[arg(long, value_name = "DID", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Did>())]
    pub operator: Vec<Did>,
    /// The records that may prove an association
    #[arg(long, value_name = "KIND", value_delimiter = ',', default_value = "claim,association")]
    pub association_kinds: Vec<Kind>,
    /// The whole text of a post that proves one; {did} stands for the subject
    #[arg(long, value_name = "TEXT", default_value = "associate {did}")]
    pub association_post: String,
    /// Accept only associations that are scoped to a running contract
    #[arg(long)]
    pub require_contract: bool,
    /// How many guests of guests may lie below an operator's own subject
    #[arg(long, value_name = "COUNT", default_value = "3")]
    pub max_guest_depth: u8,
    /// How long a record is believed; a link outlives its last good check by at most three times this
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub trust_refresh: Duration,
}

impl Default for TrustSettings {
    fn default() -> Self {
        crate::settings::defaults()
    }
}

/// Why something is not trusted.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Denial {
    /// The records say no.
    #[error("{0}")]
    Refused(String),
    /// The records could not be read, which also means no, but may pass.
    #[error("{0}")]
    Unavailable(String),
}

impl Denial {
    pub(crate) fn unreadable(what: impl std::fmt::Display, error: FetchError) -> Self {
        let reason = format!("cannot read {}: {error}", excerpt(&what.to_string()));
        if matches!(error, FetchError::Refused(_)) { Self::Refused(reason) } else { Self::Unavailable(reason) }
    }
}

/// A subject's tie to an operator.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Standing {
    /// The operator.
    pub operator: Did,
    /// The earliest `expiresAt` on the way to it.
    pub expires_at: Option<SystemTime>,
    /// When the oldest of the records was read.
    pub as_of: Instant,
}

/// Answers questions of trust from cached records.
pub struct Trust {
    repos: Repos,
    settings: TrustSettings,
}

impl Trust {
    /// Reads through `repos`.
    pub fn new(repos: Repos, settings: TrustSettings) -> Self {
        Self { repos, settings }
    }

    pub(crate) fn repos(&self) -> &Repos {
        &self.repos
    }

    /// Whether `repo` belongs to one of the operators, and vouches for `key` if one is given.
    pub async fn standing(&self, repo: &Did, key: Option<&DidKey>) -> Result<Standing, Denial> {
        self.decide(|mut inquiry| async move { inquiry.standing(repo, key).await }).await
    }

    /// The same, with a line for each record that was looked at. With no operators set, any operator will do.
    pub async fn explain(&self, repo: &Did, key: Option<&DidKey>) -> (Vec<String>, Result<Standing, Denial>) {
        let mut inquiry = Inquiry::new(self.repos.within(DEADLINE), &self.settings);
        let verdict = in_time(inquiry.standing(repo, key)).await;
        (inquiry.steps, verdict)
    }

    /// A good inline signature of a record that lives in `repo`, by a key that `repo` itself vouches for.
    pub async fn signer(&self, record: &Value, repo: &Did) -> Result<Signature, Denial> {
        let signatures = &attestation::verify(record, repo).map_err(|fault| Denial::Refused(fault.to_string()))?;
        self.decide(|mut inquiry| async move { inquiry.bound_signature(repo, signatures).await }).await
    }

    async fn decide<'a, T, F>(&'a self, ask: impl Fn(Inquiry<'a>) -> F) -> Result<T, Denial>
    where
        F: Future<Output = Result<T, Denial>>,
    {
        in_time(async {
            let cached = self.repos.within(self.settings.trust_refresh);
            match ask(Inquiry::new(cached.clone(), &self.settings)).await {
                Err(Denial::Refused(_)) if cached.as_of().elapsed() > REFUSAL_MAX_AGE => {
                    ask(Inquiry::new(self.repos.within(REFUSAL_MAX_AGE), &self.settings)).await
                }
                verdict => verdict,
            }
        })
        .await
    }
}

async fn in_time<T>(verdict: impl Future<Output = Result<T, Denial>>) -> Result<T, Denial> {
    let late = |_| Denial::Unavailable(format!("the records took over {DEADLINE:?} to read"));
    tokio::time::timeout(DEADLINE, verdict).await.map_err(late)?
}
