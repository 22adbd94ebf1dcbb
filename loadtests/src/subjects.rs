//! Starting the programs under test, each on core 0.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};
use testkit::http::free_address;
use testkit::process::Process;

use crate::Options;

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
    pub async fn keyrelay(options: &Options) -> Result<Self> {
        let address = free_address()?;
        let flags = format!(
            "serve --listen {address} --admin-listen 127.0.0.1:0 --registration-rate 0 --plc-url http://127.0.0.1:1"
        );
        Self::start(options.keyrelay()?, &flags.split(' ').collect::<Vec<_>>(), address).await
    }

    /// One HTTP hop with kept-alive connections on both sides, and no log.
    pub async fn haproxy(origin: SocketAddr) -> Result<Self> {
        let (address, config) = (free_address()?, tempfile::NamedTempFile::new()?);
        let text = format!(
            "global\n nbthread 1\n maxconn 4000\n\
             defaults\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 600s\n timeout server 600s\n\
             listen hop\n bind {address}\n server origin {origin}\n"
        );
        std::fs::write(&config, text)?;
        Self::start("haproxy", &["-db", "-f", &config.path().to_string_lossy()], address).await
    }
}
