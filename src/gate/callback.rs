//! The market's four procedures, and the paths that lead to them.

use std::borrow::Cow;

use http::Method;
use strum::VariantArray;

use crate::exchange::{ErrorName, Failure, Request};

/// The id, in a DID document, of the service that takes `submitRfp`, `submitBid` and `submitAccept`.
pub const MARKET_SERVICE: &str = "pdr_temp_market";
/// The id of the service that takes `submitEvent`.
pub const EVENT_SERVICE: &str = "pdr_temp_compute_event";

const NAMESPACE: &str = "com.publicdomainrelay.temp.market.";
/// A chain of proxies may each decode a path once.
const MAX_DECODINGS: usize = 3;

/// A procedure whose token the gate checks. As text it is the short name, such as `submitBid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::VariantArray, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "camelCase")]
pub enum Callback {
    /// A requester asks a bidder for a bid.
    SubmitRfp,
    /// A bidder offers compute.
    SubmitBid,
    /// A requester takes a bid.
    SubmitAccept,
    /// Either party reports on a running contract.
    SubmitEvent,
}

impl Callback {
    /// The procedure's full name.
    pub fn nsid(self) -> &'static str {
        match self {
            Self::SubmitRfp => "com.publicdomainrelay.temp.market.submitRfp",
            Self::SubmitBid => "com.publicdomainrelay.temp.market.submitBid",
            Self::SubmitAccept => "com.publicdomainrelay.temp.market.submitAccept",
            Self::SubmitEvent => "com.publicdomainrelay.temp.market.submitEvent",
        }
    }

    /// The callback whose token `request` must carry. A browser sends none with its preflight.
    pub(crate) fn of(request: &Request) -> Result<Option<Self>, Failure> {
        if request.method() == Method::OPTIONS { Ok(None) } else { Self::at_path(request.uri().path()) }
    }

    /// The callback that some server might take `path` for, whatever it does about case, percent-encoding,
    /// prefixes, parameters, and stray dots or slashes.
    ///
    /// A path that goes on past a callback's name is refused: servers would disagree on what it calls.
    fn at_path(path: &str) -> Result<Option<Self>, Failure> {
        if let Some(Ok(callback)) =
            path.strip_prefix("/xrpc/").and_then(|it| it.strip_prefix(NAMESPACE)).map(str::parse)
        {
            return Ok(Some(callback));
        }
        let mut decoded = Cow::Borrowed(path.as_bytes());
        for _ in 0..MAX_DECODINGS {
            if let Cow::Owned(once_more) = percent_encoding::percent_decode(&decoded).into() {
                decoded = Cow::Owned(once_more);
            }
        }
        let segments = decoded.split(|byte| matches!(byte, b'/' | b'\\')).map(segment_name);
        let mut segments = segments.skip_while(|name| !name.eq_ignore_ascii_case(b"xrpc"));
        let named = |name: &[u8]| Self::VARIANTS.iter().find(|it| it.nsid().as_bytes().eq_ignore_ascii_case(name));
        let callback = segments.find_map(named).copied();
        if callback.is_some() && segments.any(|name| !matches!(name, b"" | b".")) {
            return Err(ErrorName::AuthenticationRequired.because("a callback's path must end with its NSID"));
        }
        Ok(callback)
    }
}

/// A path segment without what some servers cut off its end.
fn segment_name(segment: &[u8]) -> &[u8] {
    segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default().trim_ascii()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(template: &str) -> Result<Option<Callback>, Failure> {
        Callback::at_path(&template.replace('@', NAMESPACE))
    }

    #[test]
    fn every_spelling_of_a_callback_is_gated() {
        for path in [
            "/xrpc/@submitBid",
            "/XRPC/@SUBMITBID/",
            "//xrpc//@submit%42id",
            "/xrpc%2F@submit%2542id",
            "/a/../xrpc/./b/%2e%2e/@submitBid/.",
            "/prefix/xrpc\\@submitBid;v=1",
            "/xrpc/@submitBid%20",
            "/xrpc/@submitBid%00.txt",
        ] {
            assert_eq!(at(path).unwrap(), Some(Callback::SubmitBid), "{path}");
        }
    }

    #[test]
    fn other_paths_are_not() {
        for path in ["/", "*", "/xrpc/@submitBids", "/docs/@submitBid", "/xrpc/com.example.submitBid"] {
            assert_eq!(at(path).unwrap(), None, "{path}");
        }
    }

    #[test]
    fn a_token_for_one_callback_cannot_stamp_a_path_that_leads_elsewhere() {
        assert!(at("/xrpc/@submitBid/../@submitAccept").is_err());
        assert!(at("/xrpc/@submitBid/../../admin").is_err());
    }
}
