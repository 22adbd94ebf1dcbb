//! Each limit gives its named refusal, and gives its room back.

use serde_json::json;
use testkit::deployed::DeployedHost;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

pub async fn raw(relay: &TestRelay, text: &str) -> Result<TcpStream> {
    let mut socket = testkit::http::connect(relay.address).await?;
    socket.write_all(text.as_bytes()).await?;
    Ok(socket)
}

pub async fn rest_of(mut socket: TcpStream) -> Result<String> {
    let mut text = String::new();
    soon(socket.read_to_string(&mut text)).await??;
    Ok(text)
}

#[tokio::test]
async fn oversized_heads_and_bodies_are_refused_by_name() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_json_body = 100).await?;
    let (key, _host) = relay.deployed_host(&[]).await?;
    let long_head = to(&key, "GET", "/").header("pad", "x".repeat(32 << 10)).body("".into())?;
    assert!(relay.send(long_head).fails(413, "PayloadTooLarge").await?.contains("32.0 KiB"));
    let large_bid = bid(&key).map(|_| " ".repeat((2 << 20) + 1).into());
    assert!(relay.send(large_bid).fails(413, "PayloadTooLarge").await?.contains("2.0 MiB"));

    let chunk = format!("40\r\n{}\r\n", "x".repeat(64));
    let head = format!("POST / HTTP/1.1\r\nhost: {}\r\ntransfer-encoding: chunked\r\n\r\n", name_of(&key));
    assert!(rest_of(raw(&relay, &format!("{head}{chunk}{chunk}")).await?).await?.starts_with("HTTP/1.1 413"));
    Ok(())
}

#[tokio::test]
async fn a_host_has_only_so_many_open_requests() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_host_requests = 1.try_into().unwrap()).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let first = relay.send(bid(&key));
    host.next("request").await?;
    relay.send(bid(&key)).fails(503, "HostBusy").await?;
    drop(first);
    relay.until_metric(r#"keyrelay_requests_total{kind="submitBid",outcome="CallerLeft"}"#, 1.0).await?;
    let _next = relay.send(bid(&key));
    host.next("request").await.map(drop)
}

/// Blocks the link of a host that does not read, with one request that is larger than its queue.
async fn clog(relay: &TestRelay, key: &keyrelay::identity::SecretKey) -> Result<Call> {
    let call = relay.send(post(key, "\"".repeat(12 << 20)));
    until("the frame", async || relay.metric("keyrelay_queued_bytes").await > f64::from(24 << 20)).await?;
    Ok(call)
}

#[tokio::test]
async fn a_stalled_host_fills_its_own_queue_only() -> Result<()> {
    let relay = TestRelay::start().await?;
    let ((key, mut stalled), (other_key, mut other)) =
        (relay.deployed_host(&[]).await?, relay.deployed_host(&[]).await?);
    let large = clog(&relay, &key).await?;
    relay.send(post(&key, "x")).fails(503, "HostBusy").await?;
    let call = relay.send(post(&other_key, "x"));
    other.answer(json!({})).await?;
    assert_eq!(call.reply().await?.status(), 200);
    stalled.answer(json!({})).await?;
    assert_eq!(large.reply().await?.status(), 200);
    relay.until_metric("keyrelay_queued_bytes", 0.0).await
}

#[tokio::test]
async fn the_whole_relay_has_a_budget_too() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_total_queue = 1 << 20).await?;
    let ((key, _stalled), (other_key, _other)) = (relay.deployed_host(&[]).await?, relay.deployed_host(&[]).await?);
    let _large = clog(&relay, &key).await?;
    relay.send(post(&other_key, "x")).fails(503, "HostBusy").await.map(drop)
}

#[tokio::test]
async fn an_unsent_request_moves_to_the_next_link_unless_its_caller_has_left() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_host_queue = 64 << 20).await?;
    let (key, stalled) = relay.deployed_host(&[]).await?;
    let sent = clog(&relay, &key).await?;
    let abandoned = relay.send(get(&key, "/abandoned"));
    relay.until_metric("keyrelay_open_requests", 2.0).await?;
    let patient = relay.send(get(&key, "/patient"));
    relay.until_metric("keyrelay_open_requests", 3.0).await?;
    drop(abandoned);
    relay.until_metric("keyrelay_open_requests", 2.0).await?;

    drop(stalled);
    sent.fails(502, "LinkLost").await?;
    let mut returned = DeployedHost::register(relay.address, &key, &[]).await?;
    assert_eq!(returned.answer(json!({})).await?["path"], "/patient");
    assert_eq!(patient.reply().await?.status(), 200);
    Ok(())
}

#[tokio::test]
async fn a_request_that_timed_out_in_the_queue_is_never_sent() -> Result<()> {
    let relay =
        TestRelay::with(|it| (it.limits.max_host_queue, it.timeouts.request_timeout) = (64 << 20, ms(300))).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let _sent = clog(&relay, &key).await?;
    relay.send(get(&key, "/late")).fails(504, "HostTimeout").await?;
    assert_eq!(host.next("request").await?["path"], "/upload");
    let _call = relay.send(get(&key, "/next"));
    assert_eq!(host.next("request").await?["path"], "/next");
    Ok(())
}

#[tokio::test]
async fn a_declared_length_holds_no_room_and_a_partial_body_is_never_sent() -> Result<()> {
    let relay = TestRelay::with(|it| it.timeouts.body_timeout = ms(1000)).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let head = format!("POST / HTTP/1.1\r\nhost: {}\r\ncontent-length: 30000000\r\n\r\n", name_of(&key));
    let slow = raw(&relay, &format!("{head}abc")).await?;
    relay.until_metric("keyrelay_queued_bytes", 3.0).await?;
    assert!(rest_of(slow).await?.starts_with("HTTP/1.1 408"));
    let _call = relay.send(get(&key, "/next"));
    assert_eq!(host.next("request").await?["path"], "/next");
    Ok(())
}

#[tokio::test]
async fn a_slow_head_is_cut_off_long_before_an_idle_connection() -> Result<()> {
    let relay =
        TestRelay::with(|it| (it.timeouts.head_timeout, it.timeouts.idle_timeout) = (ms(200), ms(1500))).await?;
    let health = "GET /xrpc/_health HTTP/1.1\r\nhost: localhost\r\n\r\n";
    let mut idle = raw(&relay, health).await?;
    assert_eq!(rest_of(raw(&relay, "GET / HT").await?).await?, "");
    tokio::time::sleep(ms(200)).await;
    idle.write_all(health.as_bytes()).await?;
    assert_eq!(rest_of(idle).await?.matches("200 OK").count(), 2);
    Ok(())
}

#[tokio::test]
async fn answers_that_callers_do_not_read_are_bounded() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_host_unread = 1 << 20).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let large = json!({"body": "x".repeat(12 << 20)});
    let unread = raw(&relay, &format!("GET / HTTP/1.1\r\nhost: {}\r\n\r\n", name_of(&key))).await?;
    host.answer(large.clone()).await?;
    let call = relay.send(get(&key, "/"));
    host.answer(large).await?;
    call.fails(502, "BadHostResponse").await?;
    drop(unread);
    relay.until_metric("keyrelay_queued_bytes", 0.0).await
}

#[tokio::test]
async fn an_upload_that_fills_the_queue_keeps_no_callback_out() -> Result<()> {
    let relay = TestRelay::with(|it| (it.limits.max_host_queue, it.limits.max_total_queue) = (1000, 1000)).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let head = format!("POST / HTTP/1.1\r\nhost: {}\r\ncontent-length: 3000\r\n\r\n", name_of(&key));
    let _unfinished = raw(&relay, &format!("{head}{}", "x".repeat(2000))).await?;
    relay.until_metric("keyrelay_queued_bytes", 2000.0).await?;
    let _call = relay.send(bid(&key));
    assert_eq!(host.next("request").await?["path"], format!("/xrpc/{BID}"));
    Ok(())
}
