//! Fetching what strangers name: an address guard, a deadline and a size cap on every request.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::redirect;
use tokio::sync::Semaphore;
use url::Url;

use super::address::{AddressError, AddressGuard};
use crate::exchange::headers::RELAY_ERROR;
use crate::text::causes;
use crate::tls::Roots;

/// Half of the shortest time that a caller waits for its callback.
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_REDIRECTS: usize = 3;
const MAX_CONCURRENT: usize = 256;

/// Why something could not be read from the network.
#[derive(Debug, Clone, thiserror::Error)]
pub enum FetchError {
    /// It is absent, unusable, or at an address that may not be reached. Asking again will not help.
    #[error("{0}")]
    Refused(String),
    /// The server's name did not resolve. The system does not say whether that will pass.
    #[error("the server's name does not resolve")]
    NoSuchName,
    /// The server is down, slow or overloaded.
    #[error("{0}")]
    Unavailable(String),
}

/// Fetches from servers that peers name. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Fetcher {
    client: reqwest::Client,
    guard: AddressGuard,
    turns: Arc<Semaphore>,
}

impl Fetcher {
    /// A client for HTTPS at public addresses, or with `allow_private` for any HTTP server.
    pub fn new(allow_private: bool, roots: &Roots) -> Result<Self, reqwest::Error> {
        let guard = AddressGuard { allow_private };
        let redirects = redirect::Policy::custom(move |attempt| match guard.check_url(attempt.url()) {
            Err(error) => attempt.error(error),
            Ok(()) if attempt.previous().len() > MAX_REDIRECTS => attempt.stop(),
            Ok(()) => attempt.follow(),
        });
        // A proxy would resolve names out of the guard's sight. Peers choose the servers, so idle
        // connections are kept only briefly.
        let client = roots.http_client(guard).no_proxy().redirect(redirects).pool_idle_timeout(Duration::from_secs(2));
        Ok(Self { client: client.build()?, guard, turns: Arc::new(Semaphore::new(MAX_CONCURRENT)) })
    }

    /// The status and at most `max_len` bytes of body. A status that invites a retry is an error.
    pub async fn get(&self, url: Url, max_len: usize) -> Result<(StatusCode, Bytes), FetchError> {
        self.guard.check_url(&url).map_err(|error| classify(&error))?;
        let fetch = async {
            let _turn = self.turns.acquire().await;
            let response = self.client.get(url).send().await.map_err(|error| classify(&error.without_url()))?;
            let status = response.status();
            // A relay answers 404 for a server behind it that is away.
            let is_away = response.headers().contains_key(RELAY_ERROR);
            if is_away || status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
                return Err(FetchError::Unavailable(format!("the server answered {status}")));
            }
            let body = Limited::new(reqwest::Body::from(response), max_len).collect().await;
            Ok((status, body.map_err(|error| classify(&*error))?.to_bytes()))
        };
        let late = |_| FetchError::Unavailable(format!("no answer in {DEADLINE:?}"));
        tokio::time::timeout(DEADLINE, fetch).await.map_err(late)?
    }
}

/// Tells a server's own answer from the error page of a proxy in front of it.
pub(super) fn is_json(body: &[u8]) -> bool {
    serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok()
}

fn classify(error: &(dyn Error + 'static)) -> FetchError {
    for cause in std::iter::successors(Some(error), |&cause| cause.source()) {
        match cause.downcast_ref() {
            Some(AddressError::NoSuchName(_)) => return FetchError::NoSuchName,
            Some(refusal) => return FetchError::Refused(refusal.to_string()),
            None if cause.is::<LengthLimitError>() => return FetchError::Refused("the reply is too large".into()),
            None => {}
        }
    }
    FetchError::Unavailable(causes(error))
}
