//! Flow control, hand-overs and faults on the `h2` link.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http_body::Frame;
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::{Body, Request, Transport};
use testkit::deployed::{link_query, registration};
use testkit::http::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;

use crate::host::{hello, host_with};
use crate::lifecycle::pass;
use crate::limits::raw;
use crate::support::*;
use crate::transparency::{frames, status_line};

static ZEROS: [u8; 1 << 16] = [0; 1 << 16];

/// `count` pieces of `len` bytes, counted as they are taken.
pub fn metered(count: usize, len: usize, taken: &Arc<AtomicUsize>) -> Body {
    let taken = taken.clone();
    frames(stream::iter(0..count).map(move |_| {
        taken.fetch_add(len, Relaxed);
        Ok(Frame::data(Bytes::from_static(&ZEROS[..len])))
    }))
}

/// Waits until the count has stopped growing.
pub async fn level(taken: &AtomicUsize) -> Result<usize> {
    let mut last = 0;
    until("the sender to wait", async || {
        tokio::time::sleep(ms(400)).await;
        let now = taken.load(Relaxed);
        std::mem::replace(&mut last, now) == now && now > 0
    })
    .await?;
    Ok(last)
}

#[tokio::test]
async fn stalled_downloads_are_bounded_block_nothing_and_resume() -> Result<()> {
    let (relay, taken) = (TestRelay::start().await?, Arc::new(AtomicUsize::new(0)));
    let counter = taken.clone();
    let (key, _host) = host_with(&relay, move |request: Request| {
        let body = if request.uri() == "/large" { metered(320, 1 << 16, &counter) } else { "small".into() };
        std::future::ready(respond(StatusCode::OK, body))
    })
    .await?;
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(testkit::http::open(relay.address, get(&key, "/large")).await?);
    }
    assert!(level(&taken).await? < 400 << 20);
    assert!(relay.metric("keyrelay_queued_bytes").await < f64::from(128 << 20));
    assert_eq!(relay.send(bid(&key)).reply().await?.body(), "small");
    for download in [stalled.remove(0), stalled.remove(98)] {
        assert_eq!(testkit::http::read(download).await?.body().len(), 20 << 20);
    }
    drop(stalled);
    relay.until_metric("keyrelay_queued_bytes", 0.0).await
}

#[tokio::test]
async fn an_origin_that_does_not_read_makes_the_uploader_wait() -> Result<()> {
    let (relay, taken) = (TestRelay::start().await?, Arc::new(AtomicUsize::new(0)));
    let go = Arc::new(Semaphore::new(0));
    let start = go.clone();
    let (key, _host) = host_with(&relay, move |request: Request| {
        let start = start.clone();
        async move {
            _ = start.acquire().await;
            respond(StatusCode::OK, request.into_body().read(usize::MAX).await.unwrap().len().to_string())
        }
    })
    .await?;
    let call = relay.send(post(&key, metered(1024, 1 << 16, &taken)));
    assert!(level(&taken).await? < 32 << 20);
    go.add_permits(1);
    assert_eq!(call.reply().await?.body(), &(64 << 20).to_string());
    Ok(())
}

#[tokio::test]
async fn the_time_to_answer_runs_from_the_end_of_the_upload() -> Result<()> {
    let relay = TestRelay::with(|it| it.timeouts.request_timeout = ms(300)).await?;
    let (key, _host) = host_with(&relay, async |request: Request| match request.into_body().read(10).await.unwrap() {
        body if body.len() == 2 => respond(StatusCode::OK, body),
        _ => std::future::pending().await,
    })
    .await?;
    let slowly = |count| {
        frames(stream::iter(0..count).then(|_| tokio::time::sleep(ms(400))).map(|()| Ok(Frame::data("x".into()))))
    };
    assert_eq!(relay.send(post(&key, slowly(2))).reply().await?.body(), "xx");
    relay.send(post(&key, slowly(1))).fails(504, "HostTimeout").await.map(drop)
}

#[tokio::test]
async fn callers_who_leave_in_droves_do_not_end_the_link() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = host_with(&relay, |_| std::future::pending()).await?;
    for _ in 0..12 {
        let callers: Vec<_> = (0..100).map(|_| relay.send(get(&key, "/"))).collect();
        relay.until_metric("keyrelay_open_requests", 100.0).await?;
        drop(callers);
        relay.until_metric("keyrelay_open_requests", 0.0).await?;
    }
    pass(60).await;
    assert!(host.events.try_recv().is_err());
    Ok(())
}

#[tokio::test]
async fn a_second_host_takes_over_while_the_first_finishes() -> Result<()> {
    for transport in [Transport::H2, Transport::Json, Transport::WebRtc] {
        let (relay, key, go) = (TestRelay::start().await?, new_key(), Arc::new(Semaphore::new(0)));
        let (host, finish) = (|| Host::new(relay.url(), key.clone()).transport(transport), go.clone());
        let slow = move |_| {
            let finish = finish.clone();
            async move { finish.acquire().await.map(|_| respond(StatusCode::OK, "first")).unwrap() }
        };
        let mut first = RunningHost::connect(host(), slow).await?;
        let open = relay.send(bid(&key));
        relay.until_metric("keyrelay_open_requests", 1.0).await?;
        let _second = RunningHost::connect(host(), hello).await?;
        relay.until_metric(&format!("keyrelay_hosts{{transport=\"{transport}\"}}"), 2.0).await?;
        first.stop.begin();
        assert_eq!(relay.send(bid(&key)).reply().await?.body(), "hello");
        go.add_permits(1);
        assert_eq!(open.reply().await?.body(), "first");
        first.stop.finish().await??;
    }
    Ok(())
}

#[tokio::test]
async fn a_host_that_breaks_http2_or_goes_silent_loses_its_own_link_only() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (good_key, _good) = host_with(&relay, hello).await?;
    for is_silent in [false, true] {
        let key = new_key();
        let query = link_query(&key, &registration(relay.address, &key).await?, &[]);
        let upgrade = format!(
            "GET /link/h2?{query} HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: keyrelay-h2\r\n\r\n"
        );
        let mut link = raw(&relay, &upgrade).await?;
        assert!(status_line(&mut link).await?.contains("101"));
        link.read_exact(&mut [0; 24]).await?;
        if is_silent {
            pass(45).await;
        } else {
            let call = relay.send(bid(&key));
            relay.until_metric("keyrelay_open_requests", 1.0).await?;
            link.write_all(&[0xff; 64]).await?;
            call.fails(502, "LinkLost").await?;
        }
        relay.until_metric(r#"keyrelay_hosts{transport="h2"}"#, 1.0).await?;
        assert_eq!(relay.send(bid(&good_key)).reply().await?.body(), "hello");
    }
    Ok(())
}

#[tokio::test]
async fn an_upgrade_cannot_carry_requests_past_the_gate() -> Result<()> {
    let relay = TestRelay::start().await?;
    let upgrade = async |request: Request| respond(StatusCode::OK, format!("{:?}", request.headers().get("upgrade")));
    let (key, _host) = host_with(&relay, upgrade).await?;
    let request = to(&key, "GET", "/").header("connection", "upgrade").header("upgrade", "other, H2C");
    assert_eq!(relay.send(request.body("".into())?).reply().await?.body(), "None");
    Ok(())
}

#[tokio::test]
async fn a_reply_that_breaks_off_is_an_error_even_on_http_1_0() -> Result<()> {
    let relay = TestRelay::start().await?;
    let broken = || stream::once(tokio::time::sleep(ms(50))).map(|()| Err("broken".into()));
    let (key, _host) =
        host_with(&relay, move |_| std::future::ready(respond(StatusCode::OK, frames(broken())))).await?;
    let mut socket = raw(&relay, &format!("GET / HTTP/1.0\r\nhost: {}\r\n\r\n", name_of(&key))).await?;
    assert!(soon(socket.read_to_end(&mut Vec::new())).await?.is_err());
    Ok(())
}

#[tokio::test]
async fn auto_falls_back_behind_a_websocket_only_proxy_and_moves_up_later() -> Result<()> {
    let (relay, key, passes_h2) = (TestRelay::start().await?, new_key(), Arc::new(AtomicBool::new(false)));
    let (target, is_open) = (relay.address, passes_h2.clone());
    let proxy = Server::raw(move |mut near| {
        let is_open = is_open.load(Relaxed);
        async move {
            let mut far = testkit::http::connect(target).await?;
            let ((mut near_in, mut near_out), (mut far_in, mut far_out)) = (near.split(), far.split());
            let filter = async {
                let mut piece = vec![0; 1 << 16];
                while let len @ 1.. = near_in.read(&mut piece).await? {
                    if let Some(at) = piece[..len].windows(11).position(|it| it == b"keyrelay-h2").filter(|_| !is_open)
                    {
                        piece[at] = b'x';
                    }
                    far_out.write_all(&piece[..len]).await?;
                }
                far_out.shutdown().await
            };
            anyhow::Ok(tokio::try_join!(filter, tokio::io::copy(&mut far_in, &mut near_out))?)
        }
    })
    .await?;
    let mut host = RunningHost::start(Host::new(relay_url(proxy.address), key.clone()), hello);
    assert_eq!(host.connected().await?, Transport::Json);
    passes_h2.store(true, Relaxed);
    pass(5).await;
    assert_eq!(host.connected().await?, Transport::H2);
    relay.until_metric(r#"keyrelay_hosts{transport="json"}"#, 0.0).await?;
    assert_eq!(relay.send(bid(&key)).reply().await?.body(), "hello");
    Ok(())
}

#[tokio::test]
async fn a_host_that_stops_does_not_cut_off_an_answer_that_is_still_on_its_way() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let far_away = testkit::shim::delaying(relay.address, ms(200)).await?;
    let large = async |_| respond(StatusCode::OK, vec![0; 5 << 20]);
    let mut host = RunningHost::connect(Host::new(relay_url(far_away.address), key.clone()), large).await?;
    let download = testkit::http::open(relay.address, get(&key, "/")).await?;
    let (stopped, download) = tokio::try_join!(host.stop.finish(), testkit::http::read(download))?;
    assert_eq!(download.body().len(), 5 << 20);
    Ok(stopped?)
}
