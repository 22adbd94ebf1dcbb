//! Dialling the listeners that the operator has named, ahead of any traffic.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::ledger::Ledger;
use super::offers;
use crate::backoff::Backoff;
use crate::identity::{AtUri, Did, Label};
use crate::link::Link;
use crate::link::webrtc::records::new_tid;
use crate::link::webrtc::records::sealed::{ANSWER, DialFailure, Envelope, LISTEN, OFFER};
use crate::link::webrtc::{Driver, Port, Sender};
use crate::relay::admission::Admitted;
use crate::relay::control::connected::Connected;
use crate::relay::registry::Host;
use crate::relay::{State, admission};
use crate::text::causes;

const ANSWER_DEADLINE: Duration = Duration::from_secs(45);
const FIRST_POLL_AFTER: Duration = Duration::from_millis(100);
const POLL_EVERY: Duration = Duration::from_secs(1);
/// Each dial costs two repo writes, which a PDS rations, and one of the listener's few places.
const PAUSE_CEILINGS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));

/// A listener to dial: its repo, and after a `#` the name of its listen record if that is not `market`.
#[derive(Debug, Clone)]
pub struct Route {
    listen: AtUri,
    label: Label,
}

impl FromStr for Route {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (did, name) = text.trim().split_once('#').unwrap_or((text.trim(), "market"));
        let listen = did.parse().and_then(|did: Did| AtUri::new(&did, LISTEN, name)).ok();
        let route = listen.zip(Label::of_repo(did)).map(|(listen, label)| Self { listen, label });
        route.ok_or(
            "write a did:plc, or a did:web with no port, and then #name if its listen record is not named market",
        )
    }
}

/// Keeps the route's link up until the relay shuts down.
pub async fn keep_dialled(relay: Arc<State>, route: Route) {
    let (Some(ledger), Some(offers)) = (&relay.ledger, &relay.offers) else { return };
    let (host, mut backoff) = (relay.registry.find_or_add(route.label.clone()), Backoff::between(PAUSE_CEILINGS));
    while !relay.draining.is_cancelled() {
        host.expect_link();
        let Some(dialled) = relay.draining.run_until_cancelled(dial(&relay, ledger, &offers.port, &host, &route)).await
        else {
            return;
        };
        relay.metrics.count_dial(dialled.as_ref().map_or_else(<&str>::from, |_| "connected"));
        match dialled {
            Ok((admitted, sender, mut driver)) => {
                let mut connected =
                    Connected::new(relay.clone(), host.clone().register(admitted, Link::WebRtc(Box::new(sender))));
                let since = Instant::now();
                connected.ended = Some(driver.run(&mut connected.registration.goodbye).await);
                backoff.note_link_lasted(since.elapsed());
            }
            Err(failure) => {
                relay.faults.log((&failure).into(), &format!("cannot dial {}: {failure}", route.listen.repo()))
            }
        }
        relay.draining.run_until_cancelled(sleep(backoff.next_pause())).await;
    }
}

async fn dial(
    relay: &State,
    ledger: &Arc<Ledger>,
    port: &Port,
    host: &Host,
    route: &Route,
) -> Result<(Admitted, Sender, Driver), DialFailure> {
    let (listener, repos) = (route.listen.repo(), relay.gate.trust.repos());
    let admitted = admission::admit_route(relay, listener)
        .await
        .map_err(|failure| DialFailure::Forbidden(failure.message.into()))?;
    // Read anew each time, since the listener replaces its certificate.
    let listen = repos.get(&route.listen).await.map_err(|error| DialFailure::RepoUnavailable(error.to_string()))?;
    let envelope = Envelope::to(&listen.ok_or(DialFailure::NoListenRecord)?.value)?;
    let (offer, dialling) = port.offer().await.map_err(|error| DialFailure::NoOffer(error.to_string()))?;

    let tid = new_tid();
    let answer_uri = AtUri::new(listener, ANSWER, &format!("{}.{tid}", ledger.did()))
        .map_err(|_| DialFailure::NoOffer("the relay's DID cannot be part of a record key".into()))?;
    let written =
        ledger.write(OFFER, format!("{listener}.{tid}"), &envelope.offer_record(route.listen.rkey(), &offer)?).await;
    let _offer = written.map_err(|error| DialFailure::NoOffer(causes(&error)))?;
    let poll = async {
        let mut pause = FIRST_POLL_AFTER;
        loop {
            sleep(pause).await;
            if let Ok(Some(answer)) = repos.get(&answer_uri).await {
                return answer.value;
            }
            pause = POLL_EVERY.min(pause * 3 / 2);
        }
    };
    let answer = envelope.open(&timeout(ANSWER_DEADLINE, poll).await.map_err(|_| DialFailure::NoAnswer)?)?;
    let connecting = dialling.connect(&answer, relay.settings.directory.allow_private_addresses, &host.budgets);
    let (sender, driver) =
        timeout(offers::CONNECT_DEADLINE, connecting).await.map_err(|_| DialFailure::NotConnected)??;
    Ok((admitted, sender, driver))
}
