//! Offers, and listeners that speak only what the market's do.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use keyrelay::Transport;
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::identity::SecretKey;
use testkit::deployed::{link_query, registration};
use testkit::listener::{Listener, post_offer, receive};
use tokio::net::UdpSocket;
use tokio_util::sync::CancellationToken;

use crate::h2_link::{level, metered};
use crate::lifecycle::pass;
use crate::support::*;
use crate::transparency::frames;

const HOSTS: &str = r#"keyrelay_hosts{transport="webrtc"}"#;
const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

async fn listening(relay: &TestRelay) -> Result<(SecretKey, Listener, testkit::http::Reply)> {
    let (key, listener) = (new_key(), Listener::new().await?);
    let reply = listener.connect(relay.address, &key).await?;
    Ok((key, listener, reply))
}

#[tokio::test]
async fn a_link_lives_from_control_opening_to_a_delete_or_its_closing() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, _listener, reply) = listening(&relay).await?;
    assert_eq!(
        header(&reply, "link"),
        format!("<{}>; rel=\"canonical\"", relay.url().host_url(&key.did_key().label()))
    );
    assert!(str::from_utf8(reply.body())?.contains("a=ice-lite"));
    let (_, other, _) = listening(&relay).await?;
    relay.until_metric(HOSTS, 2.0).await?;

    let unwanted = other.connection.create_data_channel("other", None).await?;
    assert_eq!(receive(&unwanted).await?, None);
    other.control.close().await?;
    relay.until_metric(HOSTS, 1.0).await?;
    let delete = || relay.send(http::Request::delete(header(&reply, "location")).body("".into()).unwrap());
    assert_eq!(delete().reply().await?.status(), 204);
    relay.until_metric(HOSTS, 0.0).await?;
    delete().fails(404, "NotFound").await.map(drop)
}

#[tokio::test]
async fn channels_are_reused_only_if_the_listener_keeps_them() -> Result<()> {
    let relay = TestRelay::start().await?;
    for keeps_channels in [true, false] {
        let (key, mut listener, _) = listening(&relay).await?;
        let mut kept = None;
        for round in 0..10 {
            let call = relay.send(bid(&key));
            let channel = match kept.take() {
                Some(channel) => channel,
                None => listener.accept().await?,
            };
            let request = receive(&channel).await?.unwrap();
            assert!(request.contains("x-relay-caller: did:key:") && request.contains("content-length: 2"), "{request}");
            assert_eq!(request.contains("connection: close"), !keeps_channels && round > 0);
            for message in ["", &OK[..9], &OK[9..]] {
                channel.send(message.into()).await?;
            }
            match keeps_channels {
                true => kept = Some(channel),
                false => channel.close().await?,
            }
            assert_eq!(call.reply().await?.body(), "ok");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_stalled_download_is_reset_alone() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut listener, _) = listening(&relay).await?;
    let download = Task::spawn(testkit::http::open(relay.address, get(&key, "/large")));
    let channel = listener.accept().await?;
    receive(&channel).await?;
    channel.send("HTTP/1.1 200 OK\r\n\r\n".into()).await?;
    let mut sent = 0;
    while channel.send([0; 16 << 10][..].into()).await.is_ok() {
        sent += 16 << 10;
        assert!(sent < 40 << 20);
    }
    let call = relay.send(bid(&key));
    let channel = listener.accept().await?;
    receive(&channel).await?;
    channel.send(OK.into()).await?;
    assert_eq!(call.reply().await?.body(), "ok");
    assert!(testkit::http::read(download.join().await??).await.is_err(), "it looked complete");
    relay.until_metric("keyrelay_queued_bytes", 0.0).await
}

#[tokio::test]
async fn uploads_to_a_stalled_host_are_held_to_its_queue() -> Result<()> {
    let (relay, start) = (TestRelay::with(|it| it.limits.max_host_queue = 1 << 20).await?, CancellationToken::new());
    let ((key, mut listener, _), mut uploads) = (listening(&relay).await?, Vec::new());
    for _ in 0..12 {
        let zeros = |()| stream::repeat_with(|| Ok(http_body::Frame::data(vec![0; 1 << 16].into()))).take(256);
        let body = frames(stream::once(start.clone().cancelled_owned()).flat_map(zeros));
        uploads.push((relay.send(post(&key, body)), listener.accept().await?));
    }
    start.cancel();
    let (queued, mut last) = (|| relay.metric("keyrelay_queued_bytes"), 0.0);
    until("the uploads to stall", async || {
        tokio::time::sleep(ms(400)).await;
        let now = queued().await;
        std::mem::replace(&mut last, now) == now && now >= f64::from(1 << 20)
    })
    .await?;
    assert!(last < f64::from(2 << 20), "{last}");
    Ok(())
}

#[tokio::test]
async fn our_own_host_waits_for_a_slow_reader() -> Result<()> {
    let (relay, key, taken) = (TestRelay::start().await?, new_key(), Arc::new(AtomicUsize::new(0)));
    let counter = taken.clone();
    let large = move |_| std::future::ready(respond(StatusCode::OK, metered(160, 1 << 16, &counter)));
    let _host = RunningHost::connect(Host::new(relay.url(), key.clone()).transport(Transport::WebRtc), large).await?;
    let download = testkit::http::open(relay.address, get(&key, "/")).await?;
    level(&taken).await?;
    assert!(relay.metric("keyrelay_queued_bytes").await <= f64::from(1 << 20));
    assert_eq!(testkit::http::read(download).await?.body().len(), 10 << 20);
    Ok(())
}

#[tokio::test]
async fn a_bad_offer_is_refused_with_its_reason() -> Result<()> {
    let (relay, offer) = (TestRelay::start().await?, Listener::new().await?.offer.clone());
    let without = |start| offer.split_inclusive('\n').filter(|line| !line.starts_with(start)).collect();
    for (offer, status, reason) in [
        ("hello".to_owned(), 400, "not an SDP offer"),
        (format!("{offer}m=audio 9 UDP/TLS/RTP/SAVPF 0\r\n"), 400, "no media"),
        (without("a=fingerprint"), 400, "fingerprint"),
        (format!("{offer}a={}\r\n", "x".repeat(16 << 10)), 413, "16.0 KiB"),
    ] {
        let reply = post_offer(relay.address, &new_key(), offer).await?;
        assert!(reply.status() == status && json_of(&reply)["message"].as_str().unwrap().contains(reason), "{reply:?}");
    }
    let without_webrtc = TestRelay::with(|it| it.webrtc_listen = None).await?;
    assert_failure(&post_offer(without_webrtc.address, &new_key(), offer).await?, 404, "NotFound");
    Ok(())
}

#[tokio::test]
async fn pending_offers_are_capped_expire_and_aim_the_relay_at_nothing() -> Result<()> {
    let relay = TestRelay::with(|it| {
        (it.limits.max_pending_offers, it.webrtc_advertise) = (1.try_into().unwrap(), "127.0.0.2:99".parse().ok());
    })
    .await?;
    let bystander = UdpSocket::bind("127.0.0.1:0").await?;
    let candidate = format!("a=candidate:9 1 udp 2130706431 127.0.0.1 {} typ host\r\n", bystander.local_addr()?.port());
    let offer = Listener::new().await?.offer.clone() + &candidate;
    let post = async || post_offer(relay.address, &new_key(), offer.clone()).await;
    assert!(str::from_utf8(post().await?.body())?.contains(" 127.0.0.2 99 typ host"));
    assert_failure(&post().await?, 429, "RateLimited");
    pass(31).await;
    assert_eq!(post().await?.status(), 201);
    assert!(bystander.try_recv(&mut [0; 1500]).is_err());
    Ok(())
}

#[tokio::test]
async fn other_addresses_get_places_for_offers_that_one_has_filled() -> Result<()> {
    let relay = TestRelay::with(|it| {
        (it.limits.max_pending_offers, it.trusted_proxies) =
            (2.try_into().unwrap(), vec!["127.0.0.1/32".parse().unwrap()]);
    })
    .await?;
    let offer = Listener::new().await?.offer.clone();
    for (address, status) in [("2001:db8::1", 201), ("2001:db8::2", 201), ("2001:db8::3", 429), ("192.0.2.1", 201)] {
        let key = new_key();
        let query = link_query(&key, &registration(relay.address, &key).await?, &[]);
        let request = http::Request::post(format!("/link/webrtc?{query}")).header("x-forwarded-for", address);
        assert_eq!(relay.send(request.body(offer.clone().into())?).reply().await?.status(), status);
    }
    Ok(())
}

#[tokio::test]
async fn noise_on_the_port_disturbs_no_one() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let host = Host::new(relay.url(), key.clone()).transport(Transport::WebRtc);
    let _host = RunningHost::connect(host, crate::host::hello).await?;
    let noisy = UdpSocket::bind("127.0.0.1:0").await?;
    for len in 0..600 {
        // Starts that look like STUN, like DTLS, and like nothing.
        let mut packet = [&[0, 1, 0, 8, 0x21, 0x12, 0xa4, 0x42][..], &[22, 0xfe, 0xfd], &[]][len % 3].to_vec();
        packet.extend(std::iter::repeat_with(rand::random::<u8>).take(len));
        noisy.send_to(&packet, relay.udp.unwrap()).await?;
        if len % 100 == 0 {
            assert_eq!(relay.send(bid(&key)).reply().await?.body(), "hello");
        }
    }
    Ok(())
}
