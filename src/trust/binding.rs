//! Whether a repo vouches for a key: by its own DID document or its own signer binding, and by nothing else.

use super::inquiry::{Inquiry, refused};
use super::{Denial, collection, rkey};
use crate::identity::attestation::Signature;
use crate::identity::{Did, DidKey};

impl Inquiry<'_> {
    pub async fn check_binding(&mut self, repo: &Did, key: &DidKey) -> Result<(), Denial> {
        // A did:key is its own document, and has no records.
        if repo.is_key() {
            return if repo.as_str() == key.as_str() {
                Ok(())
            } else {
                refused("a did:key vouches for no key but itself")
            };
        }
        let resolved = self.repos.document(repo).await.map_err(|error| Denial::unreadable(repo, error))?;
        if resolved.document.lists(key) {
            self.steps.push(format!("found the key in the DID document of {repo}"));
            return Ok(());
        }
        let binding = self.read("signer binding", repo, collection::KEYS, &rkey::signer_binding(repo, key)).await?;
        match binding.map(|record| record.value) {
            Some(record) if record["keyId"] == key.as_str() && record["challenge"] == repo.as_str() => Ok(()),
            Some(_) => refused(format!("the signer binding in {repo} names another key or repo")),
            None => refused(format!("{repo} does not bind the key {key}")),
        }
    }

    /// The first of `signatures` whose key is bound. Not knowing about one key outweighs a "no" about another.
    pub async fn bound_signature(&mut self, repo: &Did, signatures: &[Signature]) -> Result<Signature, Denial> {
        let mut denial = Denial::Refused("the record has no signature".into());
        for signature in signatures {
            match self.check_binding(repo, &signature.key).await {
                Ok(()) => return Ok(signature.clone()),
                Err(latest) if matches!(denial, Denial::Refused(_)) => denial = latest,
                Err(_) => {}
            }
        }
        Err(denial)
    }
}
