//! A host that speaks the `json` link by hand, as deployed clients do, and shares no code with ours.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{SinkExt, StreamExt};
use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_websockets::{ClientBuilder, Limits, Message, WebSocketStream};

use crate::{http, soon, token};

/// The method that hands out nonces.
pub const NONCE: &str = "com.fedproxy.temp.xrpc.getRegistrationNonce";
/// The method that opens a link, and the prefix of its frames' types.
pub const SUBSCRIBE: &str = "com.fedproxy.temp.xrpc.subscribe";
const RELAY_DID: &str = "did:web:localhost";

/// A WebSocket on a plain connection.
pub type WebSocket = WebSocketStream<TcpStream>;

/// Opens a WebSocket at `address` under the name `host`.
pub async fn websocket(address: SocketAddr, host: &str, target: &str) -> Result<WebSocket> {
    let builder = ClientBuilder::new().uri(&format!("ws://{host}{target}"))?.limits(Limits::unlimited());
    Ok(soon(builder.connect_on(http::connect(address).await?)).await??.0)
}

/// Posts `body` to the nonce endpoint, with a token from `key`.
pub async fn ask_nonce(relay: SocketAddr, key: &SecretKey, body: String) -> Result<http::Reply> {
    let request = ::http::Request::post(format!("/xrpc/{NONCE}")).header("host", "localhost");
    let request = request.header("authorization", format!("Bearer {}", token(key, RELAY_DID, NONCE)));
    http::send(relay, request.body(body.into())?).await
}

/// Gets a nonce and signs it.
pub async fn registration(relay: SocketAddr, key: &SecretKey) -> Result<Value> {
    let did = key.did_key().as_str();
    let reply = ask_nonce(relay, key, json!({"key": did, "signatures": []}).to_string()).await?;
    ensure!(reply.status() == 200, "the nonce call gave {reply:?}");
    let nonce = serde_json::from_slice::<Value>(reply.body())?["nonce"].take();
    let signature = BASE64_STANDARD.encode(key.sign(&BASE64_STANDARD.decode(nonce.as_str().context("no nonce")?)?));
    Ok(json!({"key": did, "nonce": nonce, "signatures": [{"key": did, "signature": signature}]}))
}

/// The query that opens a link of any kind.
pub fn link_query(key: &SecretKey, registration: &Value, extra: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new())
        .append_pair("registration", &registration.to_string())
        .append_pair("did", key.did_key().as_str())
        .append_pair("service_auth", &token(key, RELAY_DID, SUBSCRIBE))
        .extend_pairs(extra)
        .finish()
}

/// A registered host. It answers nothing by itself.
pub struct DeployedHost {
    /// Its link.
    pub socket: WebSocket,
}

impl DeployedHost {
    /// Registers `key`, with `extra` query parameters.
    pub async fn register(relay: SocketAddr, key: &SecretKey, extra: &[(&str, &str)]) -> Result<Self> {
        Self::open(relay, &link_query(key, &registration(relay, key).await?, extra)).await
    }

    /// Opens the link with this query. A refusal's code and reason are in the error.
    pub async fn open(relay: SocketAddr, query: &str) -> Result<Self> {
        let mut host = Self { socket: websocket(relay, "localhost", &format!("/xrpc/{SUBSCRIBE}?{query}")).await? };
        host.next("registered").await?;
        Ok(host)
    }

    /// The next frame, which must be of this kind.
    pub async fn next(&mut self, kind: &str) -> Result<Value> {
        loop {
            let message = soon(self.socket.next()).await?.context("the link ended")??;
            if let Some((code, reason)) = message.as_close() {
                bail!("closed with {} {reason}", u16::from(code));
            } else if let Some(text) = message.as_text() {
                let frame: Value = serde_json::from_str(text)?;
                ensure!(frame["$type"] == format!("{SUBSCRIBE}#{kind}"), "expected #{kind}, not {frame}");
                return Ok(frame);
            }
        }
    }

    /// Sends a frame of this kind.
    pub async fn send(&mut self, kind: &str, mut members: Value) -> Result<()> {
        members["$type"] = format!("{SUBSCRIBE}#{kind}").into();
        Ok(self.socket.send(Message::text(members.to_string())).await?)
    }

    /// Answers the next request with these members, and returns it.
    pub async fn answer(&mut self, mut members: Value) -> Result<Value> {
        let request = self.next("request").await?;
        members["requestId"] = request["requestId"].clone();
        self.send("response", members).await?;
        Ok(request)
    }
}
