//! The far end: hosts and an origin that answer at once.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures_util::{FutureExt, SinkExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use keyrelay::Transport;
use keyrelay::client::RelayUrl;
use keyrelay::host::{Event, Host};
use keyrelay::identity::{Label, SecretKey};
use memchr::memmem;
use testkit::Task;
use testkit::deployed::{DeployedHost, SUBSCRIBE};
use testkit::http::Server;
use tokio::io::AsyncWriteExt;
use tokio_websockets::Message;

use crate::connection::Connection;
use crate::workload::ANSWER;

const REGISTERING_AT_ONCE: usize = 32;

/// Hosts that stay connected until this is dropped.
pub struct Hosts {
    pub labels: Vec<Label>,
    _tasks: Vec<Task<Result<()>>>,
}

impl Hosts {
    pub async fn start(relay: SocketAddr, transport: Transport, count: usize) -> Result<Self> {
        match transport {
            Transport::Json => Self::of(count, async |key| json_host(relay, key).await).await,
            _ => Self::of_library(&relay.to_string(), count, |host| host.transport(transport)).await,
        }
    }

    pub async fn of_library(relay: &str, count: usize, configure: impl Fn(Host) -> Host) -> Result<Self> {
        let relay: RelayUrl = relay.parse().map_err(anyhow::Error::msg)?;
        Self::of(count, async |key| library_host(configure(Host::new(relay.clone(), key.clone()))).await).await
    }

    async fn of(count: usize, start: impl AsyncFn(&SecretKey) -> Result<Task<Result<()>>>) -> Result<Self> {
        let keys: Vec<_> = (0..count).map(|_| testkit::new_key()).collect();
        let _tasks =
            stream::iter(&keys).map(|key| start(key)).buffer_unordered(REGISTERING_AT_ONCE).try_collect().await?;
        Ok(Self { _tasks, labels: keys.iter().map(|key| key.did_key().label()).collect() })
    }
}

async fn library_host(host: Host) -> Result<Task<Result<()>>> {
    let (events, mut first) = tokio::sync::mpsc::channel(1);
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

/// The HTTP server behind a proxy or `expose`. It hangs up on a callback that lacks a stamp that it needs.
pub async fn origin(needs_stamp: bool) -> Result<Server> {
    Server::raw(move |socket| async move {
        let (mut connection, find_stamp) = (Connection::new(Box::new(socket)), memmem::Finder::new("x-relay-caller"));
        let answer = format!(
            "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{ANSWER}",
            ANSWER.len()
        );
        while let Ok((request, head_len)) = connection.read().await
            && (find_stamp.find(&request[..head_len]).is_some() || !needs_stamp || request.starts_with(b"POST /upload"))
            && connection.socket.write_all(answer.as_bytes()).await.is_ok()
        {}
    })
    .await
}
