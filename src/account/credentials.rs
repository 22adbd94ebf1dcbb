//! What a sign-in yields.

use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use super::web::Web;
use super::{AccountError, oauth, password};
use crate::identity::{Did, unix_time};

/// How long before its expiry an access token is replaced, in seconds.
const REFRESH_MARGIN: u64 = 30;

/// The means to act as an account. `Debug` shows no secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    pub(super) did: Did,
    pub(super) pds: Url,
    pub(super) allow_private_addresses: bool,
    pub(super) tokens: Tokens,
    pub(super) method: Method,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Tokens {
    pub access: Secret,
    pub refresh: Secret,
    /// Of the access token, in seconds since 1970.
    pub expires_at: Option<u64>,
    /// What an OAuth server's token response granted.
    pub scope: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Method {
    Password,
    OAuth(Box<oauth::Client>),
}

impl Credentials {
    /// The account.
    pub fn did(&self) -> &Did {
        &self.did
    }

    /// The OAuth scopes that were granted, with spaces between. A password session has none.
    pub fn scope(&self) -> Option<&str> {
        self.tokens.scope.as_deref()
    }

    /// Spends the refresh token.
    pub(super) async fn refreshed(&self, web: &Web) -> Result<Self, AccountError> {
        let tokens = match &self.method {
            Method::Password => password::refresh(web, self).await?,
            Method::OAuth(client) => client.refresh(web, &self.did, &self.tokens.refresh).await?,
        };
        Ok(Self { tokens, ..self.clone() })
    }
}

impl Tokens {
    pub fn are_due(&self) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= unix_time() as u64 + REFRESH_MARGIN)
    }
}

/// Fails unless the account that signed in is the one that was named.
pub(super) fn expect_account(expected: &Did, actual: &Did) -> Result<(), AccountError> {
    if expected == actual {
        return Ok(());
    }
    Err(AccountError::WrongAccount { expected: expected.clone(), actual: actual.clone() })
}

/// A token, which `Debug` does not show.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Secret(String);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("***")
    }
}
