//! Who gets a name: one policy for every kind of link, whatever proves the host.

mod applicant;
mod membership;
mod nonce;
pub mod spent;

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

pub use applicant::{Applicant, issue_nonce};
use http::request::Parts;

use self::membership::Membership;
use self::nonce::Nonces;
use self::spent::{SpendError, Spent};
use super::cluster::Cluster;
use super::domains::claims::Claims;
use super::rate::{AddressRate, AddressShares};
use super::turns::Lane;
use super::{Settings, State, cluster, domains};
use crate::events;
use crate::exchange::{ErrorName, Failure, headers};
use crate::gate::Unverified;
use crate::identity::{Did, DidKey, Label, Token, before_fragment, unix_time};
use crate::link::Goodbye;
use crate::text::{excerpt, size};

const MAX_AUDIENCES: usize = 16;
/// How far a PDS's clock may be behind, for a token that it issues just after the relay has started.
const CLOCK_SKEW_SECONDS: f64 = 5.0;
const DEFAULT_BURST_SECONDS: u32 = 20;

pub struct Admission {
    /// The `aud` of tokens for the relay.
    audience: String,
    allowed: HashSet<Did>,
    nonces: Nonces,
    spent_tokens: Spent,
    /// In whole seconds of Unix time. Tokens that were spent before then are forgotten.
    started: f64,
    // A registration takes one request of each kind.
    nonce_rate: AddressRate,
    link_rate: AddressRate,
    pub event_shares: AddressShares,
}

impl Admission {
    pub fn new(settings: &Settings, cluster: Option<&Cluster>) -> Self {
        let rate = settings.limits.registration_rate;
        let burst = settings.limits.registration_burst.map_or(rate.saturating_mul(DEFAULT_BURST_SECONDS), u32::from);
        Self {
            audience: format!("did:web:{}", settings.hostname),
            allowed: settings.allowed_dids.iter().cloned().collect(),
            nonces: Nonces::new(settings.timeouts.nonce_ttl, cluster.map(|cluster| cluster.keys.nonces.clone())),
            spent_tokens: Spent::default(),
            started: unix_time().floor(),
            nonce_rate: AddressRate::new(rate, burst),
            link_rate: AddressRate::new(rate, burst),
            event_shares: AddressShares::default(),
        }
    }
}

/// A host that has been proven and has passed policy. Only this module makes one, here or at another node.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Admitted {
    did: Did,
    pub audiences: Box<[Did]>,
    pub domains: Claims,
    /// When the token that it registered with expires, as Unix time.
    pub token_expiry: Option<u64>,
    pub requires_attestation: bool,
    pub address: IpAddr,
    /// Present if an operator stands behind the host.
    #[serde(skip)]
    pub membership: Option<Box<Membership>>,
    /// Whether the host makes a new link when it is asked to.
    pub can_move: bool,
}

impl Admitted {
    pub fn did(&self) -> &Did {
        &self.did
    }

    pub fn label(&self) -> Label {
        Label::of(self.did.as_str())
    }
}

/// The parameters of a request for a link.
#[derive(Default)]
struct Query {
    registration: String,
    did: String,
    service_auth: Option<String>,
    audiences: Vec<Did>,
    domains: Claims,
    repo: Option<Did>,
    requires_attestation: bool,
    can_move: bool,
}

impl Query {
    fn parse(relay: &State, uri: &http::Uri) -> Result<Self, Failure> {
        let (text, max_len) = (uri.query().unwrap_or_default(), relay.settings.limits.max_registration);
        if text.len() > max_len {
            return Err(ErrorName::PayloadTooLarge.because(format!("the registration is over {}", size(max_len))));
        }
        let mut query = Self::default();
        for (name, value) in url::form_urlencoded::parse(text.as_bytes()) {
            let did = || {
                Did::without_fragment(&value)
                    .map_err(|why| ErrorName::InvalidRequest.because(format!("{name} is {why}")))
            };
            match &*name {
                "audience" if query.audiences.len() == MAX_AUDIENCES => {
                    return Err(ErrorName::InvalidRequest.because("a host may declare at most 16 audiences"));
                }
                "audience" => query.audiences.push(did()?),
                "domain" => {
                    let invalid = || {
                        ErrorName::InvalidRequest.because("a host may name up to 16 domains, such as app.example.com")
                    };
                    domains::parse(&value).filter(|name| query.domains.add(name)).ok_or_else(invalid)?;
                }
                "repo" => query.repo = Some(did()?),
                "require_attestation" => query.requires_attestation = value != "false",
                "can_move" => query.can_move = value != "false",
                "registration" => query.registration = value.into(),
                "did" => query.did = value.into(),
                "service_auth" => query.service_auth = Some(value.into()),
                _ => {}
            }
        }
        Ok(query)
    }

    fn admitted(mut self, did: Did, address: IpAddr, membership: Option<Box<Membership>>) -> Admitted {
        // Declaring an audience is how a host asks for verified callbacks only. A repo is always its own.
        if !did.is_key() || (self.requires_attestation && self.audiences.is_empty()) {
            self.audiences.push(did.clone());
        }
        Admitted {
            did,
            audiences: self.audiences.into(),
            domains: self.domains,
            token_expiry: None,
            can_move: self.can_move,
            requires_attestation: self.requires_attestation,
            address,
            membership,
        }
    }
}

/// Admits the repo that has issued a request's token, under that repo's own label.
pub async fn admit_repo(relay: &State, address: IpAddr, request: &Parts, method: &str) -> Result<Admitted, Failure> {
    check_link_rate(relay, address)?;
    let query = Query::parse(relay, &request.uri)?;
    let token = authenticate(relay, headers::bearer_token(&request.headers)?, method).await?;
    if Label::of_repo(token.issuer.as_str()).is_none() {
        return Err(
            ErrorName::InvalidRequest.because("the token's issuer must be a did:plc, or a did:web with no port")
        );
    }
    let membership = check_policy(relay, &token.issuer, Some((&token.issuer, None))).await?;
    // Each use makes the relay write a record.
    SeenToken::from(&token).spend(relay).await?;
    Ok(query.admitted(token.issuer, address, membership))
}

/// Admits a listener that the operator has named, and that its own records will prove.
pub async fn admit_route(relay: &State, repo: &Did) -> Result<Admitted, Failure> {
    let membership = check_policy(relay, repo, Some((repo, None))).await?;
    Ok(Query::default().admitted(repo.clone(), Ipv4Addr::UNSPECIFIED.into(), membership))
}

/// Admits a peer of the event channel. Anyone who proves a DID may watch, and policy applies to publishers.
pub async fn admit_peer(
    relay: &State,
    address: IpAddr,
    token: &str,
    publishes: bool,
    repo: Option<&str>,
) -> Result<Admitted, Failure> {
    let token = authenticate(relay, token, events::METHOD).await?;
    let mut membership = None;
    if publishes {
        let repo = repo
            .map(str::parse::<Did>)
            .transpose()
            .map_err(|why| ErrorName::InvalidRequest.because(format!("repo is {why}")))?;
        let key = token.issuer.as_str().parse::<DidKey>().ok();
        let vouches = if key.is_some() { repo.as_ref() } else { Some(&token.issuer) };
        membership = check_policy(relay, &token.issuer, vouches.map(|repo| (repo, key.as_ref()))).await?;
    }
    Ok(Query::default().admitted(token.issuer, address, membership))
}

/// A disabled `did` is refused and one on the allowlist passes. For any other, an operator must own the repo in
/// `vouches`, and that repo must bind the key beside it, if there is one.
async fn check_policy(
    relay: &State,
    did: &Did,
    vouches: Option<(&Did, Option<&DidKey>)>,
) -> Result<Option<Box<Membership>>, Failure> {
    if relay.disabled.includes(&Label::of(did.as_str())) {
        return Err(ErrorName::Forbidden.because(Goodbye::DISABLED.reason));
    }
    let (allowed, has_operators) = (&relay.admission.allowed, !relay.settings.trust.operator.is_empty());
    if allowed.contains(did) || (allowed.is_empty() && !has_operators) {
        return Ok(None);
    }
    let (repo, key) = match vouches {
        _ if !has_operators => {
            return Err(ErrorName::Forbidden.because(format!("DID not in allowlist: {}", excerpt(did.as_str()))));
        }
        None => {
            return Err(ErrorName::Forbidden.because("DID not in allowlist, and the host names no repo; give --repo"));
        }
        Some(vouches) => vouches,
    };
    let standing = Box::pin(relay.gate.trust.standing(repo, key)).await?;
    Ok(Some(Box::new(Membership { repo: repo.clone(), bound_key: key.cloned(), standing })))
}

/// What is kept of a token that has verified.
struct SeenToken {
    issuer: Did,
    fingerprint: [u8; 24],
    issued_at: Option<f64>,
    expiry: u64,
}

impl From<&Token<'_>> for SeenToken {
    fn from(token: &Token<'_>) -> Self {
        Self {
            issuer: token.issuer.clone(),
            fingerprint: token.fingerprint(),
            issued_at: token.issued_at,
            expiry: token.good_until as u64,
        }
    }
}

impl SeenToken {
    async fn spend(&self, relay: &State) -> Result<(), Failure> {
        let spent = match &relay.cluster {
            Some(_) if self.expiry > unix_time() as u64 + cluster::SPENT_FOR.as_secs() => {
                return Err(refuse("the repo's token must expire within an hour"));
            }
            Some(cluster) => Box::pin(cluster.spend(&self.fingerprint)).await,
            None if self.issued_at.is_some_and(|time| time + CLOCK_SKEW_SECONDS < relay.admission.started) => {
                return Err(refuse("the repo's token is older than the relay's start; try again with a new one"));
            }
            None => relay.admission.spent_tokens.spend(self.fingerprint, self.expiry, || unix_time() as u64),
        };
        spent.map_err(|error| not_spent(error, "the repo's token has been used or has expired"))
    }
}

fn not_spent(error: SpendError, why: &str) -> Failure {
    match error {
        SpendError::SpentOrExpired => refuse(why),
        SpendError::Unknown => cluster::unavailable("this node cannot reach NATS"),
        SpendError::Overloaded => ErrorName::RateLimited.because("too many registrations are under way"),
    }
}

fn refuse(why: &str) -> Failure {
    ErrorName::AuthenticationRequired.because(format!("registration rejected: {why}"))
}

pub fn check_link_rate(relay: &State, address: IpAddr) -> Result<(), Failure> {
    check_rate(relay, &relay.admission.link_rate, address)
}

fn check_rate(relay: &State, rate: &AddressRate, address: IpAddr) -> Result<(), Failure> {
    if relay.cluster.is_some() && relay.leaving.is_cancelled() {
        return Err(cluster::unavailable("this node is leaving"));
    }
    let why = "this address is over the limit on registrations a second";
    if rate.allows(address) { Ok(()) } else { Err(ErrorName::RateLimited.because(why)) }
}

/// Checks a token that is addressed to the relay. Anyone may be its issuer.
async fn authenticate<'t>(relay: &State, token: &'t str, method: &str) -> Result<Token<'t>, Failure> {
    let token = Token::parse(token, method, unix_time()).map_err(Unverified::from)?;
    let expected = &relay.admission.audience;
    if !token.audiences.iter().any(|audience| before_fragment(audience) == expected) {
        let given = excerpt(&token.audiences.join(" "));
        return Err(
            ErrorName::AuthenticationRequired.because(format!("the token's aud must be {expected}, not {given}"))
        );
    }
    relay.turns.wait(Lane::Admission).await;
    relay.gate.verifier.verify(&token).await?;
    Ok(token)
}
