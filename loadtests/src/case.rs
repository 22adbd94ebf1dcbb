//! One row of a comparison: a way from callers to an answer, the traffic on it, and what that costs.

use std::any::Any;
use std::time::Duration;

use anyhow::Result;
use keyrelay::Transport;
use keyrelay::host::Host;
use keyrelay::identity::{Curve, Label, SecretKey};
use keyrelay::tls::Roots;
use testkit::directory::Directory;
use testkit::dns::Dns;
use testkit::process::Process;

use crate::callers::{self, Kind};
use crate::certificate::Certificate;
use crate::hosts::{self, Hosts};
use crate::load::{self, Turn};
use crate::subjects::{self, NO_DIRECTORY, Subject, Tunnel};
use crate::workload::{self, Wire};
use crate::{Options, browser, cluster, peers};

/// Signed before each turn, since signing costs more than the relay's whole work.
const NEW_TOKENS_PER_TURN: usize = 3000;
const WARM_UP: Duration = Duration::from_millis(100);
const DOMAIN: &str = "app.customer.test";

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    HaProxy,
    Nginx,
    Rathole,
    /// To hosts in this process.
    Link(Transport),
    Expose(Transport),
    Listen(Transport),
    Browser(Transport),
    CustomDomain,
    /// Only attested callbacks pass, from a did:plc.
    Attested,
    /// Through two nodes of a cluster, which knows of this many other hosts.
    Hop(usize),
}

impl Way {
    pub fn is_ours(self) -> bool {
        !matches!(self, Self::HaProxy | Self::Nginx | Self::Rathole)
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub way: Way,
    pub hosts: usize,
    pub body_len: usize,
    /// Each request has a token of its own, on this curve.
    pub new_tokens: Option<Curve>,
    pub callers: (usize, Kind),
    /// On callers' connections and on the link.
    pub uses_tls: bool,
}

/// What a turn cost, in CPU microseconds per request.
pub struct Sample {
    pub turn: Turn,
    pub server: f64,
    pub client: Option<f64>,
}

/// A case whose programs are running.
pub struct Stage {
    pub case: Case,
    pub server: Subject,
    far_node: Option<Subject>,
    client: Option<Process>,
    labels: Vec<Label>,
    caller: SecretKey,
    certificate: Option<Certificate>,
    /// One request for each host.
    reused: Vec<Wire>,
    _parts: Box<dyn Any>,
}

impl Stage {
    pub async fn start(options: &Options, case: Case) -> Result<Self> {
        let certificate = case.uses_tls.then(Certificate::new).transpose()?;
        let caller = SecretKey::generate(case.new_tokens.unwrap_or(Curve::Secp256k1));
        let origin = hosts::origin(case.way.is_ours()).await?;
        let any_labels = || (0..case.hosts).map(|_| testkit::new_key().did_key().label()).collect::<Vec<_>>();
        let (mut far_node, mut client, mut parts) = (None, None, Vec::<Box<dyn Any>>::new());
        let mut through = |tunnel: Tunnel| {
            client = Some(tunnel.client);
            (tunnel.server, vec![tunnel.label])
        };
        let mut to_hosts = |server, hosts: Hosts, other_part: Box<dyn Any>| {
            let labels = hosts.labels.clone();
            parts.push(Box::new((hosts, other_part)));
            (server, labels)
        };
        let (server, labels) = match case.way {
            Way::HaProxy => {
                let labels = any_labels();
                (peers::haproxy(options, origin.address, &labels, certificate.as_ref()).await?, labels)
            }
            Way::Nginx => (peers::nginx(options, origin.address).await?, any_labels()),
            Way::Rathole => through(peers::rathole(options, origin.address).await?),
            Way::Expose(link) => through(Tunnel::direct(options, link, &format!("expose {}", origin.address)).await?),
            Way::Listen(link) => through(Tunnel::direct(options, link, "listen").await?),
            Way::Link(link) if let Some(certificate) = &certificate => {
                let (file, roots) = (certificate.file.path(), Roots::default());
                let flags =
                    format!("--tls-cert-file {0} --tls-key-file {0} {1}", file.display(), subjects::flags_for(link));
                let relay = Subject::keyrelay_with(options, &format!("{NO_DIRECTORY} {flags}")).await?;
                let (url, roots) = (format!("https://localhost:{}", relay.address.port()), roots.with_file(file)?);
                let hosts =
                    Hosts::of_library(&url, case.hosts, |host| host.transport(link).roots(roots.clone())).await?;
                to_hosts(relay, hosts, Box::new(()))
            }
            Way::Link(link) => {
                let relay = Subject::keyrelay(options, link).await?;
                let hosts = Hosts::start(relay.address, link, case.hosts).await?;
                to_hosts(relay, hosts, Box::new(()))
            }
            Way::Browser(link) => {
                let relay = Subject::keyrelay(options, link).await?;
                let (label, browser) = browser::start(relay.address, link).await?;
                parts.push(Box::new(browser));
                (relay, vec![label])
            }
            Way::CustomDomain => {
                let dns = Dns::start().await?;
                let relay =
                    Subject::keyrelay_with(options, &format!("{NO_DIRECTORY} --dns-server {}", dns.address)).await?;
                let hosts = Hosts::start(relay.address, Transport::Json, 1).await?;
                dns.point(DOMAIN, format!("{}.localhost", hosts.labels[0]));
                to_hosts(relay, hosts, Box::new(dns))
            }
            Way::Attested => {
                let directory = Directory::start().await?;
                directory.publish(workload::BIDDER, &caller, &directory.server.url());
                let relay = Subject::keyrelay_with(options, &format!("--plc-url {}", directory.server.url())).await?;
                let hosts = Hosts::of_library(&relay.address.to_string(), 1, Host::require_attestation).await?;
                to_hosts(relay, hosts, Box::new(directory))
            }
            Way::Hop(entries) => {
                let (near, far, nats) = cluster::hop(options, entries).await?;
                let hosts = Hosts::start(far_node.insert(far).address, Transport::Json, 1).await?;
                to_hosts(near, hosts, Box::new(nats))
            }
        };
        let _parts = Box::new((parts, origin));
        let mut stage =
            Self { case, server, far_node, client, labels, caller, certificate, reused: Vec::new(), _parts };
        stage.reused = stage.sign(case.hosts)?;
        // So that no turn pays for a host's first request.
        load::saturate(&mut stage.callers().await?, &stage.reused, case.hosts, Duration::from_secs(60)).await?;
        Ok(stage)
    }

    fn sign(&self, count: usize) -> Result<Vec<Wire>> {
        let (issuer, body) = match self.case.way {
            Way::Attested => (workload::BIDDER, workload::attested_bid(&self.caller, self.case.body_len)?),
            _ => (self.caller.did_key().as_str(), workload::bid(self.case.body_len)),
        };
        let request = |host: &Label| {
            let name = if self.case.way == Way::CustomDomain { DOMAIN.into() } else { format!("{host}.localhost") };
            workload::post(&name, &workload::token(&self.caller, issuer, host), &body)
        };
        Ok(self.labels.iter().cycle().take(count).map(request).collect())
    }

    async fn callers(&self) -> Result<Vec<callers::Caller>> {
        let (count, kind) = self.case.callers;
        callers::connect(self.server.address, count, kind, self.certificate.as_ref()).await
    }

    /// Sends all that the way can take, or else `rate` requests a second.
    pub async fn take_turn(&mut self, length: Duration, rate: Option<u32>) -> Result<Sample> {
        let new = self.case.new_tokens.map(|_| self.sign(NEW_TOKENS_PER_TURN)).transpose()?;
        let mut callers = self.callers().await?;
        let warm_up = load::saturate(&mut callers, &self.reused, usize::MAX, WARM_UP).await?;
        // The turn goes on from there, or it would find the first of many hosts in the processor's cache.
        self.reused.rotate_left(warm_up.requests as usize % self.case.hosts);
        let (requests, limit) = new.as_ref().map_or((&self.reused, usize::MAX), |new| (new, new.len()));

        let before = self.cpu_times()?;
        let turn = match (rate, self.case.callers) {
            (Some(rate), _) => load::pace(&mut callers, requests, rate, length).await?,
            (None, (count, Kind::Wrk)) => load::wrk(self.server.address, &requests[0], count, length).await?,
            (None, _) => load::saturate(&mut callers, requests, limit, length).await?,
        };
        let after = self.cpu_times()?;
        let [server, client] =
            [0, 1].map(|side| (after[side] - before[side]).as_secs_f64() * 1e6 / turn.requests as f64);
        Ok(Sample { turn, server, client: self.client.as_ref().map(|_| client) })
    }

    fn cpu_times(&self) -> Result<[Duration; 2]> {
        let servers = self.far_node.iter().chain([&self.server]).map(|subject| subject.process.cpu_time());
        Ok([servers.sum::<Result<_>>()?, self.client.iter().map(Process::cpu_time).sum::<Result<_>>()?])
    }
}
