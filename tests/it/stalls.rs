//! Callers who stand still, or have no token, keep no slot that others need.

use futures_util::stream;
use http::StatusCode;
use http_body::Frame;
use http_body_util::StreamBody;
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::{Body, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::limits::raw;
use crate::support::*;

#[tokio::test]
async fn requests_without_a_token_take_no_callbacks_slot() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_host_requests = 1.try_into().unwrap()).await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let _open = relay.send(get(&key, "/"));
    host.next("request").await?;
    relay.send(get(&key, "/")).fails(503, "HostBusy").await?;
    let _call = relay.send(bid(&key));
    assert_eq!(host.next("request").await?["path"], format!("/xrpc/{BID}"));
    Ok(())
}

#[tokio::test]
async fn an_upload_that_stands_still_after_its_answer_is_broken_off() -> Result<()> {
    let (relay, key) = (TestRelay::with(|it| it.timeouts.idle_timeout = ms(500)).await?, new_key());
    let (outcomes, mut outcome) = mpsc::channel(1);
    let read_on = move |request: Request| {
        let outcomes = outcomes.clone();
        tokio::spawn(async move { outcomes.send(request.into_body().read(usize::MAX).await.is_ok()).await });
        std::future::ready(respond(StatusCode::ACCEPTED, "early"))
    };
    let _host = RunningHost::connect(Host::new(relay.url(), key.clone()), read_on).await?;
    let head = format!("PUT / HTTP/1.1\r\nhost: {}\r\ncontent-length: 100000\r\n\r\nabc", name_of(&key));
    let (mut caller, mut reply) = (raw(&relay, &head).await?, String::new());
    assert_eq!(soon(outcome.recv()).await?, Some(false));
    soon(caller.read_to_string(&mut reply)).await??;
    assert!(reply.starts_with("HTTP/1.1 202") && reply.ends_with("early"), "{reply}");
    Ok(())
}

/// A unix socket has no TCP deadline to do that, as a stream of HTTP/2 has none.
#[tokio::test]
async fn a_download_that_is_not_read_is_given_up_and_a_quiet_one_is_not() -> Result<()> {
    let (folder, key) = (tempfile::tempdir()?, new_key());
    let path = folder.path().join("socket");
    let _relay =
        TestRelay::with(|it| (it.unix_socket, it.timeouts.idle_timeout) = (Some(path.clone()), ms(500))).await?;
    let target = path.clone();
    let proxy = testkit::http::Server::raw(move |mut near| {
        let far = UnixStream::connect(target.clone());
        async move { tokio::io::copy_bidirectional(&mut near, &mut far.await?).await }
    })
    .await?;

    let (ended, mut has_ended) = mpsc::channel(2);
    struct Ends(mpsc::Sender<String>, String);
    impl Drop for Ends {
        fn drop(&mut self) {
            _ = self.0.try_send(self.1.clone());
        }
    }
    let endless = move |request: Request| {
        let guard = Ends(ended.clone(), request.uri().path().into());
        let pieces = stream::poll_fn(move |_| {
            let Ends(_, path) = &guard;
            let piece = anyhow::Ok(Frame::data(vec![0; 65_536].into()));
            if path == "/quiet" { std::task::Poll::Pending } else { Some(piece).into() }
        });
        std::future::ready(respond(StatusCode::OK, Body::stream(StreamBody::new(pieces))))
    };
    let _host = RunningHost::connect(Host::new(relay_url(proxy.address), key.clone()), endless).await?;
    let mut callers = Vec::new();
    for target in ["/quiet", "/unread"] {
        let caller = callers.push_mut(UnixStream::connect(&path).await?);
        caller.write_all(format!("GET {target} HTTP/1.1\r\nhost: {}\r\n\r\n", name_of(&key)).as_bytes()).await?;
        soon(caller.read_u8()).await??;
    }
    assert_eq!(soon(has_ended.recv()).await?.unwrap(), "/unread");
    assert!(tokio::time::timeout(ms(1200), has_ended.recv()).await.is_err());
    Ok(())
}

#[tokio::test]
async fn frames_for_hosts_that_do_not_read_are_held_to_the_whole_queue() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_total_queue = 16 << 20).await?;
    let ((first, _one), (second, mut other)) = (relay.deployed_host(&[]).await?, relay.deployed_host(&[]).await?);
    // Each of these bytes takes six in a frame, which no socket then has room for.
    let swelling = |key| bid(key).map(|_| "\u{1}".repeat(2 << 20).into());
    let _stuck = relay.send(swelling(&first));
    until("the frame", async || relay.metric("keyrelay_queued_bytes").await > 12e6).await?;
    relay.send(swelling(&second)).fails(503, "HostBusy").await?;
    let _small = relay.send(bid(&second));
    assert_eq!(other.next("request").await?["rawBody"], "{}");
    Ok(())
}
