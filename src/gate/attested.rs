//! The stricter gate: a callback must come from the author of the record that it is about.

use serde_json::Value;

use super::Callback;
use crate::exchange::{ErrorName, Failure, Request, headers};
use crate::identity::{AtUri, record_cid};
use crate::text::excerpt;
use crate::trust::{Denial, Trust};

impl From<Denial> for Failure {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Refused(reason) => ErrorName::Forbidden.because(reason),
            Denial::Unavailable(reason) => ErrorName::IdentityUnavailable.because(format!("try again: {reason}")),
        }
    }
}

/// Checks a stamped callback whose body is in memory.
pub fn check<'a>(
    trust: &'a Trust,
    callback: Callback,
    request: &Request,
) -> impl Future<Output = Result<(), Failure>> + use<'a> {
    let carried =
        carried_record(callback, request).map_err(|reason| Denial::Refused(format!("not attested: {reason}")));
    async move {
        if let (uri, Some(record)) = carried? {
            trust.signer(&record, uri.repo()).await?;
        }
        Ok(())
    }
}

fn carried_record(callback: Callback, request: &Request) -> Result<(AtUri, Option<Value>), String> {
    let (uri_name, cid_name, needs_record) = match callback {
        Callback::SubmitRfp => ("rfpUri", "rfpCid", false),
        Callback::SubmitAccept => ("acceptUri", "acceptCid", false),
        Callback::SubmitBid | Callback::SubmitEvent => ("uri", "cid", true),
    };
    let body = serde_json::from_slice(request.body().as_whole().map_or(&[], |body| body));
    let mut body: serde_json::Map<String, Value> = body.map_err(|_| "the body is not a JSON object, or is too deep")?;
    // Go reads member names in any case, and could take one that was not checked.
    let is_lookalike =
        |name: &&String| [uri_name, cid_name, "record"].iter().any(|it| it != name && it.eq_ignore_ascii_case(name));
    if let Some(name) = body.keys().find(is_lookalike) {
        return Err(format!("the body has a member {name} in the wrong case"));
    }
    let uri = body.get(uri_name).and_then(Value::as_str).unwrap_or_default();
    let uri: AtUri = uri.parse().map_err(|error| format!("{uri_name} is {error}"))?;
    if request.headers().get(headers::RELAY_CALLER).is_none_or(|caller| caller != uri.repo().as_str()) {
        return Err(format!("the token's issuer is not the repo in {uri_name}, {}", excerpt(uri.repo().as_str())));
    }
    let Some(record) = body.remove("record") else {
        return if needs_record { Err("the body has no record".into()) } else { Ok((uri, None)) };
    };
    let cid = record_cid(&record).map_err(|error| format!("the record is malformed: {error}"))?.to_string();
    match body.get(cid_name) {
        Some(declared) if *declared == cid => Ok((uri, Some(record))),
        _ => Err(format!("the record does not match {cid_name}; its CID is {cid}")),
    }
}
