//! What deployed hosts are sent, and what becomes of their answers.

use futures_util::SinkExt;
use serde_json::json;
use tokio_websockets::Message;

use crate::support::*;

#[tokio::test]
async fn a_request_frame_suits_every_generation_of_host() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let request = to(&key, "PUT", "/a%2Fb/../c?q=1+%2B%C3%A9&flag").header("cookie", "a=1").header("cookie", "b=2");
    let _call = relay.send(request.body("not \"json\"\0".into())?);
    let frame = host.next("request").await?;
    assert_eq!((&frame["path"], &frame["params"]), (&json!("/a%2Fb/../c"), &json!({"q": "1 +é", "flag": ""})));
    assert_eq!((&frame["rawBody"], frame.get("body")), (&json!("not \"json\"\0"), Some(&json!(null))));
    assert_eq!(frame["headers"]["cookie"], "a=1; b=2");

    let _call = relay.send(post(&key, ""));
    let frame = host.next("request").await?;
    assert_eq!((&frame["rawBody"], frame.get("body")), (&json!(""), None));
    Ok(())
}

#[tokio::test]
async fn each_form_of_answer_reaches_the_caller() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    for (answer, body, content_type) in [
        (json!({"status": 0}), "", "application/json"),
        (json!({"body": null, "contentType": ""}), "null", "application/json"),
        (json!({"body": null, "rawBody": "raw", "headers": {"Content-Type": "text/csv"}}), "raw", "text/csv"),
        (
            json!({"body": "a\"é\n", "contentType": "text/plain", "headers": {"content-length": "1"}}),
            "a\"é\n",
            "text/plain",
        ),
        (json!({"body": [1, {}], "headers": null, "future": 1}), "[1,{}]", "application/json"),
    ] {
        let call = relay.send(get(&key, "/"));
        host.answer(answer).await?;
        let reply = call.reply().await?;
        assert_eq!(
            (reply.status().as_u16(), &reply.body()[..], header(&reply, "content-type")),
            (200, body.as_bytes(), content_type)
        );
        assert_eq!(header(&reply, "access-control-allow-origin"), "*");
    }
    Ok(())
}

#[tokio::test]
async fn a_host_sets_no_header_that_is_invalid_or_holds_for_its_neighbours() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let call = relay.send(get(&key, "/"));
    let headers = json!({
        "alt-svc": "clear", "strict-transport-security": "max-age=0", "transfer-encoding": "chunked", "proxy-x": "1",
        "split": "a\r\nb: c", "no token": "1", "number": 1, "long": "x".repeat(8193), "set-cookie": "a=1;  DOMAIN =x",
        "clear-site-data": "\"cookies\"", "kept": ["1", 2, "3"],
    });
    host.answer(json!({"headers": headers})).await?;
    let reply = call.reply().await?;
    let mut names: Vec<_> = reply.headers().iter().map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(names, ["access-control-allow-origin", "content-length", "content-type", "date", "kept", "kept"]);
    Ok(())
}

#[tokio::test]
async fn a_bad_answer_fails_its_own_request_only() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    for status in [json!(101), json!(600), json!(-1), json!("200")] {
        host.socket.send(Message::text("{ not json")).await?;
        let call = relay.send(get(&key, "/"));
        host.answer(json!({"status": status})).await?;
        call.fails(502, "BadHostResponse").await?;
    }
    Ok(())
}

#[tokio::test]
async fn what_the_link_would_damage_is_refused() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    for request in [
        get(&key, "/?a=%FF"),
        get(&key, "/?a=1&%61=2"),
        to(&key, "GET", "/").body("body".into())?,
        to(&key, "GET", "/").header("latin", &b"caf\xe9"[..]).body("".into())?,
    ] {
        relay.send(request).fails(422, "UnsupportedByHost").await?;
    }
    assert!(relay.send(post(&key, "\0".repeat(11 << 20))).fails(413, "PayloadTooLarge").await?.contains("64 MiB"));
    let _call = relay.send(get(&key, "/next"));
    assert_eq!(host.next("request").await?["path"], "/next");
    Ok(())
}

#[tokio::test]
async fn a_preflight_is_answered_for_any_name() -> Result<()> {
    let relay = TestRelay::with(|it| it.timeouts.reconnect_grace = ms(0)).await?;
    let (key, _host) = relay.deployed_host(&[]).await?;
    for name in [name_of(&key), name_of(&new_key()), "localhost".into()] {
        let request = http::Request::options(format!("/xrpc/{BID}")).header("host", name);
        let reply = relay
            .send(request.header("access-control-request-headers", "authorization").body("".into())?)
            .reply()
            .await?;
        assert_eq!((reply.status().as_u16(), header(&reply, "access-control-allow-headers")), (204, "authorization"));
    }
    Ok(())
}
