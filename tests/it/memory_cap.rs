//! The program under a cap on its memory, pushed past each of its limits with more than would fit.

#![cfg(target_os = "linux")]

use std::os::unix::process::ExitStatusExt;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::BodyExt;
use keyrelay::host::Host;
use keyrelay::identity::SecretKey;
use keyrelay::{Body, Request, Response, Transport};
use serde_json::json;
use testkit::deployed::{DeployedHost, ask_nonce, link_query, registration};
use testkit::directory::Directory;
use testkit::http::{connect, open, send};
use testkit::served::Served;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::commands::{KEYRELAY, SERVE};
use crate::limits::rest_of;
use crate::support::*;
use crate::transparency::frames;

const MIB: usize = 1 << 20;
/// The relay peaks near 300 MiB here. The cap counts address space, which the allocator takes 128 MiB at a time.
const CAP: usize = 544 * MIB;
/// Bodies of the largest size for a callback, enough to be a quarter over the cap.
const FLOOD: usize = CAP * 5 / 4 / (2 * MIB);
/// The whole relay's budget is scaled to the cap, and no wait or rate depends on the machine's speed.
const FLAGS: &str = "--max-total-queue 128MiB --registration-rate 1 --registration-burst 200";
const LIFTED: &str = "--max-total-queue 64GiB --max-host-queue 64GiB";
static PIECE: [u8; MIB] = [b'x'; MIB];

struct Capped {
    relay: Served,
    /// A host that does nothing wrong.
    other: (SecretKey, RunningHost),
}

fn pieces(count: usize) -> Body {
    frames(stream::repeat_with(|| Ok(Frame::data(Bytes::from_static(&PIECE)))).take(count))
}

/// Answers a GET with more than the cap, and anything else with the length of its body.
async fn measure(request: Request) -> Response {
    if request.method() == "GET" {
        return Response::new(pieces(2 * CAP / MIB));
    }
    let add = async |len, piece: Result<Bytes, _>| len + piece.map_or(0, |piece| piece.len());
    Response::new(request.into_body().into_data_stream().fold(0, add).await.to_string().into())
}

impl Capped {
    async fn start(flags: &str) -> Result<Self> {
        rlimit::increase_nofile_limit(u64::MAX)?;
        // RLIMIT_DATA counts all private writable mappings. The relay must raise the soft limit on descriptors itself.
        let limits = [&format!("-d {}", CAP / 1024), "-c 0", "-S -n 256"];
        let args = format!("{SERVE} --workers 2 --request-timeout 10m {flags}");
        let (relay, key) = (Served::start(KEYRELAY.as_ref(), &args, &limits).await?, new_key());
        let host = Host::new(relay_url(relay.address), key.clone()).transport(Transport::H2).verified_only();
        Ok(Self { other: (key, RunningHost::connect(host, measure).await?), relay })
    }

    async fn serves_the_other_host(&self) -> Result<()> {
        assert_eq!(send(self.relay.address, bid(&self.other.0)).await?.body(), "2");
        Ok(())
    }

    async fn refuses(&self, request: Request, status: u16, name: &str, cause: &str) -> Result<()> {
        let message = assert_failure(&send(self.relay.address, request).await?, status, name);
        assert!(message.contains(cause), "{message}");
        self.serves_the_other_host().await
    }

    async fn stalled_host(&self) -> Result<(SecretKey, DeployedHost)> {
        let key = new_key();
        DeployedHost::register(self.relay.address, &key, &[]).await.map(|host| (key, host))
    }

    /// Sends callbacks of `len` bytes, and keeps their connections open.
    async fn flood(&self, host: &SecretKey, count: usize, len: usize) -> Result<Vec<TcpStream>> {
        let (name, token) = (name_of(host), testkit::token(&new_key(), &audience_of(host), BID));
        let head = format!("POST /xrpc/{BID} HTTP/1.1\r\nhost: {name}\r\nauthorization: Bearer {token}\r\n");
        let (request, mut callers) = (format!("{head}content-length: {len}\r\n\r\n{}", "x".repeat(len)), Vec::new());
        for _ in 0..count {
            let caller = callers.push_mut(connect(self.relay.address).await?);
            // The relay may hang up on a body that it has refused.
            _ = soon(caller.write_all(request.as_bytes())).await?;
        }
        Ok(callers)
    }

    async fn sizes(&self) -> Result<()> {
        let ((key, _host), address) = (self.stalled_host().await?, self.relay.address);
        let long_head = to(&key, "GET", "/").header("pad", "x".repeat(32 << 10)).body("".into())?;
        let large_bid = bid(&key).map(|_| pieces(3));
        // Each of these bytes takes six in a frame.
        let swelling = post(&key, "\u{1}".repeat(11 * MIB));
        for (request, cause) in [
            (long_head, "32.0 KiB"),
            (large_bid, "2.0 MiB"),
            (post(&key, pieces(33)), "32.0 MiB"),
            (swelling, "64 MiB"),
        ] {
            self.refuses(request, 413, "PayloadTooLarge", cause).await?;
        }

        let padded = json!({"key": key.did_key().as_str(), "pad": "x".repeat(16 << 10)}).to_string();
        assert!(assert_failure(&ask_nonce(address, &key, padded).await?, 413, "PayloadTooLarge").contains("16.0 KiB"));
        let mut proof = registration(address, &key).await?;
        proof["signatures"] = vec![proof["signatures"][0].clone(); 9].into();
        let refusal = DeployedHost::open(address, &link_query(&key, &proof, &[])).await.err().unwrap();
        assert!(refusal.to_string().contains("more than 8 signatures"), "{refusal}");
        Ok(())
    }

    async fn streams(&self) -> Result<()> {
        let (key, address) = (&self.other.0, self.relay.address);
        let mut stalled = Vec::new();
        for _ in 0..64 {
            assert_eq!(stalled.push_mut(open(address, get(key, "/")).await?).status(), 200);
        }
        self.serves_the_other_host().await?;
        drop(stalled);

        let mut upload = connect(address).await?;
        let head = format!("POST / HTTP/1.1\r\nhost: {}\r\nconnection: close\r\n", name_of(key));
        upload.write_all(format!("{head}content-length: {}\r\n\r\n", CAP + MIB).as_bytes()).await?;
        for _ in 0..=CAP / MIB {
            soon(upload.write_all(&PIECE)).await??;
        }
        assert!(rest_of(upload).await?.contains(&(CAP + MIB).to_string()));
        Ok(())
    }

    async fn open_requests(&self) -> Result<()> {
        let (key, _host) = self.stalled_host().await?;
        let _callers = self.flood(&key, 1024, 2).await?;
        until("the requests", async || self.relay.holdings().await.unwrap().requests == 1024).await?;
        self.refuses(bid(&key), 503, "HostBusy", "requests").await
    }

    /// Spreads the flood over this many hosts that do not read. The relay may hold `bound` of it.
    async fn queues(&self, hosts: usize, bound: usize) -> Result<()> {
        let (mut stalled, mut callers) = (Vec::new(), Vec::new());
        for _ in 0..hosts {
            let (key, _) = stalled.push_mut(self.stalled_host().await?);
            callers.extend(self.flood(key, FLOOD / hosts, 2 * MIB).await?);
        }
        let queued = self.relay.holdings().await?.queued as usize;
        assert!((bound / 4..=bound).contains(&queued), "{queued}");
        // The last host has had too little to fill a queue of its own, unless it is the only one.
        let last = &stalled.last().unwrap().0;
        self.refuses(bid(last).map(|_| pieces(2)), 503, "HostBusy", "queue").await
    }

    async fn outbound_fetches(&self) -> Result<()> {
        let (server, caller, key) = (Directory::start().await?, new_key(), &self.other.0);
        let did = format!("did:web:localhost%3A{}", server.server.address.port());
        server.publish(&did, &caller, &server.server.url());
        let request = bid_with(key, &bid_token(&caller, &did, &audience_of(key)));
        self.refuses(request, 401, "AuthenticationRequired", "is not public").await?;
        assert_eq!(server.records().lookups, 0);
        Ok(())
    }

    async fn registrations(&self) -> Result<()> {
        let ask = || http::Request::post(format!("/xrpc/{}", testkit::deployed::NONCE)).body(Body::default());
        for _ in 0..1000 {
            let reply = send(self.relay.address, ask()?).await?;
            if reply.status() != 401 {
                assert!(assert_failure(&reply, 429, "RateLimited").contains("registrations"));
                return self.serves_the_other_host().await;
            }
        }
        anyhow::bail!("no registration was over the rate")
    }
}

#[tokio::test]
async fn past_each_limit_comes_its_refusal_while_another_host_is_served() -> Result<()> {
    let mut capped = Capped::start(FLAGS).await?;
    let mut slow_head = connect(capped.relay.address).await?;
    slow_head.write_all(b"GET / HT").await?;
    let past_each = async {
        capped.sizes().await?;
        capped.streams().await?;
        capped.open_requests().await?;
        capped.queues(1, 24 * MIB).await?;
        // Bodies and frames each get half of the budget, and the messages that cross that line.
        capped.queues(FLOOD / 5, 136 * MIB).await?;
        capped.outbound_fetches().await?;
        capped.registrations().await
    };
    past_each.await.map_err(|error| error.context(capped.relay.process.err()))?;
    assert_eq!(rest_of(slow_head).await?, "");
    capped.other.1.stop.finish().await??;
    capped.relay.until_baseline(ms(30_000)).await
}

#[tokio::test]
async fn the_cap_ends_a_relay_whose_limits_are_lifted() -> Result<()> {
    let mut capped = Capped::start(LIFTED).await?;
    let (key, _host) = capped.stalled_host().await?;
    let _callers = capped.flood(&key, FLOOD, 2 * MIB).await;
    let process = &mut capped.relay.process;
    until("its end", async || process.child.try_wait().unwrap().is_some()).await?;
    assert!(
        process.child.wait()?.signal().is_some() && process.err().contains("memory allocation"),
        "{}",
        process.err()
    );
    Ok(())
}
