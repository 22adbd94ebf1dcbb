//! The far end: hosts and an origin that answer at once.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures_util::{FutureExt, SinkExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use keyrelay::Transport;
use keyrelay::host::{Event, Host};
use keyrelay::identity::{Label, SecretKey};
use memchr::memmem;
use testkit::Task;
use testkit::deployed::{DeployedHost, SUBSCRIBE};
use testkit::http::Server;
use tokio::io::AsyncWriteExt;
use tokio_websockets::Message;

use crate::callers::Connection;
use crate::workload::ANSWER;

const REGISTERING_AT_ONCE: usize = 32;

/// Hosts that stay connected until this is dropped.
pub struct Hosts {
    pub labels: Vec<Label>,
    _tasks: Vec<Task<Result<()>>>,
}

impl Hosts {
    pub async fn start(relay: SocketAddr, transport: Transport, count: usize) -> Result<Self> {
        let keys: Vec<_> = (0..count).map(|_| testkit::new_key()).collect();
        let started =
            stream::iter(&keys).map(|key| start_host(relay, transport, key)).buffer_unordered(REGISTERING_AT_ONCE);
        Ok(Self {
            _tasks: started.try_collect().await?,
            labels: keys.iter().map(|key| key.did_key().label()).collect(),
        })
    }
}

async fn start_host(relay: SocketAddr, transport: Transport, key: &SecretKey) -> Result<Task<Result<()>>> {
    if transport == Transport::Json {
        return json_host(relay, key).await;
    }
    let (events, mut first) = tokio::sync::mpsc::channel(1);
    let host = Host::new(relay.to_string().parse().map_err(anyhow::Error::msg)?, key.clone()).transport(transport);
    let answer = async |request: keyrelay::Request| {
        let is_good =
            request.headers().contains_key("x-relay-caller") && request.into_body().read(usize::MAX).await.is_ok();
        let answer = http::Response::builder().status(if is_good { 200 } else { 400 });
        let answer = answer.header("content-type", "application/json").header("content-length", ANSWER.len());
        answer.body(ANSWER.into()).unwrap_or_default()
    };
    let task = Task::spawn(
        host.on_event(move |event| _ = events.try_send(event)).run(answer, std::future::pending()).err_into(),
    );
    let event = first.recv().await;
    ensure!(matches!(event, Some(Event::Connected { .. })), "a host did not connect: {event:?}");
    Ok(task)
}

/// Written by hand, because parsing whole frames would make this side the bottleneck.
async fn json_host(relay: SocketAddr, key: &SecretKey) -> Result<Task<Result<()>>> {
    let mut socket = DeployedHost::register(relay, key, &[]).await?.socket;
    let (find_id, find_stamp) = (memmem::Finder::new(r#""requestId":""#), memmem::Finder::new("x-relay-caller"));
    Ok(Task::spawn(async move {
        loop {
            let message = match socket.next().now_or_never() {
                Some(ready) => ready,
                None => {
                    socket.flush().await?;
                    socket.next().await
                }
            };
            let message = message.context("the link ended")??;
            let Some(frame) = message.as_text() else { continue };
            ensure!(find_stamp.find(frame.as_bytes()).is_some(), "a callback was not verified");
            let id = &frame[find_id.find(frame.as_bytes()).context("no id")? + find_id.needle().len()..];
            let id = id.split('"').next().unwrap_or_default();
            let answer = format!(
                r#"{{"$type":"{SUBSCRIBE}#response","requestId":"{id}","status":200,"contentType":"application/json","body":{ANSWER}}}"#
            );
            socket.feed(Message::text(answer)).await?;
        }
    }))
}

/// The HTTP server behind a plain proxy.
pub async fn origin() -> Result<Server> {
    Server::raw(async |socket| {
        let mut connection = Connection::new(socket);
        let answer = format!(
            "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{ANSWER}",
            ANSWER.len()
        );
        while connection.read().await.is_ok() && connection.socket.write_all(answer.as_bytes()).await.is_ok() {}
    })
    .await
}
