//! One walk through the records, and its account of what it found.

use serde_json::Value;

use super::{Denial, Standing, TrustSettings};
use crate::atproto::{Record, Repos};
use crate::identity::{AtUri, Did, DidKey, StrongRef};

pub struct Inquiry<'a> {
    pub repos: Repos,
    pub settings: &'a TrustSettings,
    pub steps: Vec<String>,
    /// A read that fails ends the walk, even where a record that says no would let it go on.
    pub has_failed_read: bool,
}

pub fn refused<T>(reason: impl Into<String>) -> Result<T, Denial> {
    Err(Denial::Refused(reason.into()))
}

/// A member as text without surrounding space; empty if it is anything else.
pub fn trimmed<'v>(record: &'v Value, name: &str) -> &'v str {
    record[name].as_str().unwrap_or_default().trim()
}

impl<'a> Inquiry<'a> {
    pub fn new(repos: Repos, settings: &'a TrustSettings) -> Self {
        Self { repos, settings, steps: Vec::new(), has_failed_read: false }
    }

    /// Walks up from `repo` until it comes to an operator.
    pub async fn standing(&mut self, repo: &Did, key: Option<&DidKey>) -> Result<Standing, Denial> {
        if let Some(key) = key {
            self.check_binding(repo, key).await?;
        }
        let operators = &self.settings.operator;
        let (mut path, mut subject, mut expires_at) = (Vec::new(), repo.clone(), None);
        while !operators.contains(&subject) && (path.is_empty() || !operators.is_empty()) {
            if path.contains(&subject) {
                return refused(format!("the associations of {subject} lead in a circle"));
            } else if path.len() > self.settings.max_guest_depth.into() {
                return refused(format!("no operator of this relay is within {} associations of {repo}", path.len()));
            }
            let (authority, expiry) = self.authority_of(&subject).await?;
            expires_at = expires_at.into_iter().chain(expiry).min();
            path.push(std::mem::replace(&mut subject, authority));
        }
        Ok(Standing { operator: subject, expires_at, as_of: self.repos.as_of() })
    }

    pub async fn read(
        &mut self,
        what: &str,
        repo: &Did,
        collection: &str,
        rkey: &str,
    ) -> Result<Option<Record>, Denial> {
        // A DID can hold characters that no record key may, and then there is no such record.
        let Ok(uri) = AtUri::new(repo, collection, rkey) else { return Ok(None) };
        let record = self.repos.get(&uri).await;
        self.has_failed_read |= record.is_err();
        let record = record.map_err(|error| Denial::unreadable(format_args!("the {what} in {repo}"), error))?;
        self.steps.push(format!("{} {what}: {uri}", if record.is_some() { "found" } else { "no" }));
        Ok(record)
    }

    /// The current record, which must still be the version that `reference` names.
    pub async fn read_pinned(&mut self, what: &str, reference: &StrongRef) -> Result<Value, Denial> {
        let uri = &reference.uri;
        match self.read(what, uri.repo(), uri.collection(), uri.rkey()).await? {
            Some(record) if record.cid == reference.cid => Ok(record.value),
            Some(_) => refused(format!("the {what} has been edited: {uri}")),
            None => refused(format!("the {what} has been deleted: {uri}")),
        }
    }
}
