//! AT Protocol identifiers that are known to be well formed.

/// Text that is not the kind of identifier that was asked for.
#[derive(Debug, Clone, thiserror::Error)]
#[error("not {expected}")]
pub struct SyntaxError {
    pub(super) expected: &'static str,
}

/// Declares a string type that can only be built by passing `$check`.
macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident, $check:ident, $expected:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Box<str>);

        impl $name {
            /// The identifier as it was written.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = SyntaxError;

            fn try_from(text: String) -> Result<Self, SyntaxError> {
                if $check(&text) { Ok(Self(text.into())) } else { Err(SyntaxError { expected: $expected }) }
            }
        }

        impl std::str::FromStr for $name {
            type Err = SyntaxError;

            fn from_str(text: &str) -> Result<Self, SyntaxError> {
                text.to_owned().try_into()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(&self.0)
            }
        }
    };
}

identifier!(
    /// A decentralised identifier of any method, with no fragment.
    Did, is_did, "a DID, such as did:plc:… or did:key:…"
);
identifier!(
    /// The name of an XRPC method or a record collection.
    Nsid, is_nsid, "an NSID, such as com.example.doThing"
);

/// The part of a DID URL, such as a token's `aud`, before any `#`.
pub(crate) fn before_fragment(text: &str) -> &str {
    text.split_once('#').map_or(text, |(did, _)| did)
}

impl Did {
    /// The DID in `did` or `did#fragment`.
    pub fn without_fragment(text: &str) -> Result<Self, SyntaxError> {
        before_fragment(text).parse()
    }

    /// Whether it is a did:key, which has no document or repo.
    pub fn is_key(&self) -> bool {
        self.0.starts_with("did:key:")
    }

    /// The method and what follows it: `("web", "example.com")` for `did:web:example.com`.
    pub fn method_and_id(&self) -> (&str, &str) {
        split_did(&self.0).unwrap_or_default()
    }
}

impl From<&super::DidKey> for Did {
    fn from(key: &super::DidKey) -> Self {
        Self(key.as_str().into())
    }
}

fn split_did(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("did:")?.split_once(':')
}

fn is_did(text: &str) -> bool {
    let Some((method, id)) = split_did(text) else { return false };
    text.len() <= 2048
        && is_made_of(method, |byte| byte.is_ascii_lowercase())
        && is_made_of(id, |byte| byte.is_ascii_alphanumeric() || b"._:%-".contains(&byte))
        && !id.ends_with([':', '%'])
}

fn is_nsid(text: &str) -> bool {
    let Some((authority, name)) = text.rsplit_once('.') else { return false };
    let starts_with_letter = |part: &str| part.starts_with(|first: char| first.is_ascii_alphabetic());
    text.len() <= 317
        && authority.contains('.')
        && starts_with_letter(authority)
        && authority.split('.').all(is_dns_label)
        && starts_with_letter(name)
        && is_dns_label(name)
        && !name.contains('-')
}

/// Whether `text` can stand between two dots of a host name (RFC 1123 section 2.1).
pub(crate) fn is_dns_label(text: &str) -> bool {
    text.len() <= 63
        && is_made_of(text, |byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn is_made_of(text: &str, allowed: impl Fn(u8) -> bool) -> bool {
    !text.is_empty() && text.bytes().all(allowed)
}
