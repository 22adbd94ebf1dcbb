//! The check of a callback's token. The relay runs it; so does a host whose relay has no gate.

pub(crate) mod attested;
mod callback;
mod verifier;

use std::sync::Arc;

pub use callback::{Callback, EVENT_SERVICE, MARKET_SERVICE};
use http::{HeaderMap, HeaderValue};
pub(crate) use verifier::Unverified;
use verifier::Verifier;

use crate::atproto::{DirectorySettings, Repos, Resolved, Resolver};
use crate::cache::{Cache, CacheCounts};
use crate::exchange::{ErrorName, Failure, headers};
use crate::identity::{Did, Label, Token, before_fragment, unix_time};
use crate::text::excerpt;
use crate::tls::Roots;
use crate::trust::{Trust, TrustSettings};

const CACHE_BYTES: u64 = 32 << 20;
/// What a cached token costs besides its text, which its claims take again at most.
const ENTRY_BYTES: usize = 256;

pub(crate) struct Gate {
    pub verifier: Verifier,
    pub trust: Trust,
    /// The relay's names.
    hostnames: Vec<String>,
    /// Callers reuse a token for minutes, and a signature check costs more than all the rest of a callback.
    verified: Cache<Box<str>, Arc<Credential>>,
    pub counts: CacheCounts,
}

/// A callback's token that nothing is known to be wrong with.
pub(crate) struct Credential {
    callback: Callback,
    audiences: Vec<String>,
    good_until: f64,
    /// The stamp, or why the signature could not be checked.
    caller: Result<HeaderValue, Failure>,
    document: Option<Arc<Resolved>>,
}

impl Credential {
    pub fn is_verified(&self) -> bool {
        self.caller.is_ok()
    }

    pub fn is_for_domain(&self, name: &str) -> bool {
        let mut names = self.audiences.iter().filter_map(|audience| name_in_did_web(before_fragment(audience)));
        names.any(|named| named.eq_ignore_ascii_case(name))
    }
}

/// Whom an `aud` names, seen from one host.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Addressee {
    Unknown,
    AnotherHost,
    ThisHost,
}

impl Gate {
    pub fn new(
        hostnames: Vec<String>,
        directory: &DirectorySettings,
        trust: TrustSettings,
        roots: &Roots,
    ) -> reqwest::Result<Self> {
        let resolver = Resolver::new(directory.clone(), roots)?;
        let trust = Trust::new(Repos::new(resolver.clone(), roots)?, trust);
        let (verifier, verified) = (Verifier::new(resolver), Cache::new(CACHE_BYTES, 1024));
        Ok(Self { verifier, trust, hostnames, verified, counts: CacheCounts::default() })
    }

    /// Makes the checks that do not depend on the host. A token that is not known yet waits for its `turn` first.
    pub async fn check<Turn: Future>(
        &self,
        callback: Callback,
        request: &HeaderMap,
        turn: impl FnOnce() -> Turn,
    ) -> Result<Arc<Credential>, Failure> {
        let text = headers::bearer_token(request)?;
        let known = self.verified.get(text).filter(|known| {
            known.callback == callback
                && unix_time() <= known.good_until
                && known.document.as_ref().is_none_or(|document| document.is_current())
        });
        self.counts.record(known.is_some());
        match known {
            Some(known) => Ok(known),
            None => Box::pin(self.check_new(callback, text, turn())).await,
        }
    }

    async fn check_new(&self, callback: Callback, text: &str, turn: impl Future) -> Result<Arc<Credential>, Failure> {
        turn.await;
        let token = Token::parse(text, callback.nsid(), unix_time()).map_err(Unverified::from)?;
        let (caller, document) = match self.verifier.verify(&token).await {
            Ok(document) => (Ok(stamp(&token.issuer)), document),
            Err(unresolved @ Unverified::Unresolved(..)) => (Err(unresolved.into()), None),
            Err(invalid) => return Err(invalid.into()),
        };
        let Token { audiences, good_until, .. } = token;
        let bytes = ENTRY_BYTES + 2 * text.len() + size_of_val(&audiences[..]);
        let credential = Arc::new(Credential { callback, audiences, good_until, caller, document });
        if credential.is_verified() {
            self.verified.insert(text.into(), credential.clone(), bytes);
        }
        Ok(credential)
    }

    /// Applies one host's policy: stamps the request, lets it by unstamped, or refuses it.
    pub fn stamp(
        &self,
        credential: &Credential,
        label: &Label,
        declared: &[Did],
        has_domain: impl Fn(&str) -> bool,
        request: &mut HeaderMap,
    ) -> Result<(), Failure> {
        let addressee =
            credential.audiences.iter().map(|audience| self.addressee(audience, label, declared, &has_domain)).max();
        let refuse = |why| {
            let audience = excerpt(&credential.audiences.join(" "));
            Err(ErrorName::AuthenticationRequired.because(format!("the token's aud, {audience}, {why}")))
        };
        match (addressee.unwrap_or(Addressee::Unknown), &credential.caller) {
            (Addressee::ThisHost, Ok(caller)) => _ = request.insert(headers::RELAY_CALLER, caller.clone()),
            (Addressee::AnotherHost, _) => return refuse("is another host"),
            // Such a host verifies for itself, and may know of audiences and directories that the relay does not.
            _ if declared.is_empty() => _ = request.remove(headers::RELAY_CALLER),
            (Addressee::Unknown, _) => return refuse("is not one that this host has declared with --audience"),
            (Addressee::ThisHost, Err(unresolved)) => return Err(unresolved.clone()),
        }
        Ok(())
    }

    fn addressee(
        &self,
        audience: &str,
        label: &Label,
        declared: &[Did],
        has_domain: impl Fn(&str) -> bool,
    ) -> Addressee {
        let did = before_fragment(audience);
        let is_this_host = if declared.iter().any(|declared| declared.as_str() == did) {
            true
        } else if did.starts_with("did:key:") {
            label.is_of(did)
        } else if let Some(named) = name_in_did_web(did).and_then(|name| self.label_in(name)) {
            named == label.as_str() || named.eq_ignore_ascii_case(label.as_str())
        } else if name_in_did_web(did).is_some_and(has_domain) {
            true
        } else {
            return Addressee::Unknown;
        };
        if is_this_host { Addressee::ThisHost } else { Addressee::AnotherHost }
    }

    /// The label in `<label>.<hostname>`.
    fn label_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        let is_label = name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("did-"));
        self.hostnames.iter().filter(|_| is_label).find_map(|own| {
            let (label, hostname) = name.split_at_checked(name.len().checked_sub(own.len())?)?;
            label.strip_suffix('.').filter(|_| hostname == own || hostname.eq_ignore_ascii_case(own))
        })
    }
}

/// Callers write a port after `:` as well as after `%3A`.
fn name_in_did_web(did: &str) -> Option<&str> {
    let authority = did.strip_prefix("did:web:")?;
    let without_digits = authority.trim_end_matches(|last: char| last.is_ascii_digit());
    let name = [":", "%3A", "%3a"].iter().find_map(|colon| without_digits.strip_suffix(colon)).unwrap_or(authority);
    Some(name.trim_end_matches('.'))
}

fn stamp(issuer: &Did) -> HeaderValue {
    HeaderValue::from_str(issuer.as_str()).expect("a DID is valid in a header")
}
