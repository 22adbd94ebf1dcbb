//! Taking over an OAuth login that another program made.

use std::path::Path;

use serde::Deserialize;

use super::credentials::{Method, Secret};
use super::dpop::DpopKey;
use super::error::{AccountError, json_fault};
use super::oauth::{Client, Server};
use super::{AccountName, Credentials, SignIn};
use crate::files;
use crate::identity::Did;

/// An OAuth login as the QR service sends it and market clients store it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transfer {
    pub(super) user_did: Did,
    pub(super) verified_did: Option<Did>,
    refresh_jwt: Secret,
    dpop_private_jwk: DpopKey,
}

impl Transfer {
    /// The login in a file.
    pub fn read(path: &Path) -> Result<Self, AccountError> {
        let parsed = serde_json::from_str(&files::read_text(path)?);
        parsed.map_err(|error| AccountError::Unusable(path.into(), json_fault(&error)))
    }
}

impl SignIn {
    /// Spends the login's refresh token, so the copy that it came from stops working. `client_id` is the OAuth client
    /// that it was issued to.
    ///
    /// The PDS is the one in the DID's document and the scopes are the token response's, whatever the login says.
    pub async fn take_over(&self, login: Transfer, client_id: String) -> Result<Credentials, AccountError> {
        let home = self.locate(&AccountName::Did(login.user_did)).await?;
        let token_endpoint = Server::of(&home.pds, &self.web).await?.token_endpoint;
        let client = Client { client_id, token_endpoint, dpop_key: login.dpop_private_jwk };
        let tokens = client.refresh(&self.web, &home.did, &login.refresh_jwt).await?;
        Ok(self.credentials(&home, tokens, Method::OAuth(Box::new(client))))
    }
}
