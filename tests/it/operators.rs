//! Who has an operator, and what that means for a link.

use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use keyrelay::Transport;
use keyrelay::atproto::{DirectorySettings, Repos, Resolver};
use keyrelay::host::{Event, Host, HostError};
use keyrelay::identity::{Did, SecretKey, StrongRef};
use keyrelay::tls::Roots;
use keyrelay::trust::collection::{ACCEPT, ASSOCIATION, KEYS, RECEIPT, RELEASE, TERMINATION};
use keyrelay::trust::{Denial, Kind, Trust, TrustSettings, rkey};
use serde_json::{Value, json};
use testkit::deployed::{DeployedHost, SUBSCRIBE, link_query, registration};
use testkit::directory::Directory;

use crate::commands::finished;
use crate::support::*;

const OPERATOR: &str = "did:plc:operator";
const SUBJECT: &str = "did:plc:subject";
const BIDDER: &str = "did:plc:bidder";
const ROLE: &str = "requester_associate";

fn did(text: &str) -> Did {
    text.parse().unwrap()
}

pub fn trust(directory: &Directory, adjust: impl FnOnce(&mut TrustSettings)) -> Trust {
    let plc_url = directory.server.url().parse().unwrap();
    let resolver = Resolver::new(
        DirectorySettings { plc_url, allow_private_addresses: true, ..Default::default() },
        &Roots::default(),
    );
    let mut settings = TrustSettings::default();
    settings.operator = vec![did(OPERATOR)];
    adjust(&mut settings);
    Trust::new(Repos::new(resolver.unwrap(), &Roots::default()).unwrap(), settings)
}

/// Writes the market's records by hand.
struct Market<'a>(&'a Directory);

impl Market<'_> {
    fn account(&self, repo: &str) -> SecretKey {
        let key = new_key();
        self.0.publish(repo, &key, &self.0.server.url());
        key
    }

    fn mirror(&self, subject: &str, authority: &str, proof: Option<Value>) {
        self.account(subject);
        self.account(authority);
        let mut mirror = json!({"keyId": subject, "challenge": format!(" {authority} "), "service": ROLE});
        proof.into_iter().for_each(|proof| mirror["proof"] = proof);
        self.0.put(subject, KEYS, rkey::MIRROR, mirror);
    }

    fn claim(&self, repo: &str, rkey: &str) -> Value {
        self.0.put(repo, KEYS, rkey, json!({"keyId": SUBJECT, "challenge": OPERATOR, "service": ROLE}))
    }

    fn associate(&self, authority: &str, subject: &str, mut scope: Value) -> Value {
        (scope["subject"], scope["service"]) = (subject.into(), ROLE.into());
        self.0.put(authority, ASSOCIATION, &rkey::claim(ROLE, &did(subject)), scope)
    }

    /// A running contract, and its receipt.
    fn contract(&self, requester: &str) -> (Value, Value) {
        self.account(BIDDER);
        let bid = json!({"uri": format!("at://{BIDDER}/com.example.bid/1"), "cid": "b"});
        let accept = self.0.put(requester, ACCEPT, "1", json!({"bid": bid}));
        (
            accept.clone(),
            self.0.put(BIDDER, RECEIPT, &rkey::receipt(&StrongRef::of(&accept).unwrap()), json!({"accept": accept})),
        )
    }

    /// Makes `subject` a guest of `authority` for an hour, and returns the receipt.
    fn guest(&self, authority: &str, subject: &str) -> Value {
        let (contract, receipt) = self.contract(authority);
        let proof =
            self.associate(authority, subject, json!({"contract": contract, "expiresAt": time_in(ms(3_600_000))}));
        self.mirror(subject, authority, Some(proof));
        receipt
    }

    fn bound_key(&self, repo: &str) -> SecretKey {
        let key = new_key();
        self.0.put(
            repo,
            KEYS,
            &rkey::signer_binding(&did(repo), key.did_key()),
            json!({"keyId": key.did_key().as_str(), "challenge": repo}),
        );
        key
    }
}

fn time_in(delay: Duration) -> String {
    humantime::format_rfc3339_millis(SystemTime::now() + delay).to_string()
}

type Case = (&'static str, fn(&Market<'_>), fn(&mut TrustSettings));

/// Each case's text is in its verdict: the operator, or the reason for having none.
async fn judge(cases: &[Case]) -> Result<()> {
    for (index, (expected, write, adjust)) in cases.iter().enumerate() {
        let directory = Directory::start().await?;
        Market(&directory).mirror(SUBJECT, OPERATOR, None);
        write(&Market(&directory));
        let verdict = match trust(&directory, adjust).standing(&did(SUBJECT), None).await {
            Ok(standing) => format!("owned by {}", standing.operator),
            Err(denial) => denial.to_string(),
        };
        assert!(verdict.contains(expected), "case {index}: {verdict}");
    }
    Ok(())
}

const OWNED: &str = "owned by did:plc:operator";
const CLAIM_RKEY: &str = "requester_associate-did-plc-subject";

#[tokio::test]
async fn both_repos_must_agree() -> Result<()> {
    judge(&[
        ("no claim or association", |_| {}, |_| {}),
        ("no claim or association", |it| _ = it.claim(SUBJECT, CLAIM_RKEY), |_| {}),
        (OWNED, |it| _ = it.claim(OPERATOR, CLAIM_RKEY), |_| {}),
        (OWNED, |it| _ = it.associate(OPERATOR, SUBJECT, json!({})), |_| {}),
        ("no mirror", |it| (_, _) = (it.claim(OPERATOR, CLAIM_RKEY), it.0.records().repos.pop_last()), |_| {}),
        ("not an operator here", |it| _ = it.claim(OPERATOR, CLAIM_RKEY), |it| it.operator = vec![did(BIDDER)]),
        ("only contract-scoped", |it| _ = it.claim(OPERATOR, CLAIM_RKEY), |it| it.require_contract = true),
        ("no claim", |it| _ = it.claim(OPERATOR, CLAIM_RKEY), |it| it.association_kinds = vec![Kind::Association]),
        (
            OWNED,
            |it| {
                (0..250).for_each(|index| _ = it.0.put(OPERATOR, KEYS, &index.to_string(), json!({})));
                it.claim(OPERATOR, "on-the-third-page");
            },
            |_| {},
        ),
    ])
    .await
}

fn post(market: &Market<'_>, text: &str, mentions: usize) {
    let features = vec![json!({"$type": "app.bsky.richtext.facet#mention", "did": SUBJECT}); mentions];
    let post =
        market.0.put(OPERATOR, "app.bsky.feed.post", "1", json!({"text": text, "facets": [{"features": features}]}));
    market.mirror(SUBJECT, OPERATOR, Some(post));
}

#[tokio::test]
async fn a_proof_decides_alone() -> Result<()> {
    let posts = |settings: &mut TrustSettings| settings.association_kinds = vec![Kind::BskyPost];
    judge(&[
        (OWNED, |it| it.mirror(SUBJECT, OPERATOR, Some(it.claim(OPERATOR, "any"))), |_| {}),
        ("not a record in", |it| it.mirror(SUBJECT, OPERATOR, Some(it.claim(SUBJECT, "own"))), |_| {}),
        (
            "not a record in",
            |it| it.mirror(SUBJECT, OPERATOR, Some(it.claim(OPERATOR, CLAIM_RKEY)["null"].take())),
            |_| {},
        ),
        (
            "edited",
            |it| {
                it.mirror(SUBJECT, OPERATOR, Some(it.associate(OPERATOR, SUBJECT, json!({}))));
                it.associate(OPERATOR, SUBJECT, json!({"note": "later"}));
            },
            |_| {},
        ),
        ("not accepted", |it| post(it, "associate did:plc:subject", 1), |_| {}),
        (OWNED, |it| post(it, " associate did:plc:subject\n", 1), posts),
        ("does not name", |it| post(it, "associate did:plc:subject", 2), posts),
        ("does not name", |it| post(it, "never associate did:plc:subject", 1), posts),
    ])
    .await
}

#[tokio::test]
async fn a_scope_must_hold() -> Result<()> {
    fn end(market: &Market<'_>, repo: &str, collection: &str, rkey: fn(&str) -> String) {
        let receipt = market.guest(OPERATOR, SUBJECT);
        market.0.put(repo, collection, &rkey(receipt["uri"].as_str().unwrap()), json!({}));
    }
    fn scoped(market: &Market<'_>, scope: Value) {
        market.associate(OPERATOR, SUBJECT, scope);
    }
    judge(&[
        (OWNED, |it| _ = it.guest(OPERATOR, SUBJECT), |it| it.require_contract = true),
        ("released", |it| end(it, OPERATOR, RELEASE, rkey::release), |_| {}),
        ("terminated", |it| end(it, BIDDER, TERMINATION, rkey::termination), |_| {}),
        ("no receipt", |it| it.0.delete(&it.guest(OPERATOR, SUBJECT)), |_| {}),
        ("expired", |it| scoped(it, json!({"expiresAt": "2020-01-01T01:00:00+01:00"})), |_| {}),
        ("RFC 3339", |it| scoped(it, json!({"expiresAt": "tomorrow"})), |_| {}),
        ("needs an expiresAt", |it| scoped(it, json!({"contract": it.contract(OPERATOR).0})), |_| {}),
        (
            "not a market.accept in",
            |it| scoped(it, json!({"contract": it.contract(SUBJECT).0, "expiresAt": time_in(ms(9999))})),
            |_| {},
        ),
        (
            OWNED,
            |it| scoped(it, json!({"expiresAt": "2020-01-01T00:00:00Z", "note": it.claim(OPERATOR, CLAIM_RKEY)})),
            |_| {},
        ),
    ])
    .await
}

#[tokio::test]
async fn a_subject_vouches_for_guests_by_contract_only_and_not_without_end() -> Result<()> {
    fn below_middle(market: &Market<'_>) {
        market.guest("did:plc:middle", SUBJECT);
        market.mirror("did:plc:middle", OPERATOR, Some(market.associate(OPERATOR, "did:plc:middle", json!({}))));
    }
    judge(&[
        (OWNED, below_middle, |_| {}),
        ("within 1 associations", below_middle, |it| it.max_guest_depth = 0),
        (
            "no contract-scoped association",
            |it| {
                below_middle(it);
                it.mirror(SUBJECT, "did:plc:middle", Some(it.associate("did:plc:middle", SUBJECT, json!({}))));
            },
            |_| {},
        ),
        ("circle", |it| (_, _) = (it.guest("did:plc:middle", SUBJECT), it.guest(SUBJECT, "did:plc:middle")), |_| {}),
    ])
    .await
}

#[tokio::test]
async fn records_that_cannot_be_read_admit_no_one() -> Result<()> {
    judge(&[
        ("too large", |it| _ = it.associate(OPERATOR, SUBJECT, json!({"note": "x".repeat(2 << 20)})), |_| {}),
        (
            "too deep",
            |it| _ = it.associate(OPERATOR, SUBJECT, (0..150).fold(json!({}), |inner, _| json!({"a": inner}))),
            |_| {},
        ),
    ])
    .await?;
    let (directory, silent) =
        (Directory::start().await?, testkit::http::Server::start(|_| std::future::pending()).await?);
    directory.publish(SUBJECT, &new_key(), &silent.url());
    let (trust, subject) = (trust(&directory, |_| {}), did(SUBJECT));
    let (verdict, ()) = tokio::join!(trust.standing(&subject, None), crate::lifecycle::pass(10));
    assert!(matches!(verdict, Err(Denial::Unavailable(_))));
    Ok(())
}

#[tokio::test]
async fn only_a_404_or_the_pds_own_answer_revokes() -> Result<()> {
    for (status, body, header, is_outage) in [
        (404, "404 page not found", "via", false),
        (403, "{}", "via", true),
        (200, "<html>", "via", true),
        (404, r#"{"error":"NotFound"}"#, "x-relay-error", true),
        (404, r#"{"error":"NotFound"}"#, "via", false),
        (400, r#"{"error":"RepoTakendown"}"#, "via", false),
    ] {
        let answer = move |_| async move {
            http::Response::builder().status(status).header(header, "a").body(body.into()).unwrap()
        };
        let (directory, pds) = (Directory::start().await?, testkit::http::Server::start(answer).await?);
        directory.publish(SUBJECT, &new_key(), &pds.url());
        let denial = trust(&directory, |_| {}).standing(&did(SUBJECT), None).await.unwrap_err();
        assert_eq!(matches!(denial, Denial::Unavailable(_)), is_outage, "{status} {body}: {denial}");
    }
    Ok(())
}

async fn operated_relay(refresh: Duration) -> Result<TestRelay> {
    let relay = TestRelay::with(|it| {
        (it.trust.operator, it.trust.trust_refresh, it.directory.allow_private_addresses) =
            (vec![did(OPERATOR)], refresh, true);
    });
    let relay = relay.await?;
    Market(&relay.directory).mirror(SUBJECT, OPERATOR, None);
    Ok(relay)
}

#[tokio::test]
async fn hosts_that_arrive_together_fetch_each_record_once() -> Result<()> {
    let relay = operated_relay(ms(60_000)).await?;
    let market = Market(&relay.directory);
    market.claim(OPERATOR, CLAIM_RKEY);
    let keys: Vec<_> = (0..20).map(|_| market.bound_key(SUBJECT)).collect();
    for _ in 0..2 {
        try_join_all(keys.iter().map(|key| DeployedHost::register(relay.address, key, &[("repo", SUBJECT)]))).await?;
        // Two documents, the mirror, the absent association and the claim, and a binding for each key.
        assert_eq!(relay.directory.records().lookups, 5 + keys.len());
    }
    for (extra, reason) in [(&[("repo", SUBJECT)][..], "does not bind"), (&[], "names no repo")] {
        assert!(
            DeployedHost::register(relay.address, &new_key(), extra).await.err().unwrap().to_string().contains(reason)
        );
    }
    Ok(())
}

#[tokio::test]
async fn doctor_passes_with_a_bound_key_and_its_repo() -> Result<()> {
    let (relay, file) = (operated_relay(ms(60_000)).await?, tempfile::NamedTempFile::new()?);
    Market(&relay.directory).claim(OPERATOR, CLAIM_RKEY);
    std::fs::write(&file, Market(&relay.directory).bound_key(SUBJECT).to_jwk())?;
    let doctor = format!("doctor --relay {} --key {}", relay.url(), file.path().display());
    assert!(crate::commands::finished(&doctor, 1).await?.out().contains("--repo"));
    crate::commands::finished(&format!("{doctor} --repo {SUBJECT}"), 0).await.map(drop)
}

#[tokio::test]
async fn a_repos_own_token_admits_one_deployed_host_in_either_spelling() -> Result<()> {
    let relay = operated_relay(ms(60_000)).await?;
    Market(&relay.directory).claim(OPERATOR, CLAIM_RKEY);
    let grant = keyrelay::identity::Grant {
        issuer: SUBJECT,
        audience: "did:web:localhost",
        method: SUBSCRIBE,
        lifetime: ms(60_000),
    };
    let account = Market(&relay.directory).account(SUBJECT);
    let token = grant.sign(&account);
    let open = async |token: String| {
        let key = new_key();
        DeployedHost::open(
            relay.address,
            &link_query(&key, &registration(relay.address, &key).await?, &[("service_auth", &token)]),
        )
        .await
    };
    open(token.clone()).await?;
    for again in [token.clone(), token + "=="] {
        assert!(open(again).await.err().unwrap().to_string().contains("has been used"));
    }
    let now = keyrelay::identity::unix_time() as u64;
    let dated = |iat: u64, exp: u64| {
        let claims = json!({"iss": SUBJECT, "aud": grant.audience, "lxm": SUBSCRIBE, "iat": iat, "exp": exp});
        account.sign_jwt(&json!({"alg": "ES256K"}), &claims)
    };
    open(dated(now - 2, now + 7200)).await?;
    assert!(open(dated(now - 50, now + 60)).await.err().unwrap().to_string().contains("try again"));
    Ok(())
}

#[tokio::test]
async fn a_link_of_any_kind_is_told_when_its_association_is_revoked() -> Result<()> {
    let relay = operated_relay(ms(300)).await?;
    for transport in [Transport::Json, Transport::H2, Transport::WebRtc] {
        let claim = Market(&relay.directory).claim(OPERATOR, CLAIM_RKEY);
        let host =
            Host::new(relay.url(), Market(&relay.directory).bound_key(SUBJECT)).repo(did(SUBJECT)).transport(transport);
        tokio::time::sleep(ms(300)).await;
        let mut host = RunningHost::connect(host, crate::host::hello).await?;
        relay.directory.delete(&claim);
        let event = soon(host.events.recv()).await?;
        assert!(
            matches!(&event, Some(Event::Disconnected { reason, .. }) if reason.contains("revoked") && reason.starts_with("the peer closed") && !reason.contains('"')),
            "{event:?}"
        );
        assert!(
            matches!(soon(&mut host.stop.task.0).await??, Err(HostError::Refused(reason)) if reason.contains("no claim"))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_link_ends_at_its_expiry_and_outlives_an_outage_only_briefly() -> Result<()> {
    for (refresh, is_down, reason) in [(ms(60_000), false, "expired"), (ms(300), true, "unreadable for too long")] {
        let relay = operated_relay(refresh).await?;
        let key = Market(&relay.directory).bound_key(SUBJECT);
        Market(&relay.directory).associate(
            OPERATOR,
            SUBJECT,
            json!({"expiresAt": time_in(ms(if is_down { 60_000 } else { 2000 }))}),
        );
        let mut host = DeployedHost::register(relay.address, &key, &[("repo", SUBJECT)]).await?;
        relay.directory.records().is_down = is_down;
        assert!(host.next("request").await.unwrap_err().to_string().contains(reason));
        assert!(DeployedHost::register(relay.address, &key, &[("repo", SUBJECT)]).await.is_err());
    }
    Ok(())
}

#[tokio::test]
async fn check_explains_record_by_record() -> Result<()> {
    let directory = Directory::start().await?;
    let check = format!("associate check {SUBJECT} --plc-url {}", directory.server.url());
    Market(&directory).mirror(SUBJECT, OPERATOR, None);
    assert!(finished(&check, 1).await?.out().contains("not public"));
    let check = check + " --allow-private-addresses";
    let lacking = finished(&check, 1).await?.out();
    assert!(
        lacking.starts_with("found mirror: at://did:plc:subject/") && lacking.contains("\nno claim: at://"),
        "{lacking}"
    );
    Market(&directory).claim(OPERATOR, CLAIM_RKEY);
    assert!(finished(&check, 0).await?.out().ends_with("operator: did:plc:operator\n"));
    directory.records().is_down = true;
    finished(&check, 2).await.map(drop)
}
