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
        let key = text.strip_prefix("did-key-")?;
        let is_key = key.len() == 49
            && (key.starts_with("zq3s") || key.starts_with("zdna"))
            && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'1'..=b'9'));
        is_key.then(|| Self(text.into()))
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
