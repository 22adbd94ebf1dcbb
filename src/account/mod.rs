//! Signing in to a PDS, and writing records as that account.
//!
//! A [`SignIn`] yields [`Credentials`], an [`AccountFile`] keeps them, and an [`Account`] uses and refreshes them.

mod browser;
mod credentials;
mod dpop;
mod error;
mod file;
mod handle;
mod oauth;
mod password;
mod qr;
mod sign_in;
mod transfer;
mod web;

use std::path::Path;
use std::sync::Arc;

pub use browser::BrowserSignIn;
pub use credentials::Credentials;
use credentials::{Method, Secret};
pub use error::AccountError;
pub use file::AccountFile;
use file::LOCK_PATIENCE;
use http::StatusCode;
use parking_lot::Mutex;
pub use qr::{QR_SERVICE, QrSignIn, qr_client_id};
use serde_json::{Value, json};
pub use sign_in::{AccountName, Home, SignIn};
use tokio::sync::Semaphore;
use tokio::time::timeout;
pub use transfer::Transfer;
use web::{Reply, Web};

use crate::atproto::Record;
use crate::identity::{Did, StrongRef};
use crate::tls::Roots;

const POST: &http::Method = &http::Method::POST;

/// A signed-in account. Cloning is cheap, and any number of tasks and processes may use one file at once.
#[derive(Debug, Clone)]
pub struct Account(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    did: Did,
    file: AccountFile,
    web: Web,
    current: Mutex<Arc<Credentials>>,
    /// The access token last seen in the file. If the file has another, some other process wrote it.
    stored: Mutex<Secret>,
    /// Tasks take turns here, so that only one of them waits for the file's lock.
    refreshing: Semaphore,
}

impl Account {
    /// The account in a file that `keyrelay login` wrote. Nothing is sent yet.
    pub fn open(path: &Path, roots: &Roots) -> Result<Self, AccountError> {
        let file = AccountFile::at(path);
        let credentials = file.read()?;
        let (did, web) = (credentials.did.clone(), Web::new(credentials.allow_private_addresses, roots)?);
        let (stored, current) = (Mutex::new(credentials.tokens.access.clone()), Mutex::new(Arc::new(credentials)));
        Ok(Self(Arc::new(Shared { did, file, web, current, stored, refreshing: Semaphore::new(1) })))
    }

    /// The account's DID, which names its repo.
    pub fn did(&self) -> &Did {
        &self.0.did
    }

    /// The current version of one of the account's own records, if there is one.
    pub async fn get_record(&self, collection: &str, rkey: &str) -> Result<Option<Record>, AccountError> {
        let mut url = web::xrpc(&self.0.current.lock().pds, "com.atproto.repo.getRecord");
        url.query_pairs_mut().extend_pairs([("repo", self.did().as_str()), ("collection", collection), ("rkey", rkey)]);
        let reply = self.0.web.send(self.0.web.get(&url)).await?;
        if reply.status == StatusCode::NOT_FOUND || reply.error_name() == "RecordNotFound" {
            return Ok(None);
        }
        reply.accepted(&[])?.json().map(Some)
    }

    /// Makes or replaces a record.
    pub async fn put_record(&self, collection: &str, rkey: &str, record: &Value) -> Result<StrongRef, AccountError> {
        let input = json!({"repo": self.did(), "collection": collection, "rkey": rkey, "record": record});
        self.call(POST, "com.atproto.repo.putRecord", &input).await?.json()
    }

    /// Deletes a record. One that is not there is no error.
    pub async fn delete_record(&self, collection: &str, rkey: &str) -> Result<(), AccountError> {
        let input = json!({"repo": self.did(), "collection": collection, "rkey": rkey});
        self.call(POST, "com.atproto.repo.deleteRecord", &input).await.map(drop)
    }

    /// A service-auth token that the account issues, through its PDS.
    pub async fn service_token(&self, audience: &str, method: &str) -> Result<String, AccountError> {
        #[derive(serde::Deserialize)]
        struct Output {
            token: String,
        }
        let input = json!({"aud": audience, "lxm": method});
        Ok(self.call(&http::Method::GET, "com.atproto.server.getServiceAuth", &input).await?.json::<Output>()?.token)
    }

    async fn call(&self, verb: &http::Method, method: &str, input: &Value) -> Result<Reply, AccountError> {
        let mut credentials = self.0.current.lock().clone();
        if credentials.tokens.are_due() {
            credentials = self.replace(credentials).await?;
        }
        let mut reply = self.send(&credentials, verb, method, input).await?;
        // Bluesky's PDS says that a password session's token has expired with a 400.
        if reply.status == StatusCode::UNAUTHORIZED || reply.error_name() == "ExpiredToken" {
            credentials = self.replace(credentials).await?;
            reply = self.send(&credentials, verb, method, input).await?;
        }
        reply.accepted(&[credentials.tokens.access.reveal()])
    }

    async fn send(
        &self,
        credentials: &Credentials,
        verb: &http::Method,
        method: &str,
        input: &Value,
    ) -> Result<Reply, AccountError> {
        let (web, token) = (&self.0.web, credentials.tokens.access.reveal());
        let mut url = web::xrpc(&credentials.pds, method);
        if verb != POST {
            url.query_pairs_mut().extend_pairs(
                input.as_object().into_iter().flatten().filter_map(|(name, it)| Some((name, it.as_str()?))),
            );
        }
        let request = || if verb == POST { web.post_json(&url, input) } else { web.get(&url) };
        match &credentials.method {
            Method::Password => web.send(request().bearer_auth(token)).await,
            Method::OAuth(client) => client.dpop_key.send(web, verb, &url, Some(token), request).await,
        }
    }

    /// The credentials that follow `outdated`.
    async fn replace(&self, outdated: Arc<Credentials>) -> Result<Arc<Credentials>, AccountError> {
        // A refresh token works once, so a caller that gives up must not stop its successor from being saved.
        let shared = self.0.clone();
        let task = tokio::spawn(async move { shared.replace(&outdated).await });
        task.await.map_err(|_| AccountError::Interrupted)?
    }
}

impl Shared {
    async fn replace(&self, outdated: &Arc<Credentials>) -> Result<Arc<Credentials>, AccountError> {
        let _turn = timeout(LOCK_PATIENCE, self.refreshing.acquire()).await.map_err(|_| self.file.busy())?;
        let mut current = self.current.lock().clone();
        if !Arc::ptr_eq(&current, outdated) {
            return Ok(current);
        }
        let lock = self.file.lock().await?;
        let stored = self.file.read()?;
        if stored.did != self.did {
            return Err(self.file.unusable(format!("it now holds the login of {}", stored.did)));
        }
        if self.note_stored(&stored) {
            current = self.adopt(stored);
            if !current.tokens.are_due() {
                return Ok(current);
            }
        }
        // Adopted first: if the disk is full, this process still has the only good tokens.
        let refreshed = self.adopt(current.refreshed(&self.web).await?);
        self.file.write(&refreshed, &lock)?;
        self.note_stored(&refreshed);
        Ok(refreshed)
    }

    fn adopt(&self, credentials: Credentials) -> Arc<Credentials> {
        let credentials = Arc::new(credentials);
        *self.current.lock() = credentials.clone();
        credentials
    }

    /// Remembers what the file holds, and says whether that is news.
    fn note_stored(&self, credentials: &Credentials) -> bool {
        let access = &credentials.tokens.access;
        std::mem::replace(&mut *self.stored.lock(), access.clone()) != *access
    }
}
