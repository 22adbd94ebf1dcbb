//! A bad network, on every link. Each fault ends within its deadline, and leaves nothing behind at either end.
//!
//! Each scene has a relay program and a runtime of its own, so that tasks can be counted. They mostly wait for
//! deadlines, so all run at once.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use keyrelay::exchange::respond;
use keyrelay::host::Host;
use keyrelay::identity::SecretKey;
use keyrelay::{Request, Response, Transport};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use strum::VariantArray;
use testkit::http::{Server, connect};
use testkit::served::Served;
use testkit::shim::{End, Fault, Path};
use testkit::within;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::commands::KEYRELAY;
use crate::support::*;
use crate::transparency::{frames, status_line};

/// A dead link is found within 45 s; the rest is for a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);
/// Under the time for which the test's own client waits.
const FLAGS: &str = "--workers 1 --request-timeout 8s --head-timeout 8s --body-timeout 8s --idle-timeout 12s";
const BODY_LEN: usize = 2000;
const ANSWER_PIECES: usize = 4;
const CUTS: usize = 12;
const MAX_DESCRIPTORS: usize = 64;

#[derive(Debug, Clone, Copy)]
enum Script {
    /// The fault strikes after this many percent of the bytes.
    InRegistration(Fault, usize),
    InExchange(Fault, usize),
    CutRegistrations,
    CutExchanges,
    Delay,
    SlowCallers,
    HangingDirectory,
    NoDescriptors,
}

const SCRIPTS: [Script; 13] = [
    Script::InRegistration(Fault::Silence, 30),
    Script::InRegistration(Fault::Silence, 95),
    Script::InRegistration(Fault::Trickle, 5),
    Script::InExchange(Fault::Silence, 10),
    Script::InExchange(Fault::Silence, 70),
    Script::InExchange(Fault::HalfOpen(End::Near), 10),
    Script::InExchange(Fault::HalfOpen(End::Far), 70),
    Script::CutRegistrations,
    Script::CutExchanges,
    Script::Delay,
    Script::SlowCallers,
    Script::HangingDirectory,
    Script::NoDescriptors,
];

#[test]
fn every_fault_on_every_link_ends_in_time_and_leaves_nothing_behind() {
    let start = |transport, script| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let scene = std::thread::Builder::new().name(format!("{script:?} on {transport}"));
        scene.spawn(move || runtime.block_on(Box::pin(play(transport, script))).unwrap()).unwrap()
    };
    let scenes: Vec<_> = Transport::VARIANTS.iter().flat_map(|&it| SCRIPTS.map(|script| start(it, script))).collect();
    let named = scenes.into_iter().map(|scene| (scene.thread().name().unwrap().to_owned(), scene.join()));
    let failed: Vec<_> = named.filter_map(|(name, outcome)| outcome.is_err().then_some(name)).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

async fn play(transport: Transport, script: Script) -> Result<()> {
    let scene = Scene::new(transport, script).await?;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let tasks_at_start = tasks();
    let playing = async {
        match script {
            Script::InRegistration(fault, percent) => {
                scene.in_registration(fault, scene.registration_len().await? * percent / 100).await
            }
            Script::InExchange(fault, percent) => {
                let reached_caller = scene.in_exchange(fault, scene.exchange_len().await? * percent / 100).await?;
                ensure!(!reached_caller, "the answer crossed a dead link");
                Ok(())
            }
            Script::CutRegistrations => {
                for offset in offsets(scene.registration_len().await?) {
                    scene.in_registration(Fault::Cut, offset).await.with_context(|| format!("at byte {offset}"))?;
                }
                Ok(())
            }
            Script::CutExchanges => {
                for offset in offsets(scene.exchange_len().await?) {
                    scene.in_exchange(Fault::Cut, offset).await.with_context(|| format!("at byte {offset}"))?;
                }
                Ok(())
            }
            Script::Delay => scene.delay().await,
            Script::SlowCallers => scene.slow_callers().await,
            Script::HangingDirectory => scene.hanging_directory().await,
            Script::NoDescriptors => scene.no_descriptors().await,
        }
    };
    let outcome = async {
        timeout(3 * DEADLINE, playing).await??;
        scene.relay.until_baseline(DEADLINE).await?;
        // The shim's tasks last until both of a connection's ends have closed it.
        within(DEADLINE, "the hosts' tasks and sockets to end", async || tasks() <= tasks_at_start).await
    };
    outcome.await.with_context(|| scene.relay.process.err())?;
    let mut arrivals = scene.arrivals.lock().clone();
    arrivals.sort();
    ensure!(arrivals.iter().all(|body| body.len() == BODY_LEN), "a host took part of a body for all of it");
    ensure!(arrivals.windows(2).all(|pair| pair[0] != pair[1]), "a request arrived twice");
    Ok(())
}

/// One seeded offset in each stretch of `len` bytes.
fn offsets(len: usize) -> impl Iterator<Item = usize> {
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    (0..CUTS).map(move |stretch| random.random_range(stretch * len / CUTS..(stretch + 1) * len / CUTS))
}

/// A relay that hosts reach through a shim, and whose directory never answers.
struct Scene {
    transport: Transport,
    relay: Served,
    path: Path,
    shim: Server,
    /// The bodies that hosts have read to their end.
    arrivals: Arc<Mutex<Vec<Bytes>>>,
    _udp_shim: Task<Result<()>>,
    _directory: Server,
}

/// Repeats the body, with no length that would show a caller that some is missing.
async fn answer(request: Request, arrivals: Arc<Mutex<Vec<Bytes>>>) -> Response {
    let Ok(body) = request.into_body().read(BODY_LEN).await else { return respond(http::StatusCode::BAD_REQUEST, "") };
    arrivals.lock().push(body.clone());
    let pieces = std::iter::repeat_n(body, ANSWER_PIECES).map(|piece| Ok(http_body::Frame::data(piece)));
    Response::new(frames(futures_util::stream::iter(pieces)))
}

fn new_body() -> String {
    format!("{:.<BODY_LEN$}", rand::random::<u128>())
}

/// Whether the whole answer came. If not, the caller must be able to tell.
async fn exchange(address: SocketAddr, request: Request) -> Result<bool> {
    let body = new_body();
    let response = testkit::http::open(address, request.map(|_| body.clone().into())).await;
    let response = match response {
        // An answer can break off before its head has been written.
        Err(error) if error.is::<hyper::Error>() => return Ok(false),
        response => response?,
    };
    if response.status() != 200 {
        let reply = testkit::http::read(response).await?;
        let name = header(&reply, "x-relay-error");
        ensure!(["LinkLost", "HostTimeout", "HostOffline", "HostBusy"].contains(&name), "{reply:?}");
        return Ok(false);
    }
    let read = timeout(DEADLINE, response.into_body().read(usize::MAX)).await.context("the answer never ended")?;
    ensure!(read.iter().all(|answer| *answer == body.repeat(ANSWER_PIECES)), "a wrong answer looked complete");
    Ok(read.is_ok())
}

impl Scene {
    async fn new(transport: Transport, script: Script) -> Result<Self> {
        let hang = async |mut socket| tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
        let (directory, udp) = (Server::raw(hang).await?, tokio::net::UdpSocket::bind("127.0.0.1:0").await?);
        let args = format!(
            "serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --plc-url {} {FLAGS} \
            --webrtc-listen 127.0.0.1:0 --webrtc-advertise {}",
            directory.url(),
            udp.local_addr()?
        );
        let limit = matches!(script, Script::NoDescriptors).then(|| format!("-n {MAX_DESCRIPTORS}"));
        let (relay, path) =
            (Served::start(KEYRELAY.as_ref(), &args, limit.as_deref().as_slice()).await?, Path::default());
        let _udp_shim = path.udp(udp, relay.process.said("WebRTC is on UDP").await?.parse()?);
        let shim = path.tcp(relay.address).await?;
        Ok(Self { transport, relay, path, shim, arrivals: Arc::default(), _udp_shim, _directory: directory })
    }

    /// A new one each time, so that its pauses between attempts are short.
    fn host(&self) -> (SecretKey, RunningHost) {
        let (key, arrivals) = (new_key(), self.arrivals.clone());
        let host = Host::new(relay_url(self.shim.address), key.clone()).transport(self.transport).verified_only();
        (key, RunningHost::start(host, move |request| answer(request, arrivals.clone())))
    }

    async fn serving_host(&self) -> Result<(SecretKey, RunningHost)> {
        let (key, host) = self.host();
        self.until_served(&key).await.map(|()| (key, host))
    }

    async fn until_served(&self, key: &SecretKey) -> Result<()> {
        let mut last = Ok(false);
        let waiting = within(DEADLINE, "the host to serve", async || {
            last = exchange(self.relay.address, bid(key)).await;
            !matches!(last, Ok(false))
        });
        waiting.await.and(last).map(drop)
    }

    /// The host must be back, and the relay rid of any dead link, before the host leaves.
    async fn recover(&self, key: &SecretKey, mut host: RunningHost) -> Result<()> {
        timeout(DEADLINE, async {
            self.until_served(key).await?;
            self.relay.until_links(1, DEADLINE).await
        })
        .await
        .context("the dead link outlasted its deadline")??;
        Ok(host.stop.finish().await??)
    }

    /// The bytes that a sound registration takes.
    async fn registration_len(&self) -> Result<usize> {
        let (key, mut host) = self.host();
        host.connected().await?;
        let len = self.path.carried();
        self.recover(&key, host).await.map(|()| len)
    }

    async fn exchange_len(&self) -> Result<usize> {
        let (key, host) = self.serving_host().await?;
        let before = self.path.carried();
        ensure!(exchange(self.relay.address, bid(&key)).await?);
        let len = self.path.carried() - before;
        self.recover(&key, host).await.map(|()| len)
    }

    async fn in_registration(&self, fault: Fault, offset: usize) -> Result<()> {
        self.path.plan(fault, offset);
        let (key, host) = self.host();
        self.until_served(&key).await?;
        ensure!(self.path.has_struck());
        self.recover(&key, host).await
    }

    /// Whether the answer came in spite of the fault.
    async fn in_exchange(&self, fault: Fault, offset: usize) -> Result<bool> {
        let (key, host) = self.serving_host().await?;
        self.path.plan(fault, offset);
        let (started, is_whole) = (tokio::time::Instant::now(), exchange(self.relay.address, bid(&key)).await?);
        // The length of an exchange varies by a few bytes.
        while !self.path.has_struck() {
            exchange(self.relay.address, bid(&key)).await?;
        }
        let recovery = tokio::time::timeout_at(started + DEADLINE, self.recover(&key, host));
        recovery.await.context("the link was not replaced in time")?.map(|()| is_whole)
    }

    async fn delay(&self) -> Result<()> {
        self.path.delay(ms(300));
        let (key, host) = self.serving_host().await?;
        let answers = try_join_all((0..8).map(|_| exchange(self.relay.address, bid(&key)))).await?;
        ensure!(answers == [true; 8], "a long path lost an answer");
        // The late answer must not be taken for that of a later request.
        self.path.delay(Duration::from_secs(12));
        ensure!(!exchange(self.relay.address, bid(&key)).await?, "the relay waited past --request-timeout");
        self.path.delay(Duration::ZERO);
        self.recover(&key, host).await
    }

    async fn slow_callers(&self) -> Result<()> {
        let (key, host) = self.serving_host().await?;
        let (arrived, upload) = (self.arrivals.lock().len(), || post(&key, ""));
        let send = async |fault, offset, request: Request| {
            let path = Path::default();
            path.plan(fault, offset);
            let shim = path.tcp(self.relay.address).await?;
            let reply = testkit::http::send(shim.address, request.map(|_| new_body().into())).await;
            anyhow::Ok((reply, shim))
        };
        let in_body = BODY_LEN / 2;
        let ((head, _), (callback, _), (_, _holds_the_relays_half)) = tokio::try_join!(
            send(Fault::Trickle, 0, bid(&key)),
            send(Fault::Trickle, in_body, bid(&key)),
            send(Fault::HalfOpen(End::Far), in_body, upload()),
        )?;
        ensure!(head.as_ref().is_err_and(|error| error.is::<hyper::Error>()), "a trickled head got {head:?}");
        assert_failure(&callback?, 408, "RequestTimeout");
        ensure!(self.arrivals.lock().len() == arrived, "the host saw a request that never ended");
        let is_given_up = async || self.relay.holdings().await.is_ok_and(|now| now.requests == 0);
        within(DEADLINE, "the half-open upload to be given up", is_given_up).await?;
        self.recover(&key, host).await?;
        self.relay.until_baseline(DEADLINE).await
    }

    async fn hanging_directory(&self) -> Result<()> {
        let (key, host) = self.serving_host().await?;
        let from = |letter: char| bid_token(&new_key(), &ACCOUNT.replace('a', &letter.to_string()), &audience_of(&key));
        let calls = "aaaabcdefg".chars().map(|it| testkit::http::send(self.relay.address, bid_with(&key, &from(it))));
        let (refusals, meanwhile) = tokio::join!(try_join_all(calls), exchange(self.relay.address, bid(&key)));
        refusals?.iter().for_each(|reply| drop(assert_failure(reply, 503, "IdentityUnavailable")));
        ensure!(meanwhile?, "a did:key's callback needs no directory");
        self.recover(&key, host).await
    }

    async fn no_descriptors(&self) -> Result<()> {
        let (key, host) = self.serving_host().await?;
        let mut first = connect(self.relay.address).await?;
        let _hoarded = join_all((0..MAX_DESCRIPTORS).map(|_| connect(self.relay.address))).await;
        self.relay.process.said("AcceptFailed").await?;
        let head = format!("POST / HTTP/1.1\r\nhost: {}\r\ncontent-length: {BODY_LEN}\r\n\r\n", name_of(&key));
        first.write_all((head + &new_body()).as_bytes()).await?;
        ensure!(status_line(&mut first).await? == "HTTP/1.1 200 OK", "an open connection was not served");

        // The hoarder keeps its sockets, so it is the relay that must make room.
        let (_, mut newcomer) = self.serving_host().await?;
        newcomer.stop.finish().await??;
        self.recover(&key, host).await?;
        self.relay.until_baseline(DEADLINE).await?;
        ensure!(self.relay.process.err().matches("AcceptFailed").count() < 10, "each failure was logged");
        Ok(())
    }
}
