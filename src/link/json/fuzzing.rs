//! The harness for the frames of the `json` link.

#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::task::{Context, Poll, Waker};

use base64::Engine;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::frame::{Frame, salvage_request_id};
use super::streams::Streams;
use super::{ALIAS, request, response};
use crate::exchange::{Budget, Request};
use crate::fuzzing::Target;
use crate::identity::BASE64;
use crate::link::registration::SUBSCRIBE_METHOD;

const ID: &str = "a\"1";

/// A frame. Its bytes are also sent as a caller's body, query and header.
pub const LINK_FRAMES: Target = Target { examples, check };

fn examples() -> Vec<String> {
    let headers =
        json!({"host": "a", "content-length": "2", "set-cookie": ["a=1", "b=é"], "connection": "x", "x": "1"});
    let frames = [
        ("request", json!({"method": "POST", "path": "/a%2F", "params": {"q": "a+ &"}, "rawBody": "{}", "body": {}})),
        ("request", json!({"requestId": ID, "method": "PUT", "path": "/", "headers": headers, "body": [1]})),
        ("response", json!({"requestId": ID, "status": 201, "headers": headers, "body": "\u{1}\n"})),
        ("response", json!({"requestId": ID, "contentType": "text/plain", "body": null, "rawBody": "x"})),
        ("subscriptionData", json!({"subscriptionId": ID, "data": "AP8="})),
        ("subscriptionEvent", json!({"subscriptionId": ID, "message": {"seq": 1}})),
        ("subscriptionClose", json!({"subscriptionId": ID, "code": 4001, "reason": "bye"})),
    ];
    let frames = frames.map(|(kind, mut frame)| {
        frame["$type"] = format!("{SUBSCRIBE_METHOD}#{kind}").into();
        frame
    });
    frames.iter().chain([&json!({"$type": ALIAS, "hosts": ["example.com"]})]).map(Value::to_string).collect()
}

fn check(input: &[u8]) -> bool {
    let body = || bytes::Bytes::copy_from_slice(input).into();
    let post = http::Request::post;
    let sent = [post(b"/".to_vec()), post([b"/?", input].concat()), post(b"/".to_vec()).header("x", input)];
    sent.into_iter().flat_map(|head| head.body(body())).for_each(|request| request_survives(&request));

    let Ok(text) = str::from_utf8(input) else { return false };
    let salvaged = salvage_request_id(text);
    let Ok(frame) = Frame::parse(text) else { return false };
    if text.starts_with('{') {
        assert_eq!(salvaged.as_deref(), frame.request_id.as_deref());
    }
    if let Some(names) = frame.aliases(text) {
        assert!(frame.kind().is_empty() && !names.is_empty());
    }
    stream_takes_its_own(&frame);
    request::decode(frame).iter().for_each(request_survives);
    response::decode(Frame::parse(text).unwrap()).into_iter().for_each(response_survives);
    true
}

fn read_back<'a>(written: &'a [u8], kind: &str) -> Frame<'a> {
    let frame = Frame::parse(str::from_utf8(written).unwrap()).unwrap();
    assert_eq!((frame.kind(), frame.request_id.as_deref()), (kind, Some(ID)));
    frame
}

/// The link refuses a request or carries it unchanged, but for the spelling of its query and its length.
fn request_survives(sent: &Request) {
    let Ok(written) = request::encode(ID, sent) else { return };
    let got = request::decode(read_back(&written, "request")).unwrap();
    let meaning = |request: &Request| {
        let query = url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let (query, mut headers) = (query.into_owned().collect::<Vec<_>>(), request.headers().clone());
        headers.remove("content-length");
        (request.method().clone(), request.uri().path().to_owned(), query, headers, request.body().as_whole().cloned())
    };
    assert_eq!(meaning(&got), meaning(sent));
}

fn response_survives(mut sent: http::Response<bytes::Bytes>) {
    assert!((200..600).contains(&sent.status().as_u16()) && sent.headers().len() <= 65);
    let written = response::encode(ID, sent.status(), sent.headers(), sent.body()).unwrap();
    let mut got = response::decode(read_back(&written, "response")).unwrap();
    // The link has one content type, and an empty one means JSON.
    let [sent_type, got_type] = [&mut sent, &mut got].map(|it| it.headers_mut().remove(CONTENT_TYPE).unwrap());
    assert!(sent_type.is_empty() || sent_type == got_type);
    assert_eq!((got.status(), got.headers(), got.body()), (sent.status(), sent.headers(), sent.body()));
}

fn stream_takes_its_own(frame: &Frame<'_>) {
    let (budget, cx) = (Budget::new(usize::MAX), &mut Context::from_waker(Waker::noop()));
    let mut streams = Streams::new(&budget);
    let stream = streams.open(ID, "subscriptionCancel");
    streams.receive(frame);
    let kinds = ["subscriptionData", "subscriptionEvent", "subscriptionClose", "subscriptionCancel"];
    let is_its_own = frame.subscription_id.as_deref() == Some(ID) && kinds.contains(&frame.kind());
    let received = stream.poll_receive(cx);
    assert_eq!((received.is_ready(), budget.used()), (is_its_own, 0));
    match received {
        Poll::Ready(Ok(message)) if message.is_text() => {
            assert_eq!(message.as_text(), frame.message.map(|it| it.get()))
        }
        Poll::Ready(Ok(message)) => {
            let (written, data) = (BASE64.encode(&**message.as_payload()), frame.data.as_deref().unwrap_or_default());
            assert_eq!(written.trim_end_matches('='), data.trim_end_matches('='));
        }
        Poll::Ready(Err(close)) => assert!(close.reason.len() <= 256 && !close.reason.contains(char::is_control)),
        Poll::Pending => {
            drop(stream);
            assert!(streams.poll_outgoing(cx).is_ready(), "the peer is not told that the stream has ended");
        }
    }
}
