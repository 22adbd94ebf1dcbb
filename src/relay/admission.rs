//! Who gets a name: one admission for every kind of link.

use std::collections::HashSet;
use std::net::IpAddr;

use base64::Engine;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Uri};
use serde::Deserialize;

use super::nonce::{NonceError, Nonces};
use super::rate::AddressRate;
use super::{Settings, State, buffer};
use crate::exchange::{ErrorName, Failure, Request, headers};
use crate::gate::Unverified;
use crate::identity::{BASE64, Did, DidKey, HighS, Token, unix_time};
use crate::link::registration::{NONCE_METHOD, Nonce, Registration, SUBSCRIBE_METHOD, decode_nonce};
use crate::text::{excerpt, size};

const MAX_AUDIENCES: usize = 16;
const DEFAULT_BURST_SECONDS: u32 = 20;

pub struct Admission {
    /// The `aud` of tokens for the relay.
    audience: String,
    allowed: HashSet<String>,
    nonces: Nonces,
    // A registration takes one request of each kind.
    nonce_rate: AddressRate,
    link_rate: AddressRate,
}

/// A host that has proven its key and passed policy. Only [`Applicant::admit`] makes one.
pub struct Admitted {
    key: DidKey,
    pub audiences: Box<[Did]>,
    pub address: IpAddr,
}

impl Admitted {
    pub fn key(&self) -> &DidKey {
        &self.key
    }
}

/// A request for a link whose token has verified. Its key is still to be proven.
pub struct Applicant {
    query: Query,
    address: IpAddr,
}

#[derive(Default)]
struct Query {
    registration: String,
    did: String,
    service_auth: Option<String>,
    audiences: Vec<String>,
}

impl Admission {
    pub fn new(settings: &Settings) -> Self {
        let rate = settings.limits.registration_rate;
        let burst = settings.limits.registration_burst.map_or(rate.saturating_mul(DEFAULT_BURST_SECONDS), u32::from);
        Self {
            audience: format!("did:web:{}", settings.hostname),
            allowed: settings.allowed_dids.iter().map(DidKey::to_string).collect(),
            nonces: Nonces::new(settings.timeouts.nonce_ttl),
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
                _ => {}
            }
        }
        // A browser cannot set a header on a WebSocket.
        let token = match &query.service_auth {
            Some(token) if !request.contains_key(AUTHORIZATION) => token,
            _ => headers::bearer_token(request)?,
        };
        authenticate(relay, token, SUBSCRIBE_METHOD).await?;
        Ok(Self { query, address })
    }

    /// Checks the key proof and the policy, and only then spends the nonce.
    pub fn admit(self, relay: &State) -> Result<Admitted, Failure> {
        let Self { query, address } = self;
        let refuse = |why: &str| ErrorName::AuthenticationRequired.because(format!("registration rejected: {why}"));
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
        let audiences = parse_audiences(query.audiences)?;

        let Admission { nonces, allowed, .. } = &relay.admission;
        let nonce_failure = |error: NonceError| match error {
            NonceError::Unknown => refuse(&error.to_string()),
            NonceError::Overloaded => ErrorName::RateLimited.because(error.to_string()),
        };
        let nonce = decode_nonce(&registration.nonce).ok_or(NonceError::Unknown).map_err(nonce_failure)?;
        nonces.check(&nonce, &key).map_err(nonce_failure)?;
        let mut signatures = registration.signatures.iter().filter_map(|entry| BASE64.decode(&entry.signature).ok());
        if !signatures.any(|signature| key.verifies(&nonce, &signature, HighS::Refuse)) {
            return Err(refuse("no low-S signature by the registered key covers the nonce"));
        }
        if !allowed.is_empty() && !allowed.contains(key.as_str()) {
            return Err(ErrorName::Forbidden.because(format!("DID not in allowlist: {key}")));
        }
        nonces.spend(&nonce).map_err(nonce_failure)?;
        Ok(Admitted { key, audiences, address })
    }
}

fn parse_audiences(audiences: Vec<String>) -> Result<Box<[Did]>, Failure> {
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
async fn authenticate(relay: &State, token: &str, method: &str) -> Result<(), Failure> {
    let token = Token::parse(token, method, unix_time()).map_err(Unverified::from)?;
    let expected = &relay.admission.audience;
    if !token.audiences.iter().any(|audience| audience.split('#').next() == Some(expected)) {
        let given = excerpt(&token.audiences.join(" "));
        return Err(
            ErrorName::AuthenticationRequired.because(format!("the token's aud must be {expected}, not {given}"))
        );
    }
    relay.gate.verifier.verify(&token).await?;
    Ok(())
}
