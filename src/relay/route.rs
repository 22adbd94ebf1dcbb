//! Deciding by its `Host` whether a request is for the relay itself or for a host.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::{COOKIE, HOST};
use http::{HeaderMap, HeaderValue, Method, Uri, Version};

use super::listener::Peer;
use super::{control, forward};
use crate::exchange::{ErrorName, Failure, Request, Response};
use crate::text::size;

#[derive(Debug, PartialEq)]
enum Route<'a> {
    Relay,
    /// What stands before the relay's name; it may be no label at all.
    Host(&'a str),
}

pub async fn answer(peer: Arc<Peer>, mut request: Request) -> Response {
    let host = match check_head(&mut request, peer.relay.settings.limits.max_head) {
        Ok(host) => host,
        Err(failure) => return peer.relay.metrics.start(None).fail(&peer.relay.faults, &failure),
    };
    let name = bare_name(host.as_ref().and_then(|host| str::from_utf8(host.as_bytes()).ok()).unwrap_or_default());
    match route(&name, &peer.relay.settings.hostname) {
        Route::Host(label) => forward::answer(&peer, label, request).await,
        Route::Relay => Box::pin(control::answer(&peer, request)).await,
    }
}

/// Brings the request into the form that links carry, and returns its `Host`.
fn check_head(request: &mut Request, max_head: usize) -> Result<Option<HeaderValue>, Failure> {
    let invalid = |why| ErrorName::InvalidRequest.because(why);
    let target = request.uri().path_and_query();
    let headers_len: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    if headers_len + target.map_or(0, |target| target.as_str().len()) > max_head {
        return Err(ErrorName::PayloadTooLarge.because(format!("the request's head is over {}", size(max_head))));
    }
    if request.method() == Method::CONNECT {
        return Err(invalid("the relay is not a forward proxy"));
    }
    // RFC 9112 section 3.2.2: a name in the target overrides the header.
    if let Some(authority) = request.uri().authority() {
        let host = HeaderValue::from_str(authority.as_str()).map_err(|_| invalid("the target's host is malformed"))?;
        *request.uri_mut() = target.cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().insert(HOST, host);
    }
    if request.version() == Version::HTTP_2 {
        join_cookies(request.headers_mut());
    }
    let mut hosts = request.headers().get_all(HOST).into_iter();
    match (hosts.next(), hosts.next()) {
        (host, None) => Ok(host.cloned()),
        _ => Err(invalid("there is more than one Host header")),
    }
}

/// RFC 9113 section 8.2.3: HTTP/2 may split the header, and other versions may not.
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (crumbs.len(), HeaderValue::try_from(crumbs.join(&b"; "[..]))) {
        headers.insert(COOKIE, joined);
    }
}

/// A `Host` in lower case, without its port, brackets or final dot.
fn bare_name(host: &str) -> Cow<'_, str> {
    let name = host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    let name = name.map_or(host, |(name, _)| name);
    let name =
        name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).or(name.strip_suffix('.')).unwrap_or(name);
    let has_capitals = name.bytes().fold(false, |found, byte| found | byte.is_ascii_uppercase());
    if has_capitals { name.to_ascii_lowercase().into() } else { name.into() }
}

fn route<'a>(name: &'a str, hostname: &str) -> Route<'a> {
    match name.strip_suffix(hostname).map(|start| start.strip_suffix('.').ok_or(start)) {
        Some(Ok(label)) => Route::Host(label),
        Some(Err("")) => Route::Relay,
        // Health checks and hosts on a private network know the relay only by its address.
        _ if name.is_empty() || name.parse::<IpAddr>().is_ok() => Route::Relay,
        _ => Route::Host(""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_routed_in_any_spelling() {
        let check = |host, expected| assert_eq!(route(&bare_name(host), "relay.test"), expected, "{host}");
        for host in ["relay.test", "Relay.TEST.:443", "127.0.0.1:8080", "[::1]:8080", "[::1]", ""] {
            check(host, Route::Relay);
        }
        check("ABC.relay.test.:80", Route::Host("abc"));
        check("abcrelay.test", Route::Host(""));
        check("abc.relay.test.example", Route::Host(""));
    }
}
