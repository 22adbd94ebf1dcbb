//! Deciding by its `Host` whether a request is for the relay itself or for a host.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::{COOKIE, HOST};
use http::{HeaderMap, HeaderValue, Method, Uri, Version};

use super::accept::listener::Peer;
use super::forward::header_rules::caller_address;
use super::{Settings, control, domains, forward};
use crate::exchange::{ErrorName, Failure, Request, Response};
use crate::text::size;

#[derive(Debug, PartialEq)]
pub enum Destination<'a> {
    Relay,
    /// What stands before the relay's name; it may be no label at all.
    Host(&'a str),
    /// It may be a custom domain.
    Domain,
}

impl<'a> Destination<'a> {
    pub fn of(name: &'a str, settings: &Settings) -> Self {
        let additional = || settings.additional_hosts.iter().map(String::as_str);
        let mut bases = [settings.hostname.as_str()].into_iter().chain(additional()).chain(["127.0.0.1"]);
        if name == settings.hostname || additional().any(|host| host == name) {
            Self::Relay
        } else if let Some(label) = bases.find_map(|base| name.strip_suffix(base)?.strip_suffix('.')) {
            Self::Host(label)
        } else if name.is_empty() || name.parse::<IpAddr>().is_ok() || additional().any(|host| host == "*") {
            // Health checks and hosts on a private network know the relay only by its address.
            Self::Relay
        } else {
            Self::Domain
        }
    }
}

pub async fn answer(peer: Arc<Peer>, mut request: Request) -> Response {
    let host = match check_head(&mut request, peer.relay.settings.limits.max_head) {
        Ok(host) => host,
        Err(failure) => return peer.relay.metrics.start(None).fail(&peer.relay.faults, &failure),
    };
    let name = bare_name(host.as_ref().and_then(|host| str::from_utf8(host.as_bytes()).ok()).unwrap_or_default());
    let domains_host;
    let label = match Destination::of(&name, &peer.relay.settings) {
        Destination::Host(label) => label,
        Destination::Relay => return Box::pin(control::answer(&peer, request)).await,
        Destination::Domain => {
            match Box::pin(domains::host_of(&peer.relay, &name, caller_address(request.headers(), &peer))).await {
                Ok(label) => {
                    domains_host = label;
                    domains_host.as_str()
                }
                Err(failure) => return peer.relay.metrics.start(None).fail(&peer.relay.faults, &failure),
            }
        }
    };
    forward::answer(&peer, label, request).await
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
pub fn bare_name(host: &str) -> Cow<'_, str> {
    let name = host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    let name = name.map_or(host, |(name, _)| name);
    let name =
        name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).or(name.strip_suffix('.')).unwrap_or(name);
    let has_capitals = name.bytes().fold(false, |found, byte| found | byte.is_ascii_uppercase());
    if has_capitals { name.to_ascii_lowercase().into() } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_routed_in_any_spelling() {
        let additional_hosts = vec!["gate.lan".into()];
        let settings = Settings { hostname: "relay.test".into(), additional_hosts, ..Settings::default() };
        let check = |host, expected| assert_eq!(Destination::of(&bare_name(host), &settings), expected, "{host}");
        for host in ["relay.test", "Relay.TEST.:443", "127.0.0.1:8080", "[::1]:8080", "[::1]", "", "gate.lan"] {
            check(host, Destination::Relay);
        }
        check("ABC.relay.test.:80", Destination::Host("abc"));
        check("abc.gate.lan", Destination::Host("abc"));
        check("abcrelay.test", Destination::Domain);
        check("abc.relay.test.example", Destination::Domain);
    }
}
