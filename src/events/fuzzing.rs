//! The harness for event frames and filters.

#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use serde_json::value::RawValue;
use tokio_websockets::Message;

use super::filter::Members;
use super::frame::{Frame, masked};
use super::hub::{Hub, Peer};
use super::outbox::Outbox;
use super::session::{EventLimits, Session};
use crate::exchange::Budget;
use crate::fuzzing::Target;
use crate::link::wire::End;
use crate::text::one_line;

const PEERS: [&str; 2] = ["did:web:a", "did:web:b"];
static LIMITS: LazyLock<EventLimits> = LazyLock::new(crate::settings::defaults);

/// Frames with `|` between them. A publisher and a watcher, which may not publish, both send each.
pub const EVENTS: Target = Target { examples, check: |input| str::from_utf8(input).is_ok_and(check) };

fn examples() -> Vec<String> {
    let declare = r#"{"type":"declare","event":"e"}"#;
    let guard = r#"{"type":"declare","event":"e","guard":["did:web:c"]}"#;
    let publish = "{\"type\":\"publish\",\"event\":\"e\",\"data\":{\"a\":1.0,\n\"b\":[\"\\u0041\"]}}";
    let about = r#""publisher":"did:web:a","event":"e","filter":{"a":1},"tag":[7]"#;
    let subscribe = format!(r#"{{"type":"subscribe",{about},"firstShot":true,"token":"x"}}"#);
    let unsubscribe = format!(r#"{{"type":"unsubscribe",{about}}}"#);
    vec![
        [declare, &subscribe, publish, &unsubscribe].join("|"),
        [declare, publish, &subscribe, guard, publish, r#"{"type":"goodbye"}"#].join("|"),
    ]
}

/// Whether an event was delivered.
fn check(input: &str) -> bool {
    let (hub, budget) = (Arc::<Hub>::default(), Budget::new(usize::MAX));
    let mut sessions = PEERS.map(|did| {
        let peer = Arc::new(Peer { did: did.into(), outbox: Outbox::new(&budget), is_local: true });
        Session::new(&hub, &LIMITS, peer, did == PEERS[0], budget.clone(), |_, _: &str| {})
    });
    let (mut history, mut has_delivered) = (Vec::new(), false);
    for text in input.split('|') {
        assert!(!masked(text).contains(['\r', '\n']));
        sessions.iter_mut().for_each(|session| session.receive(Message::text(text.to_owned())));
        history.extend(serde_json::from_str::<Frame<'_>>(text));
        for (session, did) in sessions.iter_mut().zip(PEERS) {
            while let Poll::Ready(message) = session.poll_outgoing(&mut Context::from_waker(Waker::noop())) {
                let frames = message.as_text().unwrap().lines().map(|line| serde_json::from_str(line).unwrap());
                for event in frames.filter(|frame: &Frame<'_>| frame.r#type == "event") {
                    check_event(&event, did, &history);
                    has_delivered = true;
                }
            }
        }
    }
    drop(sessions);
    assert_eq!((hub.topic_count(), budget.used()), (0, 0));
    has_delivered
}

/// It was published so, its guard admits the watcher, and a subscription with its tag matches it.
fn check_event(event: &Frame<'_>, watcher: &str, history: &[Frame<'_>]) {
    let sent = |kind: &'static str| history.iter().filter(move |it| it.r#type == kind && it.event == event.event);
    let text = |json: Option<&RawValue>| json.map(|json| one_line(json.get()).collect::<String>());
    let members = |json: Option<&RawValue>| Members::parse(json.map_or("{}", RawValue::get));
    assert_eq!(event.publisher.as_deref(), Some(PEERS[0]));
    let published = sent("publish").find(|publish| text(publish.data) == text(event.data)).unwrap();
    let lists =
        |guard: &RawValue| serde_json::from_str(guard.get()).is_ok_and(|it: Vec<String>| it.contains(&watcher.into()));
    assert!(watcher == PEERS[0] || sent("declare").any(|declare| declare.guard.is_none_or(lists)));
    let data = [published.data, event.data].map(|data| members(data).unwrap_or_default());
    let matches = |filter: Members| data.iter().any(|data| filter.is_within(data));
    assert!(sent("subscribe").any(|it| text(it.tag) == text(event.tag) && members(it.filter).is_some_and(matches)));
}
