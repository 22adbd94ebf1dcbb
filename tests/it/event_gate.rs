//! The event channel, frame by frame.

use keyrelay::identity::SecretKey;
use serde_json::{Value, json};
use testkit::events::{Channel, card};

use crate::commands::{SERVE, keyrelay};
use crate::docs::{examples, shape};
use crate::support::*;

/// A relay, and a publisher that has declared `e` as public.
async fn stage(relay: &TestRelay) -> Result<(SecretKey, Channel)> {
    let key = new_key();
    let mut publisher = Channel::open(relay.address, &key, true).await?;
    publisher.ask(json!({"type": "declare", "event": "e"}), "declared").await?;
    Ok((key, publisher))
}

async fn watcher(relay: &TestRelay) -> Result<Channel> {
    Channel::open(relay.address, &new_key(), false).await
}

fn subscribe(publisher: &SecretKey, mut extra: Value) -> Value {
    for (name, value) in [("type", "subscribe"), ("publisher", &publisher.did_key().to_string()), ("event", "e")] {
        extra.as_object_mut().unwrap().entry(name).or_insert(value.into());
    }
    extra
}

fn publish(data: Value) -> Value {
    json!({"type": "publish", "event": "e", "data": data})
}

#[tokio::test]
async fn the_examples_are_what_goes_over_the_wire() -> Result<()> {
    let [hello, welcome, declare, declared, publish, subscribe, subscribed, event, refused] =
        &mut examples(include_str!("../../proto/events.md"))[..]
    else {
        panic!()
    };
    let (relay, key, guest) = (TestRelay::start().await?, new_key(), new_key());
    let mut publisher = Channel::without_card(relay.address).await?;
    assert_eq!(shape(&card(&key, true)), shape(hello));
    assert_eq!(shape(&publisher.ask(card(&key, true), "welcome").await?), shape(welcome));
    declare["guard"] = json!([guest.did_key().to_string()]);
    publisher.ask(declare.clone(), "declared").await?;
    publisher.send(publish.clone()).await?;
    assert_eq!(publisher.ask(declare.clone(), "declared").await?, *declared);

    subscribe["publisher"] = key.did_key().to_string().into();
    let mut guest = Channel::open(relay.address, &guest, false).await?;
    assert_eq!(shape(&guest.ask(subscribe.clone(), "subscribed").await?), shape(subscribed));
    assert_eq!(shape(&guest.next("event").await?), shape(event));
    assert_eq!(shape(&watcher(&relay).await?.ask(subscribe.clone(), "refused").await?), shape(refused));
    Ok(())
}

#[tokio::test]
async fn nothing_but_a_good_card_opens_a_channel() -> Result<()> {
    let (allowed, stranger) = (new_key(), new_key());
    let relay = TestRelay::with(|settings| {
        (settings.allowed_dids, settings.timeouts.head_timeout) = (vec![allowed.did_key().into()], ms(500));
    })
    .await?;
    let with_token = |token: Value| json!({"type": "hello", "token": token});
    for (first, reason) in [
        (subscribe(&allowed, json!({})), "must be a hello"),
        (with_token(7.into()), "must be a hello"),
        (with_token(testkit::token(&allowed, "did:web:other.test", "dev.keyrelay.events").into()), "aud"),
        (with_token(testkit::token(&allowed, "did:web:localhost", BID).into()), "lxm"),
        (card(&stranger, true), "allowlist"),
    ] {
        let mut channel = Channel::without_card(relay.address).await?;
        let message = channel.ask(first, "refused").await?["message"].to_string();
        assert!(message.contains(reason), "{message}");
        assert_eq!(channel.closed().await?.0, 1008);
    }
    for (first, code) in
        [(Some(with_token("x".repeat(17_000).into())), 1009), (Some(json!({"type": "goodbye"})), 1000), (None, 1008)]
    {
        let mut channel = Channel::without_card(relay.address).await?;
        if let Some(first) = first {
            channel.send(first).await?;
        }
        assert_eq!(channel.closed().await?.0, code);
    }
    let mut watcher = Channel::open(relay.address, &stranger, false).await?;
    watcher.ask(json!({"type": "declare", "event": "e"}), "refused").await?;
    Channel::open(relay.address, &allowed, true).await.map(drop)
}

#[tokio::test]
async fn events_are_stamped_and_no_watcher_changes_what_another_sees() -> Result<()> {
    let relay = TestRelay::start().await?;
    let ((key, mut publisher), (_, mut impostor)) = (stage(&relay).await?, stage(&relay).await?);
    let (mut picky, mut plain) = (watcher(&relay).await?, watcher(&relay).await?);
    let tag = json!({"data": "forged", "x": "\"}\n"});
    let greedy = subscribe(&key, json!({"filter": {"n": 2}, "tag": tag, "hard": true}));
    assert!(picky.ask(greedy, "warning").await?["message"].to_string().contains("hard"));
    picky.next("subscribed").await?;
    plain.ask(subscribe(&key, json!({})), "subscribed").await?;

    impostor.send(subscribe(&key, publish("forged".into()))).await?;
    impostor.ask(json!({"type": "declare", "event": "e"}), "declared").await?;
    for n in 1..=3 {
        publisher
            .send(json!({"type": "publish", "event": "e", "publisher": ACCOUNT, "seq": 9, "data": {"n": n}}))
            .await?;
    }
    for n in 1..=3 {
        let event = plain.next("event").await?;
        assert_eq!((&event["data"], &event["seq"], event.get("tag")), (&json!({"n": n}), &json!(n), None));
        assert_eq!(event["publisher"], key.did_key().to_string());
    }
    let event = picky.next("event").await?;
    assert_eq!((&event["data"], &event["tag"]), (&json!({"n": 2}), &tag));
    Ok(())
}

#[tokio::test]
async fn a_repeat_takes_no_room_and_a_wider_subscription_replaces_the_narrower() -> Result<()> {
    let relay = TestRelay::with(|settings| settings.events.max_subscriptions = 2).await?;
    let ((key, mut publisher), mut watcher) = (stage(&relay).await?, watcher(&relay).await?);
    publisher.send(publish(json!({"a": 1, "b": 2}))).await?;
    relay.until_metric(r#"keyrelay_events_total{stage="published"}"#, 1.0).await?;
    let with = |filter: Value| subscribe(&key, json!({"filter": filter, "tag": "t", "firstShot": true}));
    let withdraw = |filter: Value| subscribe(&key, json!({"type": "unsubscribe", "filter": filter, "tag": "t"}));

    watcher.ask(with(json!({"a": 1, "b": 2})), "subscribed").await?;
    watcher.next("event").await?;
    watcher.ask(with(json!({"b": 2, "a": 1})), "subscribed").await?;
    watcher.ask(with(json!({"c": 3})), "subscribed").await?;
    assert!(watcher.ask(with(json!({"d": 4})), "refused").await?["message"].to_string().contains("at most 2"));
    assert!(
        watcher.ask(with(json!({"c": "x".repeat(3000)})), "refused").await?["message"].to_string().contains("bytes")
    );
    watcher.ask(with(json!({"a": 1})), "subscribed").await?;
    watcher.next("event").await?;
    watcher.ask(withdraw(json!({"a": 1, "b": 2})), "refused").await?;

    publisher.send(publish(json!({"a": 1, "b": 2}))).await?;
    assert_eq!(watcher.next("event").await?["seq"], 2);
    watcher.ask(withdraw(json!({"a": 1})), "unsubscribed").await?;
    for data in [json!({"a": 1}), json!({"c": 3})] {
        publisher.send(publish(data)).await?;
    }
    assert_eq!(watcher.next("event").await?["seq"], 4);
    Ok(())
}

#[tokio::test]
async fn a_guard_holds_for_those_who_came_before_it() -> Result<()> {
    let (relay, key, keys) = (TestRelay::start().await?, new_key(), [(); 3].map(|()| new_key()));
    let mut watchers = Vec::new();
    for own in &keys {
        let mut watcher = Channel::open(relay.address, own, false).await?;
        watcher.ask(subscribe(&key, json!({})), "subscribed").await?;
        watchers.push(watcher);
    }
    let mut publisher = Channel::open(relay.address, &key, true).await?;
    for count in [2, 1] {
        let guard: Vec<_> = keys[..count].iter().map(|key| key.did_key().to_string()).collect();
        publisher.ask(json!({"type": "declare", "event": "e", "guard": guard}), "declared").await?;
        publisher.send(publish(count.into())).await?;
        for listed in &mut watchers[..count] {
            assert_eq!(listed.next("event").await?["data"], count);
        }
        watchers[count].next("refused").await?;
    }
    for left_out in &mut watchers[1..] {
        left_out.ask(subscribe(&key, json!({"firstShot": true})), "refused").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_frame_that_cannot_be_routed_closes_the_channel_and_all_it_held_goes() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (tasks, topics) = (relay.metric("keyrelay_tasks").await, relay.metric("keyrelay_event_topics").await);
    for frame in [
        json!([]),
        json!({"type": "shout"}),
        json!({"type": "subscribe", "event": "e"}),
        json!({"type": "publish", "event": 7}),
    ] {
        let (_, mut channel) = stage(&relay).await?;
        channel.ask(subscribe(&new_key(), json!({})), "subscribed").await?;
        channel.ask(json!({"type": "publish", "event": "undeclared"}), "refused").await?;
        channel.send(frame).await?;
        assert_eq!(channel.closed().await?.0, 1008);
    }
    let (_, mut channel) = stage(&relay).await?;
    channel.send(publish("x".repeat(300_000).into())).await?;
    assert_eq!(channel.closed().await?.0, 1009);
    drop(channel);
    relay.until_metric("keyrelay_event_channels", 0.0).await?;
    relay.until_metric("keyrelay_event_topics", topics).await?;
    until("tasks to end", async || relay.metric("keyrelay_tasks").await <= tasks).await
}

#[tokio::test]
async fn a_slow_watcher_is_cut_off_and_delays_no_one() -> Result<()> {
    let relay = TestRelay::with(|settings| settings.events.max_watcher_backlog = 1 << 20).await?;
    let (key, mut publisher) = stage(&relay).await?;
    let (mut slow, mut quick) = (watcher(&relay).await?, watcher(&relay).await?);
    for watcher in [&mut slow, &mut quick] {
        watcher.ask(subscribe(&key, json!({})), "subscribed").await?;
    }
    for seq in 1..=150 {
        publisher.send(publish("x".repeat(100_000).into())).await?;
        assert_eq!(quick.next("event").await?["seq"], seq);
    }
    assert_eq!(slow.closed().await?, (1008, "too slow: events were dropped".into()));
    Ok(())
}

#[tokio::test]
async fn repeated_faults_make_one_line_without_secrets_and_the_relay_stops_cleanly() -> Result<()> {
    let mut serve = keyrelay(SERVE)?;
    let address = serve.said("listening on").await?.split(' ').next().unwrap().parse()?;
    for _ in 0..20 {
        let early = json!({"type": "command", "kw": [{"Api_Key": "hunter2"}], "line": "help password=hunter2"});
        Channel::without_card(address).await?.ask(early, "refused").await?;
    }
    let mut open = Channel::open(address, &new_key(), false).await?;
    for _ in 0..20 {
        open.ask(subscribe(&new_key(), json!({"type": "unsubscribe"})), "refused").await?;
    }
    let _silent = Channel::without_card(address).await?;
    serve.terminate()?;
    assert_eq!((open.closed().await?.0, serve.exit_code().await?), (1001, 0));
    let log = serve.err();
    assert!(
        log.matches("event frame refused").count() == 2 && log.contains("password=***") && !log.contains("hunter2"),
        "{log}"
    );
    Ok(())
}

#[tokio::test]
async fn a_publisher_goes_on_once_the_channel_that_took_over_has_closed() -> Result<()> {
    let relay = TestRelay::start().await?;
    let ((key, mut first), mut watcher) = (stage(&relay).await?, watcher(&relay).await?);
    watcher.ask(subscribe(&key, json!({})), "subscribed").await?;
    let mut second = Channel::open(relay.address, &key, true).await?;
    second.ask(json!({"type": "declare", "event": "e"}), "declared").await?;
    first.next("refused").await?;
    first.ask(publish(1.into()), "refused").await?;
    drop(second);
    relay.until_metric("keyrelay_event_channels", 2.0).await?;
    first.send(publish(2.into())).await?;
    assert_eq!(watcher.next("event").await?["data"], 2);
    Ok(())
}

#[tokio::test]
async fn one_address_cannot_take_the_whole_budget() -> Result<()> {
    let relay = TestRelay::with(|it| it.limits.max_total_unread = 40_000).await?;
    let (frame, mut channels) = (json!({"type": "declare", "event": "e"}), Vec::new());
    for _ in 0..30_000 / (1024 + 4 * frame.to_string().len()) {
        channels.push(stage(&relay).await?);
    }
    Channel::open(relay.address, &new_key(), true).await?.ask(frame, "refused").await.map(drop)
}
