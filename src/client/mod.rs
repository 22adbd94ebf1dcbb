//! Reaching a relay, and calling hosts through it.

mod admin;
mod attempt;
mod caller;
pub mod doctor;
mod relay_url;
pub(crate) mod tunnel;

use std::time::Duration;

pub use admin::{Admin, AdminError};
pub(crate) use attempt::{DialError, expect, in_time, unexpected};
pub use caller::{CallError, Caller, Destination, Target};
pub use relay_url::RelayUrl;
use serde::Deserialize;
use serde::de::DeserializeOwned;
pub use tunnel::{Tunnel, TunnelError};
use url::Url;

use crate::atproto::{AddressGuard, is_localhost};
use crate::exchange::Body;
use crate::text::excerpt;
use crate::tls::Roots;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_LEN: usize = 64 * 1024;

/// A client for a server that the user has named. It follows no redirect, since its requests carry tokens.
pub(crate) fn http_client(server: &Url, roots: &Roots) -> reqwest::Result<reqwest::Client> {
    guarded_client(server, roots, AddressGuard { allow_private: true })
}

fn guarded_client(server: &Url, roots: &Roots, guard: AddressGuard) -> reqwest::Result<reqwest::Client> {
    let client = roots.for_scheme(server.scheme()).http_client(guard);
    let client = client.redirect(reqwest::redirect::Policy::none()).connect_timeout(CONNECT_DEADLINE);
    // A proxy would resolve names out of the guard's sight.
    if is_loopback(server) || !guard.allow_private { client.no_proxy() } else { client }.build()
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(url::Host::Domain(name)) => is_localhost(name),
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Reads `text` as a URL. Without a scheme it means HTTPS, or plain HTTP on this machine.
pub(crate) fn parse_server(text: &str) -> Result<Url, String> {
    if text.contains("://") {
        return crate::settings::http_url(text);
    }
    let plain = crate::settings::http_url(&format!("http://{text}"))?;
    if is_loopback(&plain) { Ok(plain) } else { crate::settings::http_url(&format!("https://{text}")) }
}

/// The name and message of an XRPC error, if the response is one.
pub(crate) async fn read_error(response: reqwest::Response) -> Option<String> {
    #[derive(Deserialize)]
    struct XrpcError {
        error: String,
        #[serde(default)]
        message: String,
    }
    read_json(response).await.map(|XrpcError { error, message }| excerpt(&format!("{error}: {message}")))
}

pub(crate) async fn read_json<T: DeserializeOwned>(response: reqwest::Response) -> Option<T> {
    serde_json::from_slice(&read_small(response).await?).ok()
}

pub(crate) async fn read_small(response: reqwest::Response) -> Option<bytes::Bytes> {
    Body::stream(reqwest::Body::from(response)).read(MAX_REPLY_LEN).await.ok()
}
