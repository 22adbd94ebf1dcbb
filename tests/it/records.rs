//! Listeners that signal through records on a real PDS. The far end is aiortc and the `age` command.

use std::net::SocketAddr;
use std::time::Instant;

use keyrelay::identity::Label;
use serde_json::{Value, json};
use testkit::http::metric;
use testkit::process::Process;

use crate::commands::{finished, keyrelay};
use crate::pds::{Pds, User};
use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/listener");
const INGRESS: &str = "com.publicdomainrelay.temp.ingress.webRTC";
const OFFER: &str = "computer.socialweb.ingress.offer";

struct Served {
    process: Process,
    address: SocketAddr,
    admin: SocketAddr,
}

impl Served {
    async fn start(pds: &Pds, account: &User, flags: &str) -> Result<Self> {
        let listeners = "--listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --webrtc-listen 127.0.0.1:0";
        let process = keyrelay(
            format!("serve {listeners} --account {} {} {flags}", account.account_file.display(), pds.flags()).trim(),
        )?;
        let admin = process.said("metrics are at http://").await?.trim_end_matches("/metrics").parse()?;
        Ok(Self { address: process.said("listening on").await?.parse()?, process, admin })
    }

    /// Posts a bid that is addressed to the listener's repo, and returns who sent it and the reply.
    async fn call(&self, listener: &User, len: usize) -> Result<(String, testkit::http::Reply)> {
        let caller = new_key();
        let mut request =
            bid_with(&caller, &testkit::token(&caller, &format!("{}#pdr_temp_market", listener.did), BID));
        request.headers_mut().insert("host", format!("{}.localhost", Label::of(&listener.did)).parse()?);
        let reply =
            testkit::http::send(self.address, request.map(|_| ("{}".to_owned() + &" ".repeat(len - 2)).into())).await?;
        Ok((caller.did_key().to_string(), reply))
    }

    async fn assert_reaches(&self, listener: &User, channel: &str) -> Result<()> {
        for len in [2, 100_000, 2, 2] {
            let (caller, reply) = self.call(listener, len).await?;
            assert_eq!(
                json_of(&reply),
                json!({"channel": channel, "caller": caller, "len": len}),
                "{}",
                self.process.err()
            );
        }
        Ok(())
    }
}

fn python(pds: &Pds, listener: &User, relay: &User, role: &str) -> Result<Process> {
    let args = format!("{FOLDER}/listener.py {} {} {} {} {role}", pds.url, listener.did, listener.token, relay.did);
    Process::start(format!("{FOLDER}/.venv/bin/python"), args.split_whitespace())
}

async fn until_count(pds: &Pds, user: &User, collection: &str, count: usize) -> Result<()> {
    until(&format!("{count} of {collection}"), async || pds.count(user, collection).await.unwrap() == count).await
}

#[tokio::test]
#[ignore = "needs the PDS and aiortc, which .ci/install installs"]
async fn the_relay_answers_an_offer_record_and_refuses_wrong_ones() -> Result<()> {
    let pds = Pds::start().await?;
    let (account, listener) = (pds.signed_in("relay").await?, pds.create_account("listener").await?);
    let relay = Served::start(&pds, &account, "").await?;
    let offer = |fault: &str| python(&pds, &listener, &account, &format!("offers http://{} {fault}", relay.address));
    for (fault, reason) in
        [("repo", "record in"), ("peer", "peer is not"), ("id", "ingress id"), ("changed", "has been changed")]
    {
        let refusal: Value = serde_json::from_str(&offer(fault)?.line(0).await?)?;
        assert!(refusal["error"] == "Forbidden" && refusal["message"].to_string().contains(reason), "{refusal}");
    }
    assert_eq!(metric(relay.admin, r#"keyrelay_registrations_total{outcome="Forbidden"}"#).await?, 4.0);
    assert_eq!(pds.count(&account, INGRESS).await?, 0);

    let connected = offer("")?;
    connected.line(0).await?;
    relay.process.said("host connected").await?;
    relay.assert_reaches(&listener, "xrpc").await?;
    until_count(&pds, &account, INGRESS, 0).await?;

    offer("abandon")?.line(0).await?;
    drop(relay);
    assert_eq!(pds.count(&account, INGRESS).await?, 1);
    let _after_the_crash = Served::start(&pds, &account, "").await?;
    until_count(&pds, &account, INGRESS, 0).await
}

#[tokio::test]
#[ignore = "needs the PDS, which .ci/install installs"]
async fn listen_plays_the_listener_if_policy_admits_its_repo() -> Result<()> {
    let pds = Pds::start().await?;
    let (account, listener, stranger) =
        (pds.signed_in("relay").await?, pds.signed_in("listener").await?, pds.signed_in("stranger").await?);
    let relay = Served::start(&pds, &account, &format!("--allowed-dids {}", listener.did)).await?;
    let command = |user: &User| {
        format!("listen --announce {} --relay http://{} {}", user.account_file.display(), relay.address, pds.flags())
    };
    assert!(finished(&command(&stranger), 1).await?.err().contains("not in allowlist"));

    let listen = keyrelay(&command(&listener))?;
    assert_eq!(listen.line(0).await?, relay_url(relay.address).host_url(&Label::of(&listener.did)));
    assert_eq!(pds.record(&serde_json::from_str(&listen.line(1).await?)?).await?["mode"], "listen");
    let (caller, reply) = relay.call(&listener, 2).await?;
    assert!(reply.status() == 200 && listen.line(2).await?.contains(&caller));
    until_count(&pds, &listener, INGRESS, 1).await
}

#[tokio::test]
#[ignore = "needs the PDS, aiortc and age, which .ci/install installs"]
async fn the_relay_dials_its_routes_and_no_one_else() -> Result<()> {
    let pds = Pds::start().await?;
    let (account, mut users, mut listeners) = (pds.signed_in("relay").await?, Vec::new(), Vec::new());
    for fault in ["none", "fingerprint", "recipient", "silent", "unrouted"] {
        let user = users.push_mut(pds.create_account(&format!("fault-{fault}")).await?);
        listeners.push_mut(python(&pds, user, &account, &format!("answers {fault}"))?).line(0).await?;
    }
    let routes = |users: &[User]| {
        format!("--webrtc-route {}", users.iter().map(|user| &*user.did).collect::<Vec<_>>().join(","))
    };
    let started = Instant::now();
    let relay = Served::start(&pds, &account, &routes(&users[..1])).await?;
    relay.process.said("host connected").await?;
    println!("from the relay's start to a dialled link: {:.0?}", started.elapsed());
    relay.assert_reaches(&users[0], "market").await?;
    until_count(&pds, &account, OFFER, 0).await?;
    drop(relay);

    let mut relay = Served::start(&pds, &account, &format!("{} --reconnect-grace 200ms", routes(&users[1..4]))).await?;
    for user in &users[1..] {
        assert_failure(&relay.call(user, 2).await?.1, 503, "HostOffline");
    }
    // The silent listener is given 45 s.
    for (outcome, wait) in [("WrongFingerprint", 0), ("BadAnswer", 0), ("NoAnswer", 44_000)] {
        tokio::time::sleep(ms(wait).saturating_sub(started.elapsed())).await;
        let series = format!("keyrelay_dials_total{{outcome=\"{outcome}\"}}");
        until(outcome, async || metric(relay.admin, &series).await.unwrap() > 0.0).await?;
    }
    assert_eq!(pds.count(&users[4], "computer.socialweb.ingress.answer").await?, 0);
    relay.process.terminate()?;
    assert_eq!((relay.process.exit_code().await?, pds.count(&account, OFFER).await?), (0, 0));
    Ok(())
}

#[tokio::test]
async fn without_an_account_these_features_are_off_and_say_why() -> Result<()> {
    let relay = TestRelay::start().await?;
    assert!(
        relay
            .send(http::Request::get("/link/webrtc/records").body("".into())?)
            .fails(404, "NotFound")
            .await?
            .contains("--account")
    );
    let message = finished(&format!("{} --webrtc-route {ACCOUNT}", crate::commands::SERVE), 1).await?.err();
    assert!(message.contains("needs --account") && message.contains("needs --webrtc-listen"), "{message}");
    Ok(())
}
