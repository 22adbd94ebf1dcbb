//! Finding the key of a token's issuer, and checking the signature against it.

use std::sync::Arc;

use crate::atproto::{FetchError, Resolved, Resolver};
use crate::cache::Cache;
use crate::exchange::{ErrorName, Failure};
use crate::identity::{Did, DidKey, DidKeyError, Token, TokenError};
use crate::text::excerpt;

const KEY_CACHE_BYTES: u64 = 16 << 20;
const KEY_BYTES: usize = 512;

/// Why a token did not verify.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unverified {
    #[error(transparent)]
    Invalid(#[from] TokenError),
    #[error("the token's issuer is {0}")]
    BadKey(#[from] DidKeyError),
    #[error("the token's issuer, {}, does not resolve: {}", excerpt(.0.as_str()), .1)]
    Unresolved(Did, FetchError),
}

impl From<Unverified> for Failure {
    fn from(error: Unverified) -> Self {
        let name = match error {
            Unverified::Unresolved(_, FetchError::Unavailable(_)) => ErrorName::IdentityUnavailable,
            _ => ErrorName::AuthenticationRequired,
        };
        name.because(error.to_string())
    }
}

pub(crate) struct Verifier {
    pub resolver: Resolver,
    /// Decompressing a point costs a fifth of a signature check.
    keys: Cache<Box<str>, DidKey>,
}

impl Verifier {
    pub fn new(resolver: Resolver) -> Self {
        Self { resolver, keys: Cache::new(KEY_CACHE_BYTES, KEY_BYTES) }
    }

    pub fn parse_key(&self, did: &str) -> Result<DidKey, DidKeyError> {
        if let Some(key) = self.keys.get(did) {
            return Ok(key);
        }
        let key: DidKey = did.parse()?;
        self.keys.insert(did.into(), key.clone(), KEY_BYTES);
        Ok(key)
    }

    /// Checks the signature. Returns the document that the verdict rests on; a did:key has none.
    pub async fn verify(&self, token: &Token<'_>) -> Result<Option<Arc<Resolved>>, Unverified> {
        let issuer = &token.issuer;
        if issuer.is_key() {
            let is_signed = token.is_signed_by(&self.parse_key(issuer.as_str())?);
            return if is_signed { Ok(None) } else { Err(TokenError::BadSignature.into()) };
        }
        let signed =
            |resolved: &Arc<Resolved>| resolved.document.signing_key().is_some_and(|key| token.is_signed_by(key));
        let known = self.resolver.resolve(issuer).await.map_err(|why| Unverified::Unresolved(issuer.clone(), why))?;
        if signed(&known) {
            return Ok(Some(known));
        }
        // The issuer may have changed its key since.
        match self.resolver.refetch(issuer, &known).await {
            Some(latest) if signed(&latest) => Ok(Some(latest)),
            _ => Err(TokenError::BadSignature.into()),
        }
    }
}
