//! Our own host, with our relay and with one that has no gate.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use keyrelay::atproto::DirectorySettings;
use keyrelay::client::Caller;
use keyrelay::exchange::{respond, respond_json};
use keyrelay::host::{Event, Host, HostError, Inbox, Origin};
use keyrelay::identity::SecretKey;
use keyrelay::tls::Roots;
use keyrelay::{Handler, Request, Response};
use serde_json::{Value, json};
use testkit::deployed::SUBSCRIBE;
use testkit::http::{Server, free_address};
use tokio::sync::mpsc;
use tokio_websockets::{Message, ServerBuilder, WebSocketStream};

use crate::lifecycle::pass;
use crate::support::*;

pub async fn hello(_: Request) -> Response {
    respond(StatusCode::OK, "hello")
}

pub fn origin_at(url: &str) -> Origin {
    Origin::new(url.parse().unwrap(), &Roots::default())
}

type Link = WebSocketStream<hyper_util::rt::TokioIo<hyper::upgrade::Upgraded>>;

/// A relay that admits anyone on the `json` link alone, checks nothing, and leaves the link to the test.
pub async fn gateless_relay(nonce_len: usize) -> Result<(Server, mpsc::Receiver<Link>)> {
    let (sender, links) = mpsc::channel(4);
    let server = Server::start(move |request: Request| {
        let sender = sender.clone();
        async move {
            if request.method() == "POST" {
                let nonce = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, vec![7; nonce_len]);
                return respond_json(StatusCode::OK, json!({"nonce": nonce}).to_string());
            } else if !request.uri().path().ends_with(SUBSCRIBE) {
                return respond(StatusCode::NOT_FOUND, "404 page not found");
            }
            tokio::spawn(async move {
                let socket = hyper_util::rt::TokioIo::new(hyper::upgrade::on(request).await?);
                let mut link = ServerBuilder::new().serve(socket);
                link.send(Message::text(json!({"$type": format!("{SUBSCRIBE}#registered")}).to_string())).await?;
                anyhow::Ok(sender.send(link).await.is_ok())
            });
            let switch =
                http::Response::builder().status(101).header("connection", "upgrade").header("upgrade", "websocket");
            switch.body("".into()).unwrap()
        }
    });
    Ok((server.await?, links))
}

async fn ask(link: &mut Link, path: &str, headers: Value) -> Result<Value> {
    let request = json!({
        "$type": format!("{SUBSCRIBE}#request"), "requestId": "1", "method": "POST", "path": path,
        "params": {}, "headers": headers, "body": {"n": 1},
    });
    link.send(Message::text(request.to_string())).await?;
    Ok(serde_json::from_slice(soon(link.next()).await?.unwrap()?.as_payload())?)
}

#[tokio::test]
async fn without_a_gate_the_host_believes_no_stamp_and_verifies_for_itself() -> Result<()> {
    let ((relay, mut links), key, caller) = (gateless_relay(64).await?, new_key(), new_key());
    let directory = DirectorySettings { plc_url: relay.url().parse()?, ..Default::default() };
    let host = || Host::new(relay_url(relay.address), key.clone()).directory(directory.clone());
    let stamp =
        async |request: Request| respond(StatusCode::OK, format!("{:?}", request.headers().get("x-relay-caller")));
    let path = format!("/xrpc/{BID}");

    let _lenient = RunningHost::connect(host(), stamp).await?;
    assert_eq!(ask(&mut links.recv().await.unwrap(), &path, json!({"x-relay-caller": ACCOUNT})).await?["body"], "None");

    let _strict = RunningHost::connect(host().verified_only(), stamp).await?;
    let mut link = links.recv().await.unwrap();
    let with = |token| json!({"x-relay-caller": ACCOUNT, "authorization": format!("Bearer {token}")});
    for token in [String::new(), testkit::token(&caller, ACCOUNT, BID), bid_token(&caller, ACCOUNT, &audience_of(&key))]
    {
        assert_eq!(ask(&mut link, &path, with(token)).await?["status"], 401);
    }
    let answer = ask(&mut link, &path, with(testkit::token(&caller, &audience_of(&key), BID))).await?;
    assert_eq!(answer["body"], format!("Some(\"{}\")", caller.did_key()));
    assert_eq!(ask(&mut link, "/xrpc/com.publicdomainrelay.temp.keepalive.ping", json!({})).await?["status"], 204);
    Ok(())
}

#[tokio::test]
async fn a_host_notices_a_silent_relay() -> Result<()> {
    let (relay, mut links) = gateless_relay(64).await?;
    let mut host = RunningHost::connect(Host::new(relay_url(relay.address), new_key()), hello).await?;
    let _never_read = links.recv().await;
    pass(45).await;
    assert!(matches!(host.events.try_recv()?, Event::Disconnected { reason, .. } if reason.contains("pings")));
    Ok(())
}

#[tokio::test]
async fn a_host_waits_for_a_relay_that_is_not_up_and_returns_after_its_restart() -> Result<()> {
    let (address, key) = (free_address()?, new_key());
    let mut host = RunningHost::start(Host::new(relay_url(address), key.clone()), hello);
    assert!(matches!(host.events.recv().await, Some(Event::Disconnected { .. })));
    for _ in 0..2 {
        let mut relay = TestRelay::with(|it| it.listen = address).await?;
        assert_eq!(relay.send(bid(&key)).reply().await?.body(), "hello");
        relay.stop.finish().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_host_stops_at_a_refusal_that_retrying_cannot_mend() -> Result<()> {
    let relay = TestRelay::with(|it| it.allowed_dids = vec![new_key().did_key().into()]).await?;
    let (short_nonces, _links) = gateless_relay(36).await?;
    for (url, cause) in [
        (relay.url(), "allowlist"),
        (relay.url().named("other.test"), "aud must be did:web:localhost"),
        (relay_url(short_nonces.address), "64 bytes"),
    ] {
        let stopped = soon(Host::new(url, new_key()).run(hello, std::future::pending())).await?;
        assert!(matches!(&stopped, Err(HostError::Refused(reason)) if reason.contains(cause)), "{stopped:?}");
    }
    Ok(())
}

pub async fn host_with(relay: &TestRelay, handler: impl Handler) -> Result<(SecretKey, RunningHost)> {
    let key = new_key();
    let host = RunningHost::connect(Host::new(relay.url(), key.clone()), handler).await?;
    Ok((key, host))
}

#[tokio::test]
async fn the_did_document_is_the_origins_if_it_has_one_and_else_ours() -> Result<()> {
    let relay = TestRelay::start().await?;
    let own = r#"{"id": "did:web:own"}"#;
    for (status, body, is_ours) in
        [(200, own, false), (503, "", false), (404, "", true), (200, "<html>", true), (200, "{}", true)]
    {
        let (key, _host) = host_with(&relay, move |_| async move { respond(status.try_into().unwrap(), body) }).await?;
        let reply = relay.send(get(&key, "/.well-known/did.json")).reply().await?;
        if is_ours {
            let document = keyrelay::atproto::DidDocument::parse(&audience_of(&key).parse()?, reply.body()).unwrap();
            assert_eq!(document.signing_key(), Some(key.did_key()));
            let url = relay.url().host_url(&key.did_key().label());
            assert_eq!(["pdr_temp_market", "pdr_temp_compute_event"].map(|id| document.service(id)), [Some(&*url); 2]);
        } else {
            assert_eq!((reply.status().as_u16(), &reply.body()[..]), (status, body.as_bytes()));
        }
    }
    Ok(())
}

#[tokio::test]
async fn an_answer_that_the_json_link_cannot_carry_is_a_502_that_says_why() -> Result<()> {
    let (relay, key) = (TestRelay::start().await?, new_key());
    let binary = async |_| respond(StatusCode::OK, vec![0xff]);
    let _host =
        RunningHost::connect(Host::new(relay.url(), key.clone()).transport(keyrelay::Transport::Json), binary).await?;
    let reply = relay.send(get(&key, "/")).reply().await?;
    assert_eq!(reply.status(), 502);
    assert!(json_of(&reply)["message"].as_str().unwrap().contains("not UTF-8"));
    Ok(())
}

#[tokio::test]
async fn an_origin_that_is_down_is_a_502_that_says_so() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, _host) = host_with(&relay, origin_at(&free_address()?.to_string())).await?;
    let reply = relay.send(bid(&key)).reply().await?;
    assert_eq!((reply.status().as_u16(), &json_of(&reply)["error"]), (502, &json!("OriginUnavailable")));
    Ok(())
}

#[tokio::test]
async fn a_request_cannot_leave_the_exposed_prefix() -> Result<()> {
    let relay = TestRelay::start().await?;
    let origin = Server::start(async |request: Request| respond(StatusCode::OK, request.uri().to_string())).await?;
    let (key, _host) = host_with(&relay, origin_at(&format!("{}/public/", origin.url()))).await?;
    assert_eq!(relay.send(get(&key, "/a?b=c")).reply().await?.body(), "/public/a?b=c");
    assert_eq!(relay.send(get(&key, "/%2e%2E/secret")).reply().await?.status(), 400);
    Ok(())
}

#[tokio::test]
async fn a_caller_reaches_a_key_a_url_and_a_service() -> Result<()> {
    let (relay, key, caller_key) = (TestRelay::start().await?, new_key(), new_key());
    let (inbox, mut deliveries) = Inbox::new();
    let host = Host::new(relay.url(), key.clone()).verified_only();
    let (url, _host) = (host.url(), RunningHost::connect(host, inbox).await?);
    relay.directory.publish(ACCOUNT, &caller_key, "");
    relay.directory.publish("did:plc:receiver", &key, &url);
    let caller =
        Caller::new(relay.url(), caller_key).issuer(ACCOUNT.parse()?).plc_url(relay.directory.server.url().parse()?);
    let caller = Arc::new(caller);
    for target in [key.did_key().to_string(), format!("{url}/xrpc/"), "did:plc:receiver#pdr_temp_market".into()] {
        let (caller, target) = (caller.clone(), target.parse().unwrap());
        let call = Task::spawn(async move { caller.call(&target, &BID.parse().unwrap(), "[2.0]".into()).await });
        let delivery = soon(deliveries.recv()).await?.unwrap();
        assert_eq!((delivery.caller.as_str(), delivery.body.get()), (ACCOUNT, "[2.0]"));
        delivery.accept();
        assert_eq!(call.join().await??.body(), r#"{"ok":true}"#);
    }
    Ok(())
}
