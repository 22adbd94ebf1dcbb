//! Sessions that start with an app password.

use base64::Engine;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::credentials::{Credentials, Method, Secret, Tokens, expect_account};
use super::web::{self, Reply, Web};
use super::{AccountError, Home, SignIn};
use crate::identity::{BASE64_URL, Did};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Session {
    did: Did,
    access_jwt: Secret,
    refresh_jwt: Secret,
}

impl SignIn {
    /// Signs in with an app password, which is sent to the account's PDS once and not kept.
    pub async fn with_password(&self, home: &Home, password: &str) -> Result<Credentials, AccountError> {
        let url = web::xrpc(&home.pds, "com.atproto.server.createSession");
        let request = self.web.post_json(&url, &json!({"identifier": home.did, "password": password}));
        let reply = self.web.send(request).await?.accepted(&[password])?;
        Ok(self.credentials(home, tokens(&home.did, &reply)?, Method::Password))
    }
}

pub(super) async fn refresh(web: &Web, credentials: &Credentials) -> Result<Tokens, AccountError> {
    let url = web::xrpc(&credentials.pds, "com.atproto.server.refreshSession");
    let token = credentials.tokens.refresh.reveal();
    let reply = web.send(web.post(&url).bearer_auth(token)).await?;
    if reply.status == StatusCode::UNAUTHORIZED || matches!(&*reply.error_name(), "ExpiredToken" | "InvalidToken") {
        return Err(AccountError::Ended(reply.reason(&[token])));
    }
    tokens(&credentials.did, &reply.accepted(&[token])?)
}

fn tokens(did: &Did, reply: &Reply) -> Result<Tokens, AccountError> {
    let session: Session = reply.json()?;
    expect_account(did, &session.did)?;
    let expires_at = expiry(session.access_jwt.reveal());
    Ok(Tokens { access: session.access_jwt, refresh: session.refresh_jwt, expires_at, scope: None })
}

/// Only a hint: a token that cannot be read is replaced when the PDS refuses it.
fn expiry(jwt: &str) -> Option<u64> {
    let claims = BASE64_URL.decode(jwt.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?.get("exp")?.as_u64()
}
