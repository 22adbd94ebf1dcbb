//! What the relay removes from, and adds to, the headers that pass through it.

use std::net::IpAddr;

use bytes::Bytes;
use http::Version;
use http::header::{HOST, HeaderMap, HeaderName, HeaderValue, SET_COOKIE, TE};
use http_body::Body as _;

use crate::exchange::headers::{self, FORWARDED_FOR, FORWARDED_HOST, FORWARDED_PROTO, RELAY_REQUEST_ID};
use crate::exchange::{Request, Response};
use crate::identity::Label;
use crate::relay::accept::listener::Peer;

const HTTP: HeaderValue = HeaderValue::from_static("http");
const HTTPS: HeaderValue = HeaderValue::from_static("https");

pub fn prepare_request(request: &mut Request, peer: &Peer) {
    let may_upgrade = request.version() == Version::HTTP_11 && request.body().is_end_stream();
    let request = request.headers_mut();
    let takes_trailers = headers::lists(request, TE, "trailers");
    let upgrade = headers::take_upgrade(request).filter(|protocol| may_upgrade && !carries_requests(protocol));
    let caller =
        if peer.is_trusted_proxy { address_value(caller_address(request, peer)) } else { peer.address_header.clone() };
    let claims_origin = |name: &HeaderName| {
        headers::has_prefix(name, "x-forwarded-") || headers::has_prefix(name, "x-real-ip") || name == "forwarded"
    };
    let believed = |name: &HeaderName| peer.is_trusted_proxy && (name == FORWARDED_HOST || name == FORWARDED_PROTO);
    headers::remove_hop_by_hop(request, |name| {
        headers::is_relays_own(name) || (claims_origin(name) && !believed(name))
    });

    if let Some(protocol) = upgrade {
        headers::set_upgrade(request, protocol);
    }
    if takes_trailers {
        request.insert(TE, HeaderValue::from_static("trailers"));
    }
    request.insert(FORWARDED_FOR, caller);
    if let Some(host) = request.get(HOST).cloned() {
        request.entry(FORWARDED_HOST).or_insert(host);
    }
    request.entry(FORWARDED_PROTO).or_insert(if peer.uses_tls { HTTPS } else { HTTP });
    request.insert(RELAY_REQUEST_ID, new_request_id());
}

/// After such an upgrade the caller could send the origin requests that the gate never sees.
fn carries_requests(protocol: &HeaderValue) -> bool {
    let mut names = protocol.as_bytes().split(|byte| b",/".contains(byte)).map(<[u8]>::trim_ascii);
    names.any(|name| ["h2c", "h2", "http", "tls"].iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes())))
}

/// Hosts share the relay's domain and certificate, so none may set anything that holds for its neighbours.
pub fn prepare_response(response: &mut Response) {
    headers::keep_end_to_end(response, |name| {
        headers::is_relays_own(name)
            || matches!(name.as_str(), "strict-transport-security" | "alt-svc" | "clear-site-data")
    });
    let response = response.headers_mut();
    if response.get_all(SET_COOKIE).iter().any(names_a_domain) {
        let kept: Vec<_> = response.get_all(SET_COOKIE).iter().filter(|it| !names_a_domain(it)).cloned().collect();
        response.remove(SET_COOKIE);
        response.extend(kept.into_iter().map(|cookie| (SET_COOKIE, cookie)));
    }
}

fn names_a_domain(cookie: &HeaderValue) -> bool {
    let attributes = cookie.as_bytes().split(|&byte| byte == b';').skip(1);
    let mut names = attributes.filter_map(|attribute| attribute.split(|&byte| byte == b'=').next());
    names.any(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
}

/// The nearest address that is not a trusted proxy's. Anything further off in `x-forwarded-for` is that party's claim.
pub fn caller_address(request: &HeaderMap, peer: &Peer) -> IpAddr {
    let mut address = peer.address;
    if peer.is_trusted_proxy {
        for hop in headers::list(request, FORWARDED_FOR).rev().map_while(|hop| hop.parse().ok()) {
            address = hop;
            if !peer.relay.settings.trusted_proxies.iter().any(|proxies| proxies.contains(&hop)) {
                break;
            }
        }
    }
    address
}

/// The scheme and port by which a peer reached the relay.
pub struct PublicOrigin {
    uses_tls: bool,
    port: Option<u16>,
}

pub fn public_origin(request: &HeaderMap, peer: &Peer) -> PublicOrigin {
    let uses_tls = peer.uses_tls || (peer.is_trusted_proxy && request.get(FORWARDED_PROTO) == Some(&HTTPS));
    let port = request.get(HOST).and_then(|host| host.to_str().ok()?.rsplit_once(':')?.1.parse().ok());
    PublicOrigin { uses_tls, port }
}

impl PublicOrigin {
    pub fn url_of(&self, label: &Label, hostname: &str) -> String {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{label}.{hostname}{port}", if self.uses_tls { "https" } else { "http" })
    }
}

pub fn address_value(address: IpAddr) -> HeaderValue {
    HeaderValue::try_from(address.to_string()).expect("an address is valid in a header")
}

fn new_request_id() -> HeaderValue {
    let mut digits = vec![0; 32];
    hex::encode_to_slice(rand::random::<u128>().to_ne_bytes(), &mut digits).expect("16 bytes are 32 digits");
    let mut id = HeaderValue::from_maybe_shared(Bytes::from(digits)).expect("hex is valid in a header");
    // It never repeats, and this keeps it out of HTTP/2's table of headers that do.
    id.set_sensitive(true);
    id
}
