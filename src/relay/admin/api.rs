//! What an operator can see and do while the relay runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use regex::RegexBuilder;
use serde_json::{Value, json};

use crate::exchange::{ErrorName, Failure, Request, Response, headers, respond, respond_error};
use crate::identity::{Label, unix_time};
use crate::link::Link;
use crate::relay::State;
use crate::relay::cluster::Shared;
use crate::relay::forward::buffer;
use crate::text::{causes, excerpt};

const MAX_REGEX_SIZE: usize = 1 << 20;

pub async fn answer(relay: &Arc<State>, request: Request) -> Result<Response, Failure> {
    let off = || ErrorName::NotFound.because("the admin API is off; start the relay with --admin-token-file");
    let expected = relay.admin_token.as_ref().ok_or_else(off)?;
    if !expected.matches(headers::bearer_token(request.headers())?) {
        return Err(ErrorName::AuthenticationRequired.because("that is not the admin token"));
    }
    let (head, body) = request.into_parts();
    let output = match (head.method, head.uri.path()) {
        (Method::GET, "/api/hosts") => hosts(relay),
        (Method::GET, "/api/stats") => relay.metrics.summary(relay),
        (Method::GET, "/api/tail") => {
            let budget = relay.event_budget.share(relay.settings.events.max_watcher_backlog);
            return Ok(private(
                "application/x-ndjson",
                relay.feed.watch(&budget, relay.draining.clone().cancelled_owned()),
            ));
        }
        (Method::POST, "/api/drain") => {
            relay.leaving.cancel();
            json!({"draining": true})
        }
        (Method::POST, path @ ("/api/disable" | "/api/enable")) => {
            let input: Value = serde_json::from_slice(&buffer::read_unproven(relay, body).await?).unwrap_or_default();
            let pattern = input["pattern"]
                .as_str()
                .ok_or_else(|| ErrorName::InvalidRequest.because("the body must be JSON with a pattern"))?;
            return switch(relay, pattern, path == "/api/enable").await;
        }
        _ => return Err(ErrorName::NotFound.because("the admin API has no such endpoint")),
    };
    Ok(private_json(&output))
}

fn private(content_type: &'static str, body: impl Into<crate::Body>) -> Response {
    let mut response = respond(StatusCode::OK, body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn private_json(output: &Value) -> Response {
    private("application/json", output.to_string())
}

fn hosts(relay: &State) -> Value {
    let mut hosts = relay.registry.hosts();
    hosts.sort_by(|one, other| one.label().as_str().cmp(other.label().as_str()));
    let links = hosts.iter().flat_map(|host| {
        let serving = host.serving();
        host.sessions().into_iter().rev().map(move |session| {
            let is_serving = serving.as_ref().is_some_and(|it| Arc::ptr_eq(it, &session));
            let (received, sent) = session.link.traffic().unzip();
            json!({
                "did": session.admitted.did(),
                "label": host.label().as_str(),
                "transport": session.link.transport().to_string(),
                "address": session.admitted.address,
                "serving": is_serving,
                "ageSeconds": (unix_time() as u64).saturating_sub(session.since / 1000),
                "node": if let Link::Hop(hop) = &session.link { Some(hop.node.address) } else { None },
                "openRequests": if is_serving { host.open_requests() } else { 0 },
                "bytesIn": received,
                "bytesOut": sent,
            })
        })
    });
    links.collect()
}

async fn switch(relay: &State, pattern: &str, enable: bool) -> Result<Response, Failure> {
    let regex = RegexBuilder::new(pattern).size_limit(MAX_REGEX_SIZE).build().map_err(|error| {
        let cause = error.to_string();
        ErrorName::InvalidRequest.because(format!(
            "'{}' is not a valid regular expression: {}",
            excerpt(pattern),
            cause.lines().last().unwrap_or_default()
        ))
    })?;
    let known: Vec<String> = if enable {
        relay.disabled.labels().into_iter().collect()
    } else {
        // A whole label can be disabled before its host has come.
        let spelled_out = Label::parse(pattern.trim_matches(['^', '$']));
        let connected =
            relay.registry.hosts().into_iter().filter(|host| host.has_connected()).map(|host| host.label().clone());
        let publishers = relay.hub.publishers().into_iter().filter_map(|did| Label::parse(Label::of(&did).as_str()));
        connected.chain(publishers).chain(spelled_out).map(|label| label.to_string()).collect()
    };
    let matched: BTreeSet<_> = known.into_iter().filter(|label| regex.is_match(label)).collect();
    let saved = match &relay.cluster {
        Some(cluster) => {
            let shares = matched.iter().map(|label| cluster.share(Shared::Disabled, label, (!enable).then_some(b"")));
            let shared = futures_util::future::try_join_all(shares).await;
            shared.map(|_| matched.iter().for_each(|label| relay.disabled.adopt(&relay.registry, label, !enable)))
        }
        None => relay.disabled.change(&relay.registry, &matched, !enable).await.map_err(Into::into),
    };
    if let Err(error) = saved {
        return Ok(respond_error(
            StatusCode::INTERNAL_SERVER_ERROR,
            "InternalError",
            &format!("the change could not be saved: {}", causes(&*error)),
        ));
    }
    tracing::info!(
        pattern = excerpt(pattern),
        count = matched.len(),
        "labels {}",
        if enable { "enabled" } else { "disabled" }
    );
    Ok(private_json(
        &json!({"labels": matched, "stored": relay.cluster.is_some() || relay.disabled.survives_restart()}),
    ))
}
