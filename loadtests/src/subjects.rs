//! Starting the programs under test, each on core 0.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};
use keyrelay::Transport;
use keyrelay::identity::Label;
use testkit::http::free_address;
use testkit::process::Process;

use crate::Options;

/// Pins this thread, and the programs that it starts from now on.
pub fn move_to_cores(cores: &[usize]) -> Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    rustix::thread::sched_setaffinity(None, &set).context("the load tests need two cores")
}

pub struct Subject {
    pub process: Process,
    pub address: SocketAddr,
}

impl Subject {
    async fn start(program: impl AsRef<OsStr>, args: &[&str], address: SocketAddr) -> Result<Self> {
        let process = Process::of(Command::new("taskset").args(["-c", "0"]).arg(program).args(args))?;
        let listens = testkit::until("its port", async || testkit::http::connect(address).await.is_ok()).await;
        listens.with_context(|| process.err())?;
        Ok(Self { process, address })
    }

    /// Default settings, except that all hosts here share one address.
    pub async fn keyrelay(options: &Options, transport: Transport) -> Result<Self> {
        let webrtc = if transport == Transport::WebRtc { " --webrtc-listen 127.0.0.1:0" } else { "" };
        Self::keyrelay_with(options, &format!("--plc-url http://127.0.0.1:1{webrtc}")).await
    }

    pub async fn keyrelay_with(options: &Options, flags: &str) -> Result<Self> {
        let address = free_address()?;
        let flags = format!("serve --listen {address} --admin-listen 127.0.0.1:0 --registration-rate 0 {flags}");
        Self::start(options.keyrelay()?, &flags.split(' ').collect::<Vec<_>>(), address).await
    }

    pub async fn nats() -> Result<Self> {
        let address = free_address()?;
        Self::start("nats-server", &["--addr", "127.0.0.1", "--port", &address.port().to_string()], address).await
    }

    /// One HTTP hop with kept-alive connections on both sides, and no log. With several labels it routes by name, and
    /// keeps connections for each, as a relay must.
    pub async fn haproxy(origin: SocketAddr, labels: &[Label]) -> Result<Self> {
        let (address, config) = (free_address()?, tempfile::NamedTempFile::new()?);
        let route = match labels {
            [only] => format!("default_backend {only}.localhost"),
            _ => "use_backend %[req.hdr(host)]".to_owned(),
        };
        let mut text = format!(
            "global\n nbthread 1\n maxconn 8000\n\
             defaults\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 600s\n timeout server 600s\n\
             frontend hop\n bind {address}\n {route}\n"
        );
        text.extend(
            labels
                .iter()
                .map(|label| format!("backend {label}.localhost\n server origin {origin} pool-purge-delay 600s\n")),
        );
        std::fs::write(&config, text)?;
        Self::start("haproxy", &["-db", "-f", &config.path().to_string_lossy()], address).await
    }
}

/// A server on core 0, and on core 1 the client that joins it to an origin.
pub struct Tunnel {
    pub server: Subject,
    pub client: Process,
    pub label: Label,
}

impl Tunnel {
    /// The link is dialled at `via`.
    pub async fn expose(
        options: &Options,
        via: SocketAddr,
        relay: Subject,
        origin: SocketAddr,
        transport: Transport,
    ) -> Result<Self> {
        let flags = format!("expose {origin} --relay http://{via} --transport {transport}");
        let client = Process::start(options.keyrelay()?, flags.split(' '))?;
        let label = client.line(0).await?.split(['/', '.']).find_map(Label::parse).context("no label")?;
        Ok(Self { server: relay, client, label })
    }

    /// Plain TCP with `nodelay`, as its documentation advises for latency.
    pub async fn rathole(origin: SocketAddr) -> Result<Self> {
        let (control, address, config) = (free_address()?, free_address()?, tempfile::NamedTempFile::new()?);
        let text = format!(
            "[server]\nbind_addr = '{control}'\n[server.services.web]\ntoken = 't'\nnodelay = true\nbind_addr = '{address}'\n\
             [client]\nremote_addr = '{control}'\n[client.services.web]\ntoken = 't'\nnodelay = true\nlocal_addr = '{origin}'\n"
        );
        std::fs::write(&config, text)?;
        let config = config.path().to_string_lossy();
        let server = Subject::start("rathole", &["--server", &config], control).await?;
        let client = Process::start("rathole", ["--client", &config])?;
        testkit::until("rathole's client", async || testkit::http::connect(address).await.is_ok()).await?;
        Ok(Self { server: Subject { address, ..server }, client, label: testkit::new_key().did_key().label() })
    }
}
