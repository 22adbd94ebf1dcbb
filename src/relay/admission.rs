//! Who gets a name: one admission for every kind of link.

use std::collections::HashSet;
use std::net::IpAddr;

use base64::Engine;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Uri};
use serde::Deserialize;

use super::membership::Membership;
use super::nonce::Nonces;
use super::rate::AddressRate;
use super::spent::{SpendError, Spent};
use super::{Settings, State, buffer};
use crate::exchange::{ErrorName, Failure, Request, headers};
use crate::gate::Unverified;
use crate::identity::{BASE64, Did, DidKey, HighS, Token, unix_time};
use crate::link::registration::{NONCE_METHOD, Nonce, Registration, SUBSCRIBE_METHOD, decode_nonce};
use crate::text::{excerpt, size};

const BAD_NONCE: &str = "unknown or expired nonce";
const MAX_AUDIENCES: usize = 16;
const DEFAULT_BURST_SECONDS: u32 = 20;

pub struct Admission {
    /// The `aud` of tokens for the relay.
    audience: String,
    allowed: HashSet<String>,
    nonces: Nonces,
    spent_tokens: Spent,
    // A registration takes one request of each kind.
    nonce_rate: AddressRate,
    link_rate: AddressRate,
}

/// A host that has proven its key and passed policy. Only [`Applicant::admit`] makes one.
pub struct Admitted {
    key: DidKey,
    pub audiences: Box<[Did]>,
    pub requires_attestation: bool,
    pub address: IpAddr,
    /// Present if an operator stands behind the host.
    pub membership: Option<Box<Membership>>,
}

impl Admitted {
    pub fn key(&self) -> &DidKey {
        &self.key
    }
}

/// A request for a link whose token has verified. Its key is still to be proven.
pub struct Applicant {
    query: Query,
    token: SeenToken,
    address: IpAddr,
}

#[derive(Default)]
struct Query {
    registration: String,
    did: String,
    service_auth: Option<String>,
    audiences: Vec<String>,
    repo: Option<String>,
    requires_attestation: bool,
}

struct SeenToken {
    issuer: Did,
    fingerprint: [u8; 24],
    expiry: u64,
}

impl Admission {
    pub fn new(settings: &Settings) -> Self {
        let rate = settings.limits.registration_rate;
        let burst = settings.limits.registration_burst.map_or(rate.saturating_mul(DEFAULT_BURST_SECONDS), u32::from);
        Self {
            audience: format!("did:web:{}", settings.hostname),
            allowed: settings.allowed_dids.iter().map(DidKey::to_string).collect(),
            nonces: Nonces::new(settings.timeouts.nonce_ttl),
            spent_tokens: Spent::default(),
            nonce_rate: AddressRate::new(rate, burst),
            link_rate: AddressRate::new(rate, burst),
        }
    }
}

pub async fn issue_nonce(relay: &State, address: IpAddr, request: Request) -> Result<Nonce, Failure> {
    #[derive(Deserialize)]
    struct Input {
        key: String,
    }
    check_rate(&relay.admission.nonce_rate, address)?;
    authenticate(relay, headers::bearer_token(request.headers())?, NONCE_METHOD).await?;
    let input = serde_json::from_slice::<Input>(&buffer::read_unproven(relay, request.into_body()).await?).ok();
    let input = input.ok_or_else(|| ErrorName::InvalidRequest.because("the body must be JSON with a key"))?;
    let key = relay.gate.verifier.parse_key(&input.key);
    Ok(relay.admission.nonces.issue(&key.map_err(|why| ErrorName::InvalidRequest.because(format!("key is {why}")))?))
}

impl Applicant {
    pub async fn new(relay: &State, address: IpAddr, uri: &Uri, request: &HeaderMap) -> Result<Self, Failure> {
        check_rate(&relay.admission.link_rate, address)?;
        let (text, max_len) = (uri.query().unwrap_or_default(), relay.settings.limits.max_registration);
        if text.len() > max_len {
            return Err(ErrorName::PayloadTooLarge.because(format!("the registration is over {}", size(max_len))));
        }
        let mut query = Query::default();
        for (name, value) in url::form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "registration" => query.registration = value.into(),
                "did" => query.did = value.into(),
                "service_auth" => query.service_auth = Some(value.into()),
                "audience" => query.audiences.push(value.into()),
                "repo" => query.repo = Some(value.into()),
                "require_attestation" => query.requires_attestation = value != "false",
                _ => {}
            }
        }
        // A browser cannot set a header on a WebSocket.
        let token = match &query.service_auth {
            Some(token) if !request.contains_key(AUTHORIZATION) => token,
            _ => headers::bearer_token(request)?,
        };
        let token = authenticate(relay, token, SUBSCRIBE_METHOD).await?;
        let token =
            SeenToken { fingerprint: token.fingerprint(), expiry: token.good_until as u64, issuer: token.issuer };
        Ok(Self { query, token, address })
    }

    /// Checks the key proof and the policy, and only then spends the nonce.
    pub async fn admit(self, relay: &State) -> Result<Admitted, Failure> {
        let (key, nonce) = self.check_proof(relay)?;
        let mut audiences = parse_audiences(&self.query.audiences)?;
        if self.query.requires_attestation && audiences.is_empty() {
            // Which is how a host asks for verified callbacks only.
            audiences = [Did::from(&key)].into();
        }
        let membership = Box::pin(self.check_policy(relay, &key)).await?;

        let Admission { nonces, spent_tokens, .. } = &relay.admission;
        let failure = |error, why| match error {
            SpendError::SpentOrExpired => refuse(why),
            SpendError::Overloaded => ErrorName::RateLimited.because("too many registrations are under way"),
        };
        nonces.spend(&nonce).map_err(|error| failure(error, BAD_NONCE))?;
        if membership.as_ref().is_some_and(|membership| membership.bound_key.is_none()) {
            // Nothing else ties the token to this key, so whoever saw it could register another.
            let spent = spent_tokens.spend(self.token.fingerprint, self.token.expiry, || unix_time() as u64);
            spent.map_err(|error| failure(error, "the repo's token has been used or has expired"))?;
        }
        Ok(Admitted {
            key,
            audiences,
            requires_attestation: self.query.requires_attestation,
            address: self.address,
            membership,
        })
    }

    fn check_proof(&self, relay: &State) -> Result<(DidKey, Nonce), Failure> {
        let query = &self.query;
        let key = relay.gate.verifier.parse_key(&query.did).map_err(|why| refuse(&format!("did is {why}")))?;
        let registration: Registration =
            serde_json::from_str(&query.registration).map_err(|_| refuse("malformed registration"))?;
        if registration.key != query.did {
            return Err(refuse("did does not match the registration's key"));
        }
        let max_signatures = relay.settings.limits.max_signatures.get();
        if registration.signatures.len() > max_signatures {
            return Err(refuse(&format!("it has more than {max_signatures} signatures")));
        }
        let nonce = decode_nonce(&registration.nonce).filter(|nonce| relay.admission.nonces.is_good(nonce, &key));
        let nonce = nonce.ok_or_else(|| refuse(BAD_NONCE))?;
        let mut signatures = registration.signatures.iter().filter_map(|entry| BASE64.decode(&entry.signature).ok());
        if !signatures.any(|signature| key.verifies(&nonce, &signature, HighS::Refuse)) {
            return Err(refuse("no low-S signature by the registered key covers the nonce"));
        }
        Ok((key, nonce))
    }

    async fn check_policy(&self, relay: &State, key: &DidKey) -> Result<Option<Box<Membership>>, Failure> {
        let (allowed, has_operators) = (&relay.admission.allowed, !relay.settings.trust.operator.is_empty());
        if allowed.contains(key.as_str()) || (allowed.is_empty() && !has_operators) {
            return Ok(None);
        }
        let forbid = |why| Err(ErrorName::Forbidden.because(why));
        let (repo, bound_key) = match &self.query.repo {
            _ if !has_operators => return forbid(format!("DID not in allowlist: {key}")),
            Some(repo) => (
                repo.parse().map_err(|why| ErrorName::InvalidRequest.because(format!("repo is {why}")))?,
                Some(key.clone()),
            ),
            // Deployed clients cannot name a repo, but most have theirs issue the token.
            None if self.token.issuer.method_and_id().0 != "key" => (self.token.issuer.clone(), None),
            None => return forbid("DID not in allowlist, and the host names no repo; give --repo".into()),
        };
        let standing = relay.gate.trust.standing(&repo, bound_key.as_ref()).await?;
        Ok(Some(Box::new(Membership { repo, bound_key, standing })))
    }
}

fn refuse(why: &str) -> Failure {
    ErrorName::AuthenticationRequired.because(format!("registration rejected: {why}"))
}

fn parse_audiences(audiences: &[String]) -> Result<Box<[Did]>, Failure> {
    let invalid = || ErrorName::InvalidRequest.because("audience must be a DID, given at most 16 times");
    if audiences.len() > MAX_AUDIENCES {
        return Err(invalid());
    }
    audiences.iter().map(|audience| Did::without_fragment(audience).map_err(|_| invalid())).collect()
}

fn check_rate(rate: &AddressRate, address: IpAddr) -> Result<(), Failure> {
    let why = "this address is over the limit on registrations a second";
    if rate.allows(address) { Ok(()) } else { Err(ErrorName::RateLimited.because(why)) }
}

/// Checks a token that is addressed to the relay. Anyone may be its issuer.
async fn authenticate<'t>(relay: &State, token: &'t str, method: &str) -> Result<Token<'t>, Failure> {
    let token = Token::parse(token, method, unix_time()).map_err(Unverified::from)?;
    let expected = &relay.admission.audience;
    if !token.audiences.iter().any(|audience| audience.split('#').next() == Some(expected)) {
        let given = excerpt(&token.audiences.join(" "));
        return Err(
            ErrorName::AuthenticationRequired.because(format!("the token's aud must be {expected}, not {given}"))
        );
    }
    relay.gate.verifier.verify(&token).await?;
    Ok(token)
}
