//! A relay in this process, with a directory of its own.

use std::net::SocketAddr;
use std::time::Duration;

pub use anyhow::Result;
use http::request::Builder;
use keyrelay::client::RelayUrl;
use keyrelay::gate::Callback;
use keyrelay::host::{Event, Host, HostError};
use keyrelay::identity::{Grant, SecretKey};
use keyrelay::relay::{Relay, Settings};
use keyrelay::{Body, Handler, Request};
use serde_json::Value;
use testkit::deployed::DeployedHost;
use testkit::directory::Directory;
use testkit::http::Reply;
pub use testkit::{Task, new_key, soon, until};
use tokio::sync::{mpsc, oneshot};

pub const BID: &str = "com.publicdomainrelay.temp.market.submitBid";
pub const ACCOUNT: &str = "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa";

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub struct TestRelay {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    pub udp: Option<SocketAddr>,
    pub directory: Directory,
    pub stop: Stopper<()>,
}

/// Asks a running task to shut down.
pub struct Stopper<T> {
    signal: Option<oneshot::Sender<()>>,
    pub task: Task<T>,
}

impl<T: Send + 'static> Stopper<T> {
    fn spawn<F>(run: impl FnOnce(futures_util::future::BoxFuture<'static, ()>) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let (signal, stopped) = oneshot::channel();
        Self { signal: Some(signal), task: Task::spawn(run(Box::pin(async { _ = stopped.await }))) }
    }

    pub fn begin(&mut self) {
        self.signal.take();
    }

    pub async fn finish(&mut self) -> Result<T> {
        self.begin();
        Ok(soon(&mut self.task.0).await??)
    }
}

impl TestRelay {
    pub async fn start() -> Result<Self> {
        Self::with(|_| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut Settings)) -> Result<Self> {
        let (directory, mut settings) = (Directory::start().await?, Settings::default());
        (settings.listen, settings.admin_listen) = ("127.0.0.1:0".parse()?, "127.0.0.1:0".parse()?);
        settings.directory.plc_url = directory.server.url().parse()?;
        settings.webrtc_listen = Some("127.0.0.1:0".parse()?);
        adjust(&mut settings);
        let relay = Relay::bind(settings)?;
        let (address, admin, udp) = (relay.address(), relay.admin_address(), relay.webrtc_address());
        Ok(Self { address, admin, udp, directory, stop: Stopper::spawn(|stopped| relay.run(stopped)) })
    }

    pub fn url(&self) -> RelayUrl {
        relay_url(self.address)
    }

    pub async fn deployed_host(&self, extra: &[(&str, &str)]) -> Result<(SecretKey, DeployedHost)> {
        let key = new_key();
        let host = DeployedHost::register(self.address, &key, extra).await?;
        Ok((key, host))
    }

    /// Sends a request in the background, so that the test can play the host meanwhile.
    pub fn send(&self, request: Request) -> Call {
        Call(Task::spawn(testkit::http::send(self.address, request)))
    }

    pub async fn metric(&self, series: &str) -> f64 {
        testkit::http::metric(self.admin, series).await.unwrap()
    }

    pub async fn until_metric(&self, series: &str, value: f64) -> Result<()> {
        until(&format!("{series} to be {value}"), async || self.metric(series).await == value).await
    }
}

pub fn relay_url(address: SocketAddr) -> RelayUrl {
    format!("http://localhost:{}", address.port()).parse().unwrap()
}

/// A request in flight. Dropping it closes its connection.
pub struct Call(Task<Result<Reply>>);

impl Call {
    pub async fn reply(self) -> Result<Reply> {
        self.0.join().await?
    }

    /// Asserts that the relay itself answered so, and returns its message.
    pub async fn fails(self, status: u16, name: &str) -> Result<String> {
        Ok(assert_failure(&self.reply().await?, status, name))
    }
}

#[track_caller]
pub fn assert_failure(reply: &Reply, status: u16, name: &str) -> String {
    assert_eq!((reply.status().as_u16(), header(reply, "x-relay-error")), (status, name), "{reply:?}");
    assert_eq!((json_of(reply)["error"].as_str(), header(reply, "access-control-allow-origin")), (Some(name), "*"));
    assert_eq!(reply.headers().contains_key("retry-after"), matches!(status, 429 | 503));
    json_of(reply)["message"].as_str().unwrap().to_owned()
}

pub fn header<'a, B>(reply: &'a http::Response<B>, name: &str) -> &'a str {
    reply.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn json_of(reply: &Reply) -> Value {
    serde_json::from_slice(reply.body()).unwrap()
}

pub fn name_of(host: &SecretKey) -> String {
    format!("{}.localhost", host.did_key().label())
}

pub fn audience_of(host: &SecretKey) -> String {
    format!("did:web:{}", name_of(host))
}

pub fn to(host: &SecretKey, method: &str, target: &str) -> Builder {
    http::Request::builder().method(method).uri(target).header("host", name_of(host))
}

pub fn get(host: &SecretKey, target: &str) -> Request {
    to(host, "GET", target).body(Body::default()).unwrap()
}

pub fn post(host: &SecretKey, body: impl Into<Body>) -> Request {
    to(host, "POST", "/upload").body(body.into()).unwrap()
}

pub fn bid_with(host: &SecretKey, token: &str) -> Request {
    let request = to(host, "POST", &testkit::path_of(Callback::SubmitBid));
    request.header("authorization", format!("Bearer {token}")).body("{}".into()).unwrap()
}

/// A bid with a good token from a new caller.
pub fn bid(host: &SecretKey) -> Request {
    bid_with(host, &testkit::token(&new_key(), &audience_of(host), BID))
}

pub fn bid_token(key: &SecretKey, issuer: &str, audience: &str) -> String {
    Grant { issuer, audience, method: BID, lifetime: Duration::from_secs(60) }.sign(key)
}

/// One of our own hosts, running.
pub struct RunningHost {
    pub events: mpsc::Receiver<Event>,
    pub stop: Stopper<Result<(), HostError>>,
}

impl RunningHost {
    pub fn start(host: Host, handler: impl Handler) -> Self {
        let (sender, events) = mpsc::channel(256);
        let host = host.on_event(move |event| _ = sender.try_send(event));
        Self { events, stop: Stopper::spawn(|stopped| host.run(handler, stopped)) }
    }

    pub async fn connect(host: Host, handler: impl Handler) -> Result<Self> {
        let mut running = Self::start(host, handler);
        running.connected().await?;
        Ok(running)
    }

    pub async fn connected(&mut self) -> Result<keyrelay::Transport> {
        soon(async {
            loop {
                if let Event::Connected { transport, .. } = self.events.recv().await.unwrap() {
                    return transport;
                }
            }
        })
        .await
    }
}
