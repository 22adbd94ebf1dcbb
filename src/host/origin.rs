//! A handler that forwards everything to a local HTTP server.

use std::str::FromStr;
use std::time::Duration;

use http::uri::{Authority, Scheme};
use http::{StatusCode, Uri, Version};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::atproto::AddressGuard;
use crate::exchange::{Body, Handler, Request, Response, respond_error};
use crate::text::causes;
use crate::tls::Roots;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// A request is lost if the origin closes the idle connection that it is just being sent on. Gunicorn, the hastiest
/// common server, does that after 2 s.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where an origin listens: a port on this machine, `name:port`, or a URL, whose path is put before each request's.
#[derive(Debug, Clone)]
pub struct OriginUrl {
    scheme: Scheme,
    authority: Authority,
    prefix: String,
}

impl FromStr for OriginUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.strip_prefix(':').unwrap_or(text);
        let url = if port.bytes().all(|byte| byte.is_ascii_digit()) {
            let port: std::num::NonZeroU16 = port.parse().map_err(|_| "a port is a number from 1 to 65535")?;
            format!("http://localhost:{port}")
        } else if text.contains("://") {
            text.to_owned()
        } else {
            format!("http://{text}")
        };
        let url = crate::settings::http_url(&url)?;
        let authority = url.authority().parse().ok().filter(|_| url.username().is_empty());
        Ok(Self {
            scheme: if url.scheme() == "https" { Scheme::HTTPS } else { Scheme::HTTP },
            authority: authority.ok_or("an origin's URL has a name or address, and no user name")?,
            prefix: url.path().trim_end_matches('/').to_owned(),
        })
    }
}

impl std::fmt::Display for OriginUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}://{}{}", self.scheme, self.authority, self.prefix)
    }
}

/// Forwards requests as they came, public `Host` included, over pooled HTTP/1.1 connections.
pub struct Origin {
    url: OriginUrl,
    client: Client<HttpsConnector<HttpConnector<AddressGuard>>, Body>,
}

impl Origin {
    /// An `https` origin must have a certificate from one of `roots`.
    pub fn new(url: OriginUrl, roots: &Roots) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(AddressGuard { allow_private: true });
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_DEADLINE));
        let tls = roots.for_scheme(url.scheme.as_str()).client_config();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        Self { url, client: client.build(connector) }
    }

    /// The origin's URI for a request's target, or nothing if the target would climb out of the prefix.
    fn locate(&self, target: &Uri) -> Option<Uri> {
        let OriginUrl { scheme, authority, prefix } = &self.url;
        let uri = Uri::builder().scheme(scheme.clone()).authority(authority.clone());
        let target = target.path_and_query()?;
        if prefix.is_empty() {
            return uri.path_and_query(target.clone()).build().ok();
        }
        let path = percent_encoding::percent_decode_str(target.path()).decode_utf8_lossy();
        let climbs = path.split(['/', '\\', ';']).any(|segment| segment == "..") || !path.starts_with('/');
        uri.path_and_query(format!("{prefix}{target}")).build().ok().filter(|_| !climbs)
    }
}

impl Handler for Origin {
    async fn handle(&self, mut request: Request) -> Response {
        let Some(uri) = self.locate(request.uri()) else {
            return respond_error(StatusCode::BAD_REQUEST, "InvalidRequest", "the path leaves what is exposed");
        };
        *request.uri_mut() = uri;
        *request.version_mut() = Version::HTTP_11;
        match self.client.request(request).await {
            Ok(response) => response.map(Body::from),
            Err(error) => {
                tracing::warn!("the origin at {} failed: {}", self.url, causes(&error));
                // Callers are not told the origin's address.
                let what =
                    if error.is_connect() { "is down: it accepts no connection" } else { "gave no valid answer" };
                let message = format!("the host is connected, but its origin {what}");
                respond_error(StatusCode::BAD_GATEWAY, "OriginUnavailable", &message)
            }
        }
    }
}
