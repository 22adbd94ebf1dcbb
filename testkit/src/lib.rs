//! The other parties around a relay, for tests and load tests. Everything binds and dials loopback.

pub mod cluster;
pub mod deployed;
pub mod directory;
pub mod dns;
pub mod events;
pub mod http;
pub mod listener;
pub mod numbered;
pub mod process;
pub mod served;
pub mod shim;

use std::time::Duration;

use anyhow::{Context, Result};
use keyrelay::gate::Callback;
use keyrelay::identity::{Curve, Grant, SecretKey};

const PATIENCE: Duration = Duration::from_secs(20);

/// A new key of the market's kind.
pub fn new_key() -> SecretKey {
    SecretKey::generate(Curve::Secp256k1)
}

/// A token that `key` issues as itself.
pub fn token(key: &SecretKey, audience: &str, method: &str) -> String {
    Grant { issuer: key.did_key().as_str(), audience, method, lifetime: Duration::from_secs(3600) }.sign(key)
}

/// The path of a callback.
pub fn path_of(callback: Callback) -> String {
    format!("/xrpc/{}", callback.nsid())
}

/// Waits for `work`, but not for ever.
pub async fn soon<T>(work: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(PATIENCE, work).await.context("it took too long")
}

/// Polls `check` until it holds. For states that no event announces.
pub async fn until(what: &str, check: impl AsyncFnMut() -> bool) -> Result<()> {
    poll_until(PATIENCE, Duration::from_millis(10), what, check).await
}

/// The same for a state that may be long in coming, and is polled at leisure.
pub async fn within(patience: Duration, what: &str, check: impl AsyncFnMut() -> bool) -> Result<()> {
    poll_until(patience, Duration::from_millis(200), what, check).await
}

async fn poll_until(
    patience: Duration,
    pause: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> bool,
) -> Result<()> {
    let polling = async {
        while !check().await {
            tokio::time::sleep(pause).await;
        }
    };
    tokio::time::timeout(patience, polling).await.with_context(|| format!("waiting for {what}"))
}

/// A task that ends when this is dropped.
pub struct Task<T = ()>(pub tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    /// Starts `work`.
    pub fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    /// Waits for the result.
    pub async fn join(mut self) -> Result<T> {
        Ok(soon(&mut self.0).await??)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
