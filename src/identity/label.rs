//! The DNS label under which a host is reached.

use std::borrow::Borrow;
use std::fmt;

/// A DID in lower case with `-` for each `:`. Clients compute it themselves, so the rule cannot change.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Label(Box<str>);

impl Label {
    /// The label of `did`.
    pub fn of(did: &str) -> Self {
        Self(did.bytes().map(to_label_byte).map(char::from).collect())
    }

    /// `text` as a label, if some host could have it.
    pub fn parse(text: &str) -> Option<Self> {
        let is_made_of = |id: &str, len, digits: std::ops::RangeInclusive<u8>| {
            id.len() == len && id.bytes().all(|byte| byte.is_ascii_lowercase() || digits.contains(&byte))
        };
        let is_label = match text.split_at_checked(8)? {
            ("did-key-", key) => {
                is_made_of(key, 49, b'1'..=b'9') && (key.starts_with("zq3s") || key.starts_with("zdna"))
            }
            ("did-plc-", id) => is_made_of(id, 24, b'2'..=b'7'),
            ("did-web-", name) => name.contains('.') && text.len() <= 200 && text.split('.').all(super::is_dns_label),
            _ => false,
        };
        is_label.then(|| Self(text.into()))
    }

    /// The label of a did:plc or did:web, if DNS can carry it and no other repo can have it.
    pub fn of_repo(did: &str) -> Option<Self> {
        let id = did.strip_prefix("did:plc:").or_else(|| did.strip_prefix("did:web:"))?;
        Self::parse(Self::of(did).as_str()).filter(|label| label.as_str().ends_with(id))
    }

    /// Whether this is the label of `did`.
    pub fn is_of(&self, did: &str) -> bool {
        did.bytes().map(to_label_byte).eq(self.0.bytes())
    }

    /// The label as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The host's `did:web` on the relay named `hostname`. It never carries a port.
    pub fn did_web(&self, hostname: &str) -> String {
        format!("did:web:{self}.{hostname}")
    }
}

fn to_label_byte(byte: u8) -> u8 {
    if byte == b':' { b'-' } else { byte.to_ascii_lowercase() }
}

impl Borrow<str> for Label {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
