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

/// Keeps every look-up of a did:plc on this machine.
pub const NO_DIRECTORY: &str = "--plc-url http://127.0.0.1:1";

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
    pub async fn start(
        options: &Options,
        program: impl AsRef<OsStr>,
        args: &[&str],
        address: SocketAddr,
    ) -> Result<Self> {
        let process = Process::of(
            Command::new("taskset").args(["-c", if options.both_cores { "0,1" } else { "0" }]).arg(program).args(args),
        )?;
        let listens = testkit::until("its port", async || testkit::http::connect(address).await.is_ok()).await;
        listens.with_context(|| process.err())?;
        Ok(Self { process, address })
    }

    pub async fn keyrelay(options: &Options, transport: Transport) -> Result<Self> {
        Self::keyrelay_with(options, &format!("{NO_DIRECTORY} {}", flags_for(transport))).await
    }

    /// Default settings, except that all hosts here share one address.
    pub async fn keyrelay_with(options: &Options, flags: &str) -> Result<Self> {
        let address = free_address()?;
        let flags = format!("serve --listen {address} --admin-listen 127.0.0.1:0 --registration-rate 0 {flags}");
        Self::start(options, options.keyrelay()?, &flags.split_whitespace().collect::<Vec<_>>(), address).await
    }

    pub async fn admin_address(&self) -> Result<SocketAddr> {
        Ok(self.process.said("metrics are at http://").await?.trim_end_matches("/metrics").parse()?)
    }
}

pub fn flags_for(transport: Transport) -> &'static str {
    if transport == Transport::WebRtc { "--webrtc-listen 127.0.0.1:0" } else { "" }
}

/// A server on core 0, and on core 1 the client that is its host.
pub struct Tunnel {
    pub server: Subject,
    pub client: Process,
    pub label: Label,
}

impl Tunnel {
    /// `command` is `listen` or `expose` with its arguments. Its link is dialled at `via`.
    pub async fn keyrelay(options: &Options, server: Subject, via: SocketAddr, command: &str) -> Result<Self> {
        let client = Process::start(options.keyrelay()?, format!("{command} --relay http://{via}").split(' '))?;
        let label = label_in(&client.line(0).await?)?;
        Ok(Self { server, client, label })
    }

    pub async fn direct(options: &Options, transport: Transport, command: &str) -> Result<Self> {
        let server = Subject::keyrelay(options, transport).await?;
        let via = server.address;
        Self::keyrelay(options, server, via, &format!("{command} --transport {transport}")).await
    }
}

pub fn label_in(url: &str) -> Result<Label> {
    url.split(['/', '.']).find_map(Label::parse).with_context(|| format!("{url} has no label"))
}
