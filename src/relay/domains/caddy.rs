//! Standing behind Caddy: saying which names may have certificates, and keeping the route for custom domains in place.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_TYPE, HOST};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::exchange::{BodyError, Http1Client, Request, Response, Socket, respond};
use crate::relay::accept::listener::Peer;
use crate::relay::{State, domains};
use crate::text::causes;

const DEADLINE: Duration = Duration::from_secs(3);
const UPKEEP_EVERY: Duration = Duration::from_secs(30);
const MAX_CONFIG_LEN: usize = 4 << 20;
const ROUTE_ID: &str = "route-xrpc-custom-domains";

/// Caddy's admin API. Its replies can hold credentials, so none is ever logged.
pub struct Caddy(Http1Client);

impl Caddy {
    pub fn new(socket: &Path) -> Self {
        let socket = Arc::<Path>::from(socket);
        let connect = move || UnixStream::connect(socket.clone()).map(|it| it.map(|it| Box::new(it) as Socket)).boxed();
        // Each reload of Caddy ends these connections, so none is kept.
        Self(Http1Client::new(connect, 0, DEADLINE))
    }

    /// The reply's JSON, or nothing if Caddy has no such thing. With a `body`, it posts.
    async fn call(&self, path: &str, body: Option<Value>) -> Result<Option<Value>, BodyError> {
        let request =
            http::Request::builder().method(if body.is_some() { Method::POST } else { Method::GET }).uri(path);
        let request = request.header(HOST, "127.0.0.1").header(CONTENT_TYPE, "application/json");
        let request = request.body(Bytes::from(body.as_ref().map(Value::to_string).unwrap_or_default()).into())?;
        let exchange = async {
            let (head, reply) = self.0.send(request).await?.into_parts();
            match head.status {
                StatusCode::OK => {
                    Ok(Some(serde_json::from_slice(&reply.read(MAX_CONFIG_LEN).await?).unwrap_or_default()))
                }
                StatusCode::NOT_FOUND if body.is_none() => Ok(None),
                status => Err(format!("Caddy answered {status} to {path}").into()),
            }
        };
        timeout(DEADLINE, exchange).await?
    }

    /// Whether a top-level route names `name`, as other services behind the same Caddy do.
    async fn routes(&self, name: &str) -> Result<bool, BodyError> {
        let config = self.call("/config/", None).await?.unwrap_or_default();
        let wildcard = name.split_once('.').map(|(_, parent)| format!("*.{parent}")).unwrap_or_default();
        let servers = config["apps"]["http"]["servers"].as_object().into_iter().flat_map(|servers| servers.values());
        let matchers = servers.flat_map(|server| items(&server["routes"])).flat_map(|route| items(&route["match"]));
        let mut hosts = matchers.flat_map(|matcher| items(&matcher["host"])).filter_map(Value::as_str);
        Ok(hosts.any(|host| host.eq_ignore_ascii_case(name) || host.eq_ignore_ascii_case(&wildcard)))
    }

    /// A restart of Caddy loses what was added through its API.
    pub async fn keep_configured(&self, relay: &State) -> Infallible {
        loop {
            if let Err(error) = self.add_what_is_missing(relay).await {
                relay.faults.log("CaddyNotConfigured", &causes(&*error));
            }
            tokio::time::sleep(UPKEEP_EVERY.min(relay.settings.domains.domain_refresh)).await;
        }
    }

    /// Each write reloads Caddy, which cancels its certificate orders.
    async fn add_what_is_missing(&self, relay: &State) -> Result<(), BodyError> {
        let zone = relay.settings.hostname.split_once('.').unwrap_or_default().1;
        let socket = std::path::absolute(relay.settings.unix_socket.as_deref().ok_or("there is no --unix-socket")?)?;
        if self.call(&format!("/id/{ROUTE_ID}"), None).await?.is_none() {
            let route = json!({
                "@id": ROUTE_ID,
                "match": [{"not": [{"host": (["", "*.", "*.*.", "*.*.*."].map(|stars| format!("{stars}{zone}")))}]}],
                "handle": [{
                    "handler": "reverse_proxy",
                    "upstreams": [{"dial": format!("unix/{}", socket.display())}],
                    "flush_interval": -1,
                    "stream_close_delay": "5m",
                    "transport": {"protocol": "http", "keep_alive": {"probe_interval": "30s"}},
                }],
                "terminal": true,
            });
            self.call("/config/apps/http/servers/srv0/routes", Some(route)).await?;
            tracing::info!("added the route for custom domains to Caddy");
        }
        // A DNS challenge cannot prove someone else's domain.
        let path = format!("/id/tls-policy-wildcard-{zone}/issuers");
        let issuers = self
            .call(&path, None)
            .await?
            .ok_or_else(|| format!("Caddy has no TLS policy tls-policy-wildcard-{zone} yet"))?;
        if !items(&issuers).any(|issuer| issuer["module"] == "acme" && issuer["challenges"]["dns"].is_null()) {
            let issuer = json!({"module": "acme"});
            self.call(&path, Some(if issuers.is_null() { json!([issuer]) } else { issuer })).await?;
            tracing::info!("added an ACME issuer for custom domains to Caddy");
        }
        Ok(())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Answers Caddy's question before it gets a certificate on demand.
pub async fn answer_ask(peer: Arc<Peer>, request: Request) -> Response {
    let relay = &peer.relay;
    if request.method() != Method::GET {
        return respond(StatusCode::METHOD_NOT_ALLOWED, "method not allowed\n");
    }
    let mut query = url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let Some(name) = query.find(|(key, _)| key == "domain").and_then(|(_, name)| domains::parse(&name)) else {
        return respond(StatusCode::FORBIDDEN, "host not allowed\n");
    };
    let is_routed = async {
        let routes = relay.caddy.as_ref()?.routes(&name).await;
        routes.inspect_err(|error| relay.faults.log("CaddyNotRead", &causes(&**error))).ok()
    };
    let server = timeout(DEADLINE, domains::server_of(relay, &name, peer.address));
    if is_routed.await == Some(true) || matches!(server.await, Ok(Some(_))) {
        respond(StatusCode::OK, "")
    } else {
        respond(StatusCode::FORBIDDEN, "no alias\n")
    }
}
