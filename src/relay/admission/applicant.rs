//! A host that proves a did:key by signing a nonce.

use std::net::IpAddr;

use base64::Engine;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Uri};
use serde::Deserialize;

use super::{Admitted, Query, SeenToken, authenticate, check_link_rate, check_policy, check_rate, not_spent, refuse};
use crate::exchange::{ErrorName, Failure, Request, headers};
use crate::identity::{BASE64, Did, DidKey, EXPIRY_LEEWAY, HighS};
use crate::link::registration::{NONCE_METHOD, Nonce, Registration, SUBSCRIBE_METHOD, decode_nonce};
use crate::relay::State;
use crate::relay::forward::buffer;
use crate::relay::turns::Lane;

const BAD_NONCE: &str = "unknown or expired nonce";

pub async fn issue_nonce(relay: &State, address: IpAddr, request: Request) -> Result<Nonce, Failure> {
    #[derive(Deserialize)]
    struct Input {
        key: String,
    }
    check_rate(relay, &relay.admission.nonce_rate, address)?;
    authenticate(relay, headers::bearer_token(request.headers())?, NONCE_METHOD).await?;
    let input = serde_json::from_slice::<Input>(&buffer::read_unproven(relay, request.into_body()).await?).ok();
    let input = input.ok_or_else(|| ErrorName::InvalidRequest.because("the body must be JSON with a key"))?;
    let key = relay.gate.verifier.parse_key(&input.key);
    Ok(relay.admission.nonces.issue(&key.map_err(|why| ErrorName::InvalidRequest.because(format!("key is {why}")))?))
}

/// A request for a link whose token has verified. Its key is still to be proven.
pub struct Applicant {
    query: Query,
    token: SeenToken,
    address: IpAddr,
}

impl Applicant {
    pub async fn new(relay: &State, address: IpAddr, uri: &Uri, request: &HeaderMap) -> Result<Self, Failure> {
        check_link_rate(relay, address)?;
        let query = Query::parse(relay, uri)?;
        // A browser cannot set a header on a WebSocket.
        let token = match &query.service_auth {
            Some(token) if !request.contains_key(AUTHORIZATION) => token,
            _ => headers::bearer_token(request)?,
        };
        let token = SeenToken::from(&authenticate(relay, token, SUBSCRIBE_METHOD).await?);
        Ok(Self { query, token, address })
    }

    /// Checks the key proof and the policy, and only then spends the nonce.
    pub async fn admit(self, relay: &State) -> Result<Admitted, Failure> {
        relay.turns.wait(Lane::Admission).await;
        let (key, nonce) = self.check_proof(relay)?;
        let (did, issuer) = (Did::from(&key), &self.token.issuer);
        // Deployed clients cannot name a repo, but most have theirs issue the token.
        let vouches =
            self.query.repo.as_ref().map(|repo| (repo, Some(&key))).or((!issuer.is_key()).then_some((issuer, None)));
        let membership = check_policy(relay, &did, vouches).await?;
        let spent = match &relay.cluster {
            Some(cluster) => Box::pin(cluster.spend(&nonce)).await,
            None => relay.admission.nonces.spend(&nonce),
        };
        spent.map_err(|error| not_spent(error, BAD_NONCE))?;
        if membership.as_ref().is_some_and(|membership| membership.bound_key.is_none()) {
            // Nothing else ties the token to this key, so whoever saw it could register another.
            self.token.spend(relay).await?;
        }
        Ok(Admitted {
            token_expiry: Some(self.token.expiry.saturating_sub(EXPIRY_LEEWAY as u64)),
            ..self.query.admitted(did, self.address, membership)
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
}
