//! References to records.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Did, Nsid, SyntaxError};

/// `at://<DID>/<collection>/<record key>`. A handle is not accepted, since it can come to name another repo.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AtUri {
    repo: Did,
    collection: Nsid,
    rkey: Box<str>,
}

const NOT_AT_URI: SyntaxError =
    SyntaxError { expected: "a record's at-uri, such as at://did:plc:…/com.example.record/key" };

impl AtUri {
    /// The record with this key in a repo's collection.
    pub fn new(repo: &Did, collection: &str, rkey: &str) -> Result<Self, SyntaxError> {
        let is_rkey = (1..=512).contains(&rkey.len())
            && !matches!(rkey, "." | "..")
            && rkey.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:~".contains(&byte));
        if is_rkey {
            Ok(Self { repo: repo.clone(), collection: collection.parse()?, rkey: rkey.into() })
        } else {
            Err(NOT_AT_URI)
        }
    }

    /// The repo that holds the record, which is the only authority for it.
    pub fn repo(&self) -> &Did {
        &self.repo
    }

    /// The NSID of the record's collection.
    pub fn collection(&self) -> &str {
        self.collection.as_str()
    }

    /// The record's key.
    pub fn rkey(&self) -> &str {
        &self.rkey
    }
}

impl FromStr for AtUri {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        match text.strip_prefix("at://").ok_or(NOT_AT_URI)?.splitn(3, '/').collect::<Vec<_>>()[..] {
            [repo, collection, rkey] => {
                repo.parse().and_then(|repo| Self::new(&repo, collection, rkey)).or(Err(NOT_AT_URI))
            }
            _ => Err(NOT_AT_URI),
        }
    }
}

impl TryFrom<String> for AtUri {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        text.parse()
    }
}

impl From<AtUri> for String {
    fn from(uri: AtUri) -> Self {
        uri.to_string()
    }
}

impl fmt::Display for AtUri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "at://{}/{}/{}", self.repo, self.collection, self.rkey)
    }
}

/// One version of a record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "$type", rename = "com.atproto.repo.strongRef")]
pub struct StrongRef {
    /// The record.
    pub uri: AtUri,
    /// Its record CID.
    pub cid: String,
}

impl StrongRef {
    /// `value` as a reference, if it has a record's `uri` and a `cid` that is not empty.
    pub fn of(value: &Value) -> Option<Self> {
        Self::deserialize(value).ok().filter(|reference| !reference.cid.is_empty())
    }
}
