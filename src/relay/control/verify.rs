//! `network.attested.verify`: which of a published record's attestations hold.

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::{Value, json};

use crate::atproto::{FetchError, Repos};
use crate::exchange::{ErrorName, Failure, Response, respond_error, respond_json};
use crate::identity::attestation::{entries, verify_entry, verify_proof};
use crate::identity::{AtUri, StrongRef};
use crate::relay::State;

pub const PATH: &str = "/xrpc/network.attested.verify";
const MAX_AGE: Duration = Duration::from_secs(1);

pub async fn answer(relay: &State, address: std::net::IpAddr, query: &str) -> Result<Response, Failure> {
    if !relay.verify_rate.allows(address) {
        return Err(ErrorName::RateLimited.because("this address is over the limit on verifications a second"));
    }
    let param =
        |wanted| url::form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == wanted).map(|(_, value)| value);
    let uri = param("uri").unwrap_or_default().parse::<AtUri>();
    let uri = uri.map_err(|error| ErrorName::InvalidRequest.because(format!("uri is {error}")))?;
    let repos = relay.gate.trust.repos().within(MAX_AGE);
    let not_found = |why: &str| Ok(respond_error(StatusCode::BAD_REQUEST, "RecordNotFound", why));
    let record = match repos.get_version(&uri, param("cid").as_deref()).await {
        Ok(Some(record)) => record,
        Ok(None) => return not_found("there is no such record"),
        Err(error) => return not_found(&format!("the record cannot be read: {error}")),
    };
    let entries = entries(&record.value).unwrap_or_default();
    let verdicts = join_all(entries.iter().map(|entry| holds(&repos, &uri, &record.value, entry))).await;
    let signatures: Vec<_> =
        entries.iter().zip(&verdicts).filter_map(|(entry, holds)| matches!(holds, Ok(true)).then_some(entry)).collect();
    if let Some(error) = verdicts.into_iter().find_map(Result::err).filter(|_| signatures.is_empty()) {
        return Err(ErrorName::IdentityUnavailable.because(format!("a proof cannot be read: {error}")));
    }
    let output = json!({"uri": uri, "cid": record.cid, "valid": !signatures.is_empty(), "signatures": signatures});
    Ok(respond_json(StatusCode::OK, output.to_string()))
}

/// Fails if it cannot tell for now.
async fn holds(repos: &Repos, uri: &AtUri, record: &Value, entry: &Value) -> Result<bool, FetchError> {
    match StrongRef::of(entry).filter(|_| entry.get("key").is_none()) {
        Some(proof) => match repos.get_version(&proof.uri, Some(&proof.cid)).await {
            Err(FetchError::Refused(_)) => Ok(false),
            proof => Ok(proof?.is_some_and(|proof| verify_proof(&proof.value, record, uri.repo()).is_ok())),
        },
        None => {
            Ok(entry["cid"].as_str().is_some_and(|cid| !cid.is_empty())
                && verify_entry(record, uri.repo(), entry).is_ok())
        }
    }
}
