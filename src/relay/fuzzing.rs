//! Harnesses for registrations, offers, host names and callback paths.

#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine;
use http::HeaderMap;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use strum::VariantArray;
use tokio::runtime::{Builder, Runtime};

use super::admission::{Applicant, issue_nonce};
use super::route::{Destination, bare_name};
use super::{Relay, Settings, State, domains};
use crate::exchange::Request;
use crate::fuzzing::{KEYS, Target};
use crate::gate::Callback;
use crate::identity::{BASE64, Grant, Label, is_dns_label};
use crate::link::registration::{NONCE_METHOD, SUBSCRIBE_METHOD};
use crate::link::webrtc::check_offer;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A relay that does not run. Its tokens are fixed and issued by a did:key, so no input causes a look-up.
struct Bench {
    runtime: Runtime,
    relay: Arc<State>,
    for_nonce: HeaderMap,
    for_link: HeaderMap,
}

static BENCH: LazyLock<Bench> = LazyLock::new(|| {
    let (runtime, mut settings) = (Builder::new_current_thread().enable_all().build().unwrap(), Settings::default());
    (settings.listen, settings.admin_listen) = ((ADDRESS, 0).into(), (ADDRESS, 0).into());
    (settings.directory.plc_url, settings.limits.registration_rate) = ("http://127.0.0.1:1".parse().unwrap(), 0);
    let [for_nonce, for_link] = [NONCE_METHOD, SUBSCRIBE_METHOD].map(|method| {
        let (issuer, lifetime) = (KEYS[0].did_key().as_str(), Duration::from_secs(u32::MAX.into()));
        let token = Grant { issuer, audience: "did:web:localhost", method, lifetime }.sign(&KEYS[0]);
        HeaderMap::from_iter([(http::header::AUTHORIZATION, format!("Bearer {token}").parse().unwrap())])
    });
    Bench { relay: runtime.block_on(async { Relay::bind(settings).unwrap().state }), runtime, for_nonce, for_link }
});

/// An SDP offer, the body that asks for a nonce, or the query that opens a link. In a query, `NONCE` and `PROOF` stand
/// for a new nonce and its signature.
pub const REGISTRATIONS: Target = Target {
    examples: || {
        let did = KEYS[0].did_key().as_str();
        let registration = json!({"key": did, "nonce": "NONCE", "signatures": [{"key": did, "signature": "PROOF"}]});
        let query = format!("did={did}&registration={}", registration.to_string().replace('"', "%22"));
        let policy = "audience=did:web:a%23b&domain=A.example.&repo=did:web:a&require_attestation=1&can_move=false";
        let offer = "v=0\r\ns=-\r\nm=application 9 UDP/DTLS/SCTP webrtc-datachannel\r\na=ice-ufrag:a\r\n\
            a=candidate:1 1 udp 1 127.0.0.1 9 typ host\r\na=end-of-candidates\r\n";
        vec![format!("{query}&{policy}"), query, json!({"key": did}).to_string(), offer.into()]
    },
    check: |input| match input.first() {
        Some(b'v') => check_offer(input).inspect(|offer| check_kept(offer)).is_ok(),
        Some(b'{') => BENCH.runtime.block_on(nonce_for(input.to_vec())).is_some(),
        _ => str::from_utf8(input).is_ok_and(|query| BENCH.runtime.block_on(check_query(query))),
    },
};

fn check_kept(offer: &str) {
    let count = |start| offer.split(['\r', '\n']).filter(|line| line.trim().starts_with(start)).count();
    assert_eq!([count("m="), count("m=application"), count("a=candidate")], [1, 1, 0], "{offer:?}");
    assert!(!offer.contains("\na=ice-lite\r"));
}

async fn nonce_for(body: Vec<u8>) -> Option<[u8; 64]> {
    let mut request = Request::new(body.into());
    *request.headers_mut() = BENCH.for_nonce.clone();
    issue_nonce(&BENCH.relay, ADDRESS, request).await.ok()
}

async fn check_query(template: &str) -> bool {
    let (relay, key, mut query) = (&BENCH.relay, &KEYS[0], template.to_owned());
    let has_proof = ["NONCE", "PROOF"].iter().all(|word| template.contains(word));
    if template.contains("NONCE") {
        let nonce = nonce_for(json!({"key": key.did_key().as_str()}).to_string().into()).await.unwrap();
        let encode = |bytes| utf8_percent_encode(&BASE64.encode(bytes), NON_ALPHANUMERIC).to_string();
        query = query.replace("NONCE", &encode(nonce)).replace("PROOF", &encode(key.sign(&nonce)));
    }
    let Ok(uri) = format!("/?{query}").parse() else { return false };
    let admit = async || Applicant::new(relay, ADDRESS, &uri, &BENCH.for_link).await?.admit(relay).await;
    let Ok(admitted) = admit().await else { return false };
    assert!(has_proof && admitted.did().as_str() == key.did_key().as_str(), "nothing proves {}", admitted.did());
    assert!(admitted.audiences.len() <= 16 && !(admitted.requires_attestation && admitted.audiences.is_empty()));
    let names = admitted.domains.names();
    assert!(names.len() <= 16 && names.iter().all(|name| domains::parse(name).as_ref() == Some(name)));
    assert!(admit().await.is_err(), "a nonce worked twice");
    true
}

/// A `Host`, a DID, a custom domain or a path.
pub const HOST_NAMES: Target = Target {
    examples: || {
        let (label, nsid) = (KEYS[0].did_key().label(), Callback::SubmitBid.nsid());
        let names = ["did-web-a.example.LOCALHOST.", "App.example.com:443", "[::1]:80", "did:web:a-b.example"];
        let paths = [format!("/xrpc/{nsid}"), format!("/a/..//XRPC%2f{nsid};v/.")];
        names.map(String::from).into_iter().chain(paths).chain([format!("{label}.localhost:8080")]).collect()
    },
    check: |input| {
        str::from_utf8(input)
            .is_ok_and(|text| check_host(text) | check_repo(text) | check_domain(text) | check_path(text))
    },
};

fn check_host(host: &str) -> bool {
    let (settings, name) = (&BENCH.relay.settings, bare_name(host));
    assert_eq!(bare_name(&host.to_ascii_uppercase()), name);
    match Destination::of(&name, settings) {
        Destination::Host(label) => {
            assert!(matches!(name.strip_prefix(label), Some(".localhost" | ".127.0.0.1")));
            Label::parse(label).inspect(|label| assert!(label.as_str().split('.').all(is_dns_label))).is_some()
        }
        Destination::Relay => {
            assert!(matches!(&*name, "" | "localhost") || name.parse::<IpAddr>().is_ok());
            true
        }
        Destination::Domain => {
            assert!(!format!(".{name}").ends_with(".localhost"), "a name of the relay's is taken for a domain");
            false
        }
    }
}

/// A label that gives its DID back cannot be another's too.
fn check_repo(did: &str) -> bool {
    Label::of_repo(did).inspect(|label| assert_eq!(label.as_str().replacen('-', ":", 2), did)).is_some()
}

fn check_domain(text: &str) -> bool {
    let Some(name) = domains::parse(text) else { return false };
    assert!(name.len() <= 253 && name.split('.').all(is_dns_label) && name.parse::<IpAddr>().is_err());
    assert_eq!((domains::parse(&name).as_ref(), &*bare_name(&name)), (Some(&name), &*name));
    true
}

/// Compares the gate with a server that resolves a path as browsers do, decodes it, and ignores case and empty segments.
fn check_path(path: &str) -> bool {
    let request = http::Request::post(path).body(Default::default());
    let Some(request) = request.ok().filter(|_| path.starts_with('/')) else { return false };
    let Ok(gated) = Callback::of(&request) else { return false };
    let url = url::Url::parse(&format!("http://localhost{}", request.uri().path())).unwrap();
    let served = percent_decode_str(url.path()).decode_utf8_lossy().to_ascii_lowercase();
    let served: Vec<_> = served.split('/').filter(|segment| !segment.is_empty()).collect();
    if let Some(callback) = Callback::VARIANTS.iter().find(|it| served == ["xrpc", &it.nsid().to_ascii_lowercase()]) {
        assert_eq!(gated, Some(*callback));
    }
    gated.is_some()
}
