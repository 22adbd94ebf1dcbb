//! Checking a relay from outside, as hosts and callers meet it.

use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;
use http::header::DATE;
use strum::VariantArray;
use tokio::sync::mpsc;

use super::{Caller, RelayUrl, Target, http_client};
use crate::atproto::is_localhost;
use crate::exchange::{headers, respond};
use crate::gate::Callback;
use crate::host::{Event, Host};
use crate::identity::{Did, SecretKey};
use crate::text::{causes, excerpt};
use crate::tls::Roots;
use crate::{Request, Transport};

const DEADLINE: Duration = Duration::from_secs(20);
/// Tokens live for a minute, and `Date` counts in seconds.
const MAX_SKEW: Duration = Duration::from_secs(10);

/// One thing to check.
#[derive(Debug, Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Check {
    /// The relay answers, under the name by which it is known.
    Relay,
    /// This machine's clock agrees with the relay's.
    Clock,
    /// Hosts' names resolve.
    Dns,
    /// The certificate covers hosts' names.
    Certificate,
    /// A verified callback reaches a host on this kind of link.
    #[strum(to_string = "{0} link")]
    Link(Transport),
}

impl Check {
    /// Whether all later checks would fail for the same reason.
    pub fn is_fundamental(self) -> bool {
        !matches!(self, Self::Clock | Self::Link(_))
    }
}

/// What is wrong, and how to mend it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ailment {
    /// What was seen.
    pub symptom: String,
    /// What to do.
    pub remedy: String,
}

/// Checks one relay.
pub struct Doctor {
    relay: RelayUrl,
    key: SecretKey,
    roots: Roots,
    repo: Option<Did>,
}

impl Doctor {
    /// `key` is registered for a moment on each kind of link.
    pub fn new(relay: RelayUrl, key: SecretKey, roots: Roots) -> Self {
        Self { relay, key, roots, repo: None }
    }

    /// Names the repo that binds the key, for a relay that admits hosts by their operator.
    #[must_use]
    pub fn repo(self, repo: Did) -> Self {
        Self { repo: Some(repo), ..self }
    }

    /// All checks, in the order in which they build on each other.
    pub fn checks() -> impl Iterator<Item = Check> {
        let links = Transport::VARIANTS.iter().copied().map(Check::Link);
        [Check::Relay, Check::Clock, Check::Dns, Check::Certificate].into_iter().chain(links)
    }

    /// Returns what was found.
    pub async fn run(&self, check: Check) -> Result<String, Ailment> {
        let examine = async {
            match check {
                Check::Relay => self.identity().await,
                Check::Clock => self.clock().await,
                Check::Dns => self.dns().await,
                Check::Certificate => self.certificate().await,
                Check::Link(transport) => self.round_trip(transport).await,
            }
        };
        let found =
            tokio::time::timeout(DEADLINE, examine).await.unwrap_or_else(|_| Err("no answer came in 20 s".into()));
        found.map_err(|symptom| Ailment { remedy: self.remedy(check, &symptom), symptom })
    }

    fn remedy(&self, check: Check, symptom: &str) -> String {
        let hostname = self.relay.hostname();
        match check {
            Check::Relay => format!(
                "Point {hostname} at the relay, give it a certificate, and start it with --hostname {hostname}."
            ),
            Check::Clock => "Turn on NTP here and on the relay; tokens depend on the time.".into(),
            Check::Dns => format!("Add a DNS record for *.{hostname} that leads to the relay."),
            Check::Certificate => format!("Give the relay, or its proxy, a certificate and a route for *.{hostname}."),
            Check::Link(_) if symptom.contains("allowlist") => {
                "Run this with the --key of a host that the relay admits, and any --repo.".into()
            }
            Check::Link(Transport::Json) => "Let the proxy pass WebSockets, and keep the Host header.".into(),
            Check::Link(Transport::H2) => {
                "Let the proxy pass `Upgrade: keyrelay-h2`. Until then, hosts use the json link.".into()
            }
            Check::Link(Transport::WebRtc) => {
                "Open the UDP port of --webrtc-listen, and behind a NAT set --webrtc-advertise.".into()
            }
        }
    }

    async fn get(&self, url: url::Url) -> Result<reqwest::Response, String> {
        let client = http_client(&url, &self.roots).map_err(|error| causes(&error))?;
        client.get(url).send().await.map_err(|error| causes(&error))
    }

    fn host_url(&self) -> Result<url::Url, String> {
        self.relay
            .host_url(&self.key.did_key().label())
            .parse()
            .map_err(|_| "the relay has no name to put hosts under".into())
    }

    async fn identity(&self) -> Result<String, String> {
        let reply = self.get(self.relay.endpoint("/.well-known/did.json")).await?;
        let (status, document) = (reply.status(), super::read_json::<serde_json::Value>(reply).await);
        match document.as_ref().and_then(|document| document["id"].as_str()) {
            Some(did) if did == self.relay.audience() => Ok(format!("it answers as {did}")),
            Some(did) => Err(format!("it calls itself {}", excerpt(did))),
            None => Err(format!("its DID document is missing ({status})")),
        }
    }

    async fn clock(&self) -> Result<String, String> {
        let reply = self.get(self.relay.endpoint("/xrpc/_health")).await?;
        let date = reply.headers().get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let skew = SystemTime::now()
            .duration_since(date.ok_or("the relay sends no Date")?)
            .unwrap_or_else(|ahead| ahead.duration());
        let finding = format!("the clocks are {} s apart", skew.as_secs());
        if skew <= MAX_SKEW { Ok(finding) } else { Err(finding) }
    }

    async fn dns(&self) -> Result<String, String> {
        if is_localhost(self.relay.hostname()) {
            return Ok("names under localhost need none".into());
        }
        let url = self.host_url()?;
        let name = url.host_str().unwrap_or_default();
        let address = tokio::net::lookup_host((name, 0)).await.ok().and_then(|mut found| found.next());
        address
            .map(|address| format!("hosts' names lead to {}", address.ip()))
            .ok_or_else(|| format!("{name} does not resolve"))
    }

    async fn certificate(&self) -> Result<String, String> {
        let url = self.host_url()?;
        if url.scheme() == "http" {
            return Ok("there is none to check on plain HTTP".into());
        }
        self.get(url).await.map(|_| "it covers hosts' names".into())
    }

    async fn round_trip(&self, transport: Transport) -> Result<String, String> {
        let (sender, mut events) = mpsc::channel(1);
        let host = self
            .repo
            .iter()
            .cloned()
            .fold(Host::new(self.relay.clone(), self.key.clone()), Host::repo)
            .roots(self.roots.clone())
            .transport(transport);
        let host = host.verified_only().on_event(move |event| _ = sender.try_send(event));
        let name_caller = async |request: Request| {
            let caller = request.headers().get(headers::RELAY_CALLER).map(|it| it.as_bytes().to_vec());
            respond(StatusCode::OK, bytes::Bytes::from(caller.unwrap_or_default()))
        };
        let call = async {
            if let Some(Event::Disconnected { reason, .. }) = events.recv().await {
                return Err(reason);
            }
            let (caller, started) =
                (Caller::new(self.relay.clone(), self.key.clone()).roots(self.roots.clone()), Instant::now());
            let method = Callback::SubmitEvent.nsid().parse().map_err(|error| causes(&error))?;
            match caller.call(&Target::Key(self.key.did_key().clone()), &method, "{}".into()).await {
                Ok(reply) if reply.body() == self.key.did_key().as_str() => {
                    Ok(format!("a verified callback took {} ms", started.elapsed().as_millis()))
                }
                Ok(reply) => Err(format!(
                    "the callback got {}: {}",
                    reply.status(),
                    excerpt(&String::from_utf8_lossy(reply.body()))
                )),
                Err(error) => Err(causes(&error)),
            }
        };
        let mut found = None;
        let stopped = host.run(name_caller, async { found = Some(call.await) }).await;
        match stopped.map_err(|error| causes(&error)).and(found.unwrap_or_else(|| Err("the host stopped".into()))) {
            Err(symptom) if symptom.contains("--webrtc-listen") => Ok("it is turned off on this relay".into()),
            found => found,
        }
    }
}
