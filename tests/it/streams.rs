//! Callers' WebSockets to a deployed host, whose wire has no flow control.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{SinkExt, StreamExt};
use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use testkit::deployed::{DeployedHost, WebSocket, websocket};
use tokio_websockets::Message;

use crate::support::*;

async fn open(relay: &TestRelay, key: &SecretKey, host: &mut DeployedHost) -> Result<(WebSocket, Value)> {
    let caller = websocket(relay.address, &name_of(key), "/xrpc/com.example.feed").await?;
    Ok((caller, host.next("subscribe").await?["subscriptionId"].take()))
}

async fn pour(host: &mut DeployedHost, id: &Value, mebibytes: usize) -> Result<()> {
    let data = BASE64_STANDARD.encode([7; 1 << 16]);
    let frame =
        json!({"$type": "com.fedproxy.temp.xrpc.subscribe#subscriptionData", "subscriptionId": id, "data": data});
    let frame = Message::text(frame.to_string());
    for _ in 0..16 * mebibytes {
        host.socket.send(frame.clone()).await?;
    }
    host.send("subscriptionClose", json!({"subscriptionId": id})).await
}

/// How many bytes came, and then which close code.
async fn read_to_close(mut caller: WebSocket) -> Result<(usize, u16)> {
    let mut len = 0;
    loop {
        let message = soon(caller.next()).await?.unwrap()?;
        match message.as_close() {
            Some((code, _)) => return Ok((len, code.into())),
            None => len += message.as_payload().len(),
        }
    }
}

#[tokio::test]
async fn a_brief_stall_slows_the_link_and_saves_the_download() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let (caller, id) = open(&relay, &key, &mut host).await?;
    let download = async {
        until("a backlog", async || relay.metric("keyrelay_queued_bytes").await > 500_000.0).await?;
        read_to_close(caller).await
    };
    assert_eq!(tokio::try_join!(pour(&mut host, &id, 24), download)?.1, (24 << 20, 1000));
    Ok(())
}

#[tokio::test]
async fn a_stream_that_stays_stalled_is_reset_alone() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let (stalled, stalled_id) = open(&relay, &key, &mut host).await?;
    let (healthy, healthy_id) = open(&relay, &key, &mut host).await?;
    pour(&mut host, &stalled_id, 24).await?;
    assert_eq!(host.next("subscriptionCancel").await?["subscriptionId"], stalled_id);
    assert_eq!(tokio::try_join!(pour(&mut host, &healthy_id, 1), read_to_close(healthy))?.1, (1 << 20, 1000));
    assert_eq!(read_to_close(stalled).await?.1, 1008);
    relay.until_metric("keyrelay_queued_bytes", 0.0).await
}

#[tokio::test]
async fn a_host_that_does_not_read_makes_the_caller_wait() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let (mut caller, _) = open(&relay, &key, &mut host).await?;
    let mut sent = 0;
    while tokio::time::timeout(ms(500), caller.send(Message::binary(vec![0; 1 << 16]))).await.is_ok() {
        sent += 1;
        assert!(sent < 1000 && relay.metric("keyrelay_queued_bytes").await < f64::from(1 << 20));
    }
    for _ in 0..sent {
        host.next("subscriptionData").await?;
    }
    Ok(())
}

#[tokio::test]
async fn close_codes_and_reasons_are_made_fit_to_send() -> Result<()> {
    let mut relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    for (code, expected) in [(1006, 1000), (-1, 1000), (2000, 1000), (3000, 3000)] {
        let (caller, id) = open(&relay, &key, &mut host).await?;
        host.send("subscriptionClose", json!({"subscriptionId": id, "code": code, "reason": "é".repeat(100)})).await?;
        assert_eq!(read_to_close(caller).await?, (0, expected));
    }
    let (caller, _) = open(&relay, &key, &mut host).await?;
    relay.stop.begin();
    assert_eq!(read_to_close(caller).await?, (0, 1001));
    Ok(())
}
