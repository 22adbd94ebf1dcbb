//! What the soak sends besides its callbacks, and what answers it.

use std::cell::Cell;
use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use keyrelay::gate::Callback;
use keyrelay::host::Origin;
use keyrelay::{Body, Handler, Request, Response};
use serde_json::json;
use strum::{EnumCount, VariantArray};
use testkit::events::Channel;
use testkit::http::{Server, connect, open};
use testkit::numbered::{Fleet, OtherHandler};
use testkit::{new_key, soon};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_websockets::{Message, ServerBuilder};

const PAUSE: Duration = Duration::from_millis(400);
const MESSAGES: usize = 10;
/// Text, which the `json` link can carry too.
static CONTENT: [u8; 256 << 10] = {
    let (mut bytes, mut index) = ([0; _], 0);
    while index < bytes.len() {
        bytes[index] = b'a' + (index % 23) as u8;
        index += 1;
    }
    bytes
};

#[derive(Clone, Copy, strum::Display, VariantArray, EnumCount)]
enum Kind {
    #[strum(to_string = "bad tokens")]
    BadToken,
    #[strum(to_string = "uploads")]
    Upload,
    #[strum(to_string = "downloads")]
    Download,
    #[strum(to_string = "WebSockets")]
    WebSocket,
    #[strum(to_string = "event channels")]
    Events,
    #[strum(to_string = "callers that leave")]
    Leaving,
}

/// For each kind, how many were tried and how many of those were cut short.
#[derive(Default)]
pub struct Tally([Cell<(usize, usize)>; Kind::COUNT]);

impl Tally {
    pub fn worst_percent(&self) -> usize {
        let percent = |(tried, cut): (usize, usize)| (100 * cut).checked_div(tried).unwrap_or(100);
        self.0.iter().map(Cell::get).map(percent).max().unwrap_or_default()
    }
}

impl Display for Tally {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let counts = Kind::VARIANTS.iter().zip(self.0.iter().map(Cell::get));
        let counts: Vec<_> = counts.map(|(kind, (tried, cut))| format!("{tried} {kind} ({cut})")).collect();
        write!(formatter, "Besides, with those that were cut short: {}.", counts.join(", "))
    }
}

/// What hosts answer with.
pub async fn handler() -> Result<OtherHandler> {
    let echo = Server::raw(async |socket| {
        let (sink, messages) = ServerBuilder::new().accept(socket).await?.1.split();
        messages.try_filter(|message| std::future::ready(message.is_binary())).forward(sink).await
    });
    let echo = echo.await?;
    let origin = Origin::new(echo.url().parse().map_err(anyhow::Error::msg)?, &Default::default());
    let websockets = Arc::new((origin, echo));
    Ok(Arc::new(move |request: Request| {
        let websockets = websockets.clone();
        async move {
            match request.uri().path() {
                "/upload" => {
                    let body = request.into_body().read(CONTENT.len()).await;
                    Response::new(
                        body.map_or("broken", |body| if body == CONTENT[..] { "same" } else { "other" }).into(),
                    )
                }
                "/download" => Response::new(Bytes::from_static(&CONTENT).into()),
                "/slow" => sleep(5 * PAUSE).map(|()| Response::default()).await,
                _ => websockets.0.handle(request).await,
            }
        }
        .boxed()
    }))
}

/// Sends each kind to the hosts in turn. It ends only on a wrong answer.
pub async fn send(relay: SocketAddr, fleet: &Fleet, tally: &Tally) -> Result<()> {
    let keep_sending = async |(&kind, count): (&Kind, &Cell<(usize, usize)>)| {
        for turn in 0.. {
            let outcome = kind.attempt(relay, &fleet.member(turn).name(), turn).await;
            ensure!(!matches!(outcome, Ok(false)), "one of the {kind} got a wrong answer");
            count.update(|(tried, cut)| (tried + 1, cut + usize::from(outcome.is_err())));
            sleep(PAUSE).await;
        }
        Ok(())
    };
    try_join_all(Kind::VARIANTS.iter().zip(&tally.0).map(keep_sending)).await.map(drop)
}

impl Kind {
    /// Whether the answer was right; or an error if there was none, as when the host has crashed.
    async fn attempt(self, relay: SocketAddr, name: &str, turn: usize) -> Result<bool> {
        let to = |method, path: &str| http::Request::builder().method(method).uri(path).header("host", name);
        let fetch = async |request| {
            let reply = testkit::http::send(relay, request).await?;
            if reply.status().is_server_error() { Err(anyhow!("{reply:?}")) } else { Ok(reply) }
        };
        Ok(match self {
            Self::BadToken => {
                let label = crate::subjects::label_in(name)?;
                let forged = crate::workload::token(&new_key(), new_key().did_key().as_str(), &label);
                let request = to("POST", &testkit::path_of(Callback::SubmitBid));
                fetch(request.header("authorization", format!("Bearer {forged}")).body("{}".into())?).await?.status()
                    == 401
            }
            Self::Upload => {
                fetch(to("POST", "/upload").body(Bytes::from_static(&CONTENT).into())?).await?.body() == "same"
            }
            Self::Download => fetch(to("GET", "/download").body(Body::default())?).await?.body() == &CONTENT[..],
            Self::WebSocket => echoes(relay, name).await?,
            // They need no host, so nothing may cut them short.
            Self::Events => fans_out(relay).await.inspect_err(|error| eprintln!("{error:#}")).unwrap_or(false),
            Self::Leaving => {
                // Four ways, so that each meets each of the three links.
                match turn % 4 {
                    0 => _ = timeout(PAUSE / 4, open(relay, to("GET", "/slow").body(Body::default())?)).await,
                    1 => drop(open(relay, to("GET", "/download").body(Body::default())?).await?),
                    2 => drop(testkit::deployed::websocket(relay, name, "/xrpc/com.example.echo").await?),
                    _ => {
                        let head = format!("POST /upload HTTP/1.1\r\nhost: {name}\r\ncontent-length: 999999\r\n\r\n");
                        soon(connect(relay).await?.write_all(&[head.as_bytes(), &CONTENT].concat())).await??;
                    }
                }
                true
            }
        })
    }
}

async fn echoes(relay: SocketAddr, name: &str) -> Result<bool> {
    let mut socket = testkit::deployed::websocket(relay, name, "/xrpc/com.example.echo").await?;
    for sent in CONTENT.chunks(4000).take(MESSAGES) {
        socket.send(Message::binary(sent)).await?;
        let echo = soon(socket.try_next()).await??.filter(Message::is_binary).context("the WebSocket has closed")?;
        if **echo.as_payload() != *sent {
            return Ok(false);
        }
    }
    soon(socket.close()).await??;
    Ok(true)
}

async fn fans_out(relay: SocketAddr) -> Result<bool> {
    let (key, mut watcher) = (new_key(), Channel::open(relay, &new_key(), false).await?);
    let mut publisher = Channel::open(relay, &key, true).await?;
    publisher.ask(json!({"type": "declare", "event": "load"}), "declared").await?;
    watcher
        .ask(json!({"type": "subscribe", "publisher": key.did_key().as_str(), "event": "load"}), "subscribed")
        .await?;
    for number in 0..MESSAGES {
        publisher.send(json!({"type": "publish", "event": "load", "data": number})).await?;
        if watcher.next("event").await?["data"] != number {
            return Ok(false);
        }
    }
    Ok(true)
}
