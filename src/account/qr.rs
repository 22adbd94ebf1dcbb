//! Signing in on a phone, whose login the market's QR service then hands to this machine's key.

use std::time::Duration;

use base64::Engine;
use http::StatusCode;
use tracing::warn;
use url::{Url, form_urlencoded};

use super::web::{self, Reply};
use super::{AccountError, Credentials, SignIn, Transfer};
use crate::identity::{BASE64_URL, Grant, SecretKey};

/// The market's QR service.
pub const QR_SERVICE: &str = "https://qr.fedfork.com";
const METHOD: &str = "com.fedfork.atprotoOauthQR";
const POLL_PAUSE: Duration = Duration::from_secs(3);
const TOKEN_LIFE: Duration = Duration::from_secs(60);

/// The OAuth client that a QR service's logins are issued to.
pub fn qr_client_id(service: &Url) -> String {
    web::at(service, "/oauth-client-metadata.json").into()
}

/// A sign-in that waits for the user to open [`url`](Self::url) on another device.
pub struct QrSignIn<'a> {
    sign_in: &'a SignIn,
    service: Url,
    key: SecretKey,
    nonce: String,
}

impl SignIn {
    /// Starts a transfer from `service` to the holder of `key`.
    pub fn by_qr(&self, service: Url, key: SecretKey) -> Result<QrSignIn<'_>, AccountError> {
        self.web.check(&service)?;
        Ok(QrSignIn { sign_in: self, service, key, nonce: BASE64_URL.encode(rand::random::<[u8; 24]>()) })
    }
}

impl QrSignIn<'_> {
    /// What the QR code holds.
    pub fn url(&self) -> String {
        let mut fragment = form_urlencoded::Serializer::new(String::new());
        fragment.append_pair("oauth", self.key.did_key().as_str()).append_pair("n", &self.nonce);
        format!("{}/#{}", web::origin(&self.service), fragment.finish())
    }

    /// Waits for the login, for at most `patience`, and takes it over.
    pub async fn finish(self, patience: Duration) -> Result<Credentials, AccountError> {
        let reply =
            tokio::time::timeout(patience, self.poll()).await.map_err(|_| AccountError::Abandoned(patience))??;
        let login: Transfer = reply.json()?;
        if login.verified_did.as_ref() != Some(&login.user_did) {
            return Err(reply.bad(format!("it has not verified that the login is that of {}", login.user_did)));
        }
        self.sign_in.take_over(login, qr_client_id(&self.service)).await
    }

    async fn poll(&self) -> Result<Reply, AccountError> {
        loop {
            match self.ask().await {
                Err(AccountError::Refused { status: StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED, .. }) => {}
                // The user may be halfway through, and should not have to scan again.
                Err(error) if error.may_pass() => warn!("{error}; asking again"),
                other => return other,
            }
            tokio::time::sleep(POLL_PAUSE).await;
        }
    }

    async fn ask(&self) -> Result<Reply, AccountError> {
        let (web, issuer) = (&self.sign_in.web, self.key.did_key().as_str());
        let mut url = web::xrpc(&self.service, METHOD);
        url.query_pairs_mut().append_pair("cliDid", issuer);
        let audience = format!("did:web:{}", &self.service[url::Position::BeforeHost..url::Position::AfterPort]);
        let token = Grant { issuer, audience: &audience, method: METHOD, lifetime: TOKEN_LIFE }.sign(&self.key);
        let request = web.get(&url).bearer_auth(token).header("x-oauth-qr-nonce", &self.nonce);
        web.send(request).await?.accepted(&[&self.nonce])
    }
}
