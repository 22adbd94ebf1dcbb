//! Header names, and the rules that every hop applies.

use http::StatusCode;
use http::header::*;

use super::{Body, ErrorName, Failure, Response, respond};

/// The verified issuer of a callback's token.
pub const RELAY_CALLER: HeaderName = HeaderName::from_static("x-relay-caller");
pub const RELAY_ERROR: HeaderName = HeaderName::from_static("x-relay-error");
/// On a request of the relay's own, which asks the host to make a new link.
pub const RELAY_MOVE: HeaderName = HeaderName::from_static("x-relay-move");
pub const RELAY_REQUEST_ID: HeaderName = HeaderName::from_static("x-relay-request-id");
pub const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub const ANY_ORIGIN: HeaderValue = HeaderValue::from_static("*");
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// Whether `name` starts with `prefix`. CGI-style servers read `_` as `-`, so this does too.
pub fn has_prefix(name: &HeaderName, prefix: &str) -> bool {
    let name = name.as_str().as_bytes();
    name.len() >= prefix.len() && name.iter().zip(prefix.bytes()).all(|(&a, b)| a == b || (a == b'_' && b == b'-'))
}

/// Whether only a relay may write this header.
pub fn is_relays_own(name: &HeaderName) -> bool {
    has_prefix(name, "x-relay-")
}

pub fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<_> = headers.keys().filter(|name| unwanted(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

/// Whether a header always concerns one connection only (RFC 9110 section 7.6.1).
fn is_hop_by_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade") || name.starts_with("proxy-")
}

/// Removes those headers, the ones that `Connection` lists, and whatever else is `unwanted`.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let is_unwanted = |name: &HeaderName| is_hop_by_hop(name) || unwanted(name);
    if headers.keys().any(is_unwanted) {
        let listed: Vec<HeaderName> = list(headers, CONNECTION)
            .filter(|item| !["keep-alive", "close", "host"].iter().any(|word| item.eq_ignore_ascii_case(word)))
            .filter_map(|item| item.parse().ok())
            .collect();
        remove_where(headers, |name| is_unwanted(name) || listed.contains(name));
    }
}

/// The items of a comma-separated header, over all its lines.
pub fn list(headers: &HeaderMap, name: HeaderName) -> impl DoubleEndedIterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

pub fn lists(headers: &HeaderMap, name: HeaderName, item: &str) -> bool {
    list(headers, name).any(|listed| listed.eq_ignore_ascii_case(item))
}

/// The token in `Authorization`. Two such headers are refused: the host might read the one that was not checked.
pub fn bearer_token(headers: &HeaderMap) -> Result<&str, Failure> {
    let refuse = |why| ErrorName::AuthenticationRequired.because(why);
    let mut values = headers.get_all(AUTHORIZATION).into_iter();
    let value = values.next().ok_or_else(|| refuse("missing Authorization header"))?;
    match simdutf8::basic::from_utf8(value.as_bytes()).ok().and_then(|text| text.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") && values.next().is_none() => Ok(token),
        _ => Err(refuse("there must be one Authorization header, of the form Bearer <token>")),
    }
}

/// The answer to a CORS preflight, which allows any page to send what it asked about.
pub fn preflight(request: &HeaderMap) -> Response {
    let mut response = respond(StatusCode::NO_CONTENT, Body::default());
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, ANY_ORIGIN);
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET,HEAD,PUT,POST,DELETE,PATCH"));
    if let Some(asked) = request.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
        headers.insert(VARY, HeaderValue::from_static("Access-Control-Request-Headers"));
    }
    response
}

/// The 101 response that switches to `protocol`. `body` is a [`Body::upgrade`].
pub fn switch_to(protocol: &'static str, body: Body) -> Response {
    let mut response = respond(StatusCode::SWITCHING_PROTOCOLS, body);
    set_upgrade(response.headers_mut(), HeaderValue::from_static(protocol));
    response
}

pub fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, protocol);
}

/// Removes an upgrade's two headers, and returns its protocol.
pub fn take_upgrade(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let protocol = headers.remove(UPGRADE)?;
    let is_meant = lists(headers, CONNECTION, "upgrade");
    remove_hop_by_hop(headers, |_| false);
    is_meant.then_some(protocol)
}

pub fn expects_continue(headers: &HeaderMap) -> bool {
    lists(headers, EXPECT, "100-continue")
}

/// Removes a response's hop-by-hop and `unwanted` headers. A 101 keeps the two that make it one.
pub fn keep_end_to_end(response: &mut Response, unwanted: impl Fn(&HeaderName) -> bool) {
    let is_switch = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let upgrade = is_switch.then(|| take_upgrade(response.headers_mut())).flatten();
    remove_hop_by_hop(response.headers_mut(), unwanted);
    if let Some(protocol) = upgrade {
        set_upgrade(response.headers_mut(), protocol);
    }
}
