//! A handler that forwards everything to a local HTTP server.

use std::io;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{StatusCode, Uri};
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::TcpTarget;
use crate::exchange::{Handler, Http1Client, Request, Response, Socket, respond_error};
use crate::text::causes;
use crate::tls::Roots;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const MAX_IDLE: usize = 1024;
/// A request is lost if the origin closes the idle connection that it is just being sent on. Gunicorn, the hastiest
/// common server, does that after 2 s.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where an origin listens: a port on this machine, `name:port`, or a URL, whose path is put before each request's.
#[derive(Debug, Clone)]
pub struct OriginUrl {
    uses_tls: bool,
    server: TcpTarget,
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
        let (Some(name), Some(port), "") = (url.host_str(), url.port_or_known_default(), url.username()) else {
            return Err("an origin's URL has a name or address, and no user name".into());
        };
        Ok(Self {
            uses_tls: url.scheme() == "https",
            server: TcpTarget { name: name.to_owned(), port },
            prefix: url.path().trim_end_matches('/').to_owned(),
        })
    }
}

impl std::fmt::Display for OriginUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}://{}{}", if self.uses_tls { "https" } else { "http" }, self.server, self.prefix)
    }
}

/// Forwards requests as they came, public `Host` included, over pooled HTTP/1.1 connections.
pub struct Origin {
    url: OriginUrl,
    client: Http1Client,
}

impl Origin {
    /// An `https` origin must have a certificate from one of `roots`.
    pub fn new(url: OriginUrl, roots: &Roots) -> Self {
        let (server, tls) = (url.server.clone(), url.uses_tls.then(|| Arc::new(roots.client_config()).into()));
        let connect = move || connect(server.clone(), Option::clone(&tls)).boxed();
        Self { url, client: Http1Client::new(connect, MAX_IDLE, IDLE_TIMEOUT) }
    }

    /// The target under the origin's prefix, or nothing if it would climb out of that.
    fn prefixed(&self, target: &Uri) -> Option<Uri> {
        let path = percent_encoding::percent_decode_str(target.path()).decode_utf8_lossy();
        let climbs = path.split(['/', '\\', ';']).any(|segment| segment == "..") || !path.starts_with('/');
        format!("{}{target}", self.url.prefix).parse().ok().filter(|_| !climbs)
    }
}

async fn connect(server: TcpTarget, tls: Option<TlsConnector>) -> io::Result<Socket> {
    let socket = server.connect().await?;
    let Some(tls) = tls else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(server.bare_name().to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(tokio::time::timeout(HANDSHAKE_DEADLINE, tls.connect(name, socket)).await??))
}

impl Handler for Origin {
    async fn handle(&self, mut request: Request) -> Response {
        if !self.url.prefix.is_empty() {
            let Some(uri) = self.prefixed(request.uri()) else {
                return respond_error(StatusCode::BAD_REQUEST, "InvalidRequest", "the path leaves what is exposed");
            };
            *request.uri_mut() = uri;
        }
        match self.client.send(request).await {
            Ok(response) => response,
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
