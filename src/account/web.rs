//! Requests that carry secrets: the address guard, a deadline, a size cap, and no redirects.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::error::{AccountError, json_fault};
use crate::atproto::{AddressError, AddressGuard};
use crate::text::{causes, excerpt};
use crate::tls::Roots;

const DEADLINE: Duration = Duration::from_secs(15);
const MAX_REPLY_LEN: usize = 256 * 1024;

/// The URL of a method on a server.
pub fn xrpc(server: &Url, method: &str) -> Url {
    at(server, &format!("/xrpc/{method}"))
}

/// The URL of a path on a server.
pub fn at(server: &Url, path: &str) -> Url {
    let mut url = server.clone();
    url.set_path(path);
    url
}

pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

#[derive(Debug, Clone)]
pub struct Web {
    client: reqwest::Client,
    guard: AddressGuard,
}

impl Web {
    pub fn new(allow_private: bool, roots: &Roots) -> Result<Self, AccountError> {
        let guard = AddressGuard { allow_private };
        let client = roots.http_client(guard).no_proxy().redirect(reqwest::redirect::Policy::none());
        Ok(Self { client: client.timeout(DEADLINE).build()?, guard })
    }

    pub fn allows_private(&self) -> bool {
        self.guard.allow_private
    }

    pub fn get(&self, url: &Url) -> RequestBuilder {
        self.client.get(url.clone())
    }

    pub fn post(&self, url: &Url) -> RequestBuilder {
        self.client.post(url.clone())
    }

    pub fn post_json(&self, url: &Url, input: &Value) -> RequestBuilder {
        self.post(url).json(input)
    }

    pub async fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<T, AccountError> {
        self.send(self.get(url)).await?.accepted(&[])?.json()
    }

    /// Fails unless the URL is one that may be reached.
    pub fn check(&self, url: &Url) -> Result<(), AccountError> {
        self.guard.check_url(url).map_err(|error| unreachable(url, &error))
    }

    /// The reply, whatever its status.
    pub async fn send(&self, request: RequestBuilder) -> Result<Reply, AccountError> {
        let request = request.build().map_err(reqwest::Error::without_url)?;
        let url = request.url().clone();
        self.check(&url)?;
        let response = self.client.execute(request).await.map_err(|error| unreachable(&url, &error.without_url()))?;
        let (head, body) = http::Response::from(response).into_parts();
        let body = Limited::new(body, MAX_REPLY_LEN).collect().await.map_err(|error| unreachable(&url, &*error))?;
        Ok(Reply { server: origin(&url), status: head.status, headers: head.headers, body: body.to_bytes() })
    }
}

fn unreachable(url: &Url, error: &(dyn Error + 'static)) -> AccountError {
    let mut chain = std::iter::successors(Some(error), |&cause| cause.source());
    let why = match chain.find_map(|cause| cause.downcast_ref()) {
        Some(error @ (AddressError::NotPublic | AddressError::NotHttps)) => {
            format!("{error}; to permit it, sign in with --allow-private-addresses")
        }
        _ => causes(error),
    };
    AccountError::Unreachable { server: origin(url), why }
}

pub struct Reply {
    server: String,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// The reply if it is a success. A server may quote the request in its error, so `secrets` are masked there.
    pub fn accepted(self, secrets: &[&str]) -> Result<Self, AccountError> {
        if self.status.is_success() {
            return Ok(self);
        }
        Err(AccountError::Refused { why: self.reason(secrets), server: self.server, status: self.status })
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, AccountError> {
        serde_json::from_slice(&self.body).map_err(|error| self.bad(json_fault(&error)))
    }

    pub fn bad(&self, why: impl Into<String>) -> AccountError {
        AccountError::BadReply { server: self.server.clone(), why: why.into() }
    }

    /// The name of an XRPC or OAuth error; empty if there is none.
    pub fn error_name(&self) -> String {
        self.error_member("error").unwrap_or_default()
    }

    /// The error's name and words, fit to show.
    pub fn reason(&self, secrets: &[&str]) -> String {
        let parts: Vec<_> =
            ["error", "message", "error_description"].into_iter().filter_map(|name| self.error_member(name)).collect();
        let text = if parts.is_empty() { "it gave no reason".into() } else { parts.join(": ") };
        excerpt(&secrets.iter().filter(|secret| !secret.is_empty()).fold(text, |text, it| text.replace(it, "***")))
    }

    fn error_member(&self, name: &str) -> Option<String> {
        if self.status.is_success() {
            return None;
        }
        Some(serde_json::from_slice::<Value>(&self.body).ok()?.get(name)?.as_str()?.to_owned())
    }
}
