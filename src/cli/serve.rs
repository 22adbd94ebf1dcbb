//! `keyrelay serve`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use keyrelay::relay::{Relay, Settings};
use tracing::{Level, info};

use super::{logging, process};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A TOML file whose keys are these flags' names
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Threads that serve traffic [default: one per core]
    #[arg(long, value_name = "COUNT")]
    workers: Option<NonZeroUsize>,
    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: logging::Format,
    /// The least severe lines to log: error, warn or info
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args) -> Result<()> {
    let _log = logging::start(args.log_format, args.log_level);
    process::run(args.workers, async {
        let shutdown = process::shutdown_signal()?;
        let relay = Relay::bind(args.settings)?;
        let url = relay.url();
        info!("listening on {} as {url}", relay.address());
        info!("metrics are at http://{}/metrics", relay.admin_address());
        if let Some(address) = relay.webrtc_address() {
            info!("WebRTC is on UDP {address}");
        }
        info!("to receive callbacks in a browser tab, open {url}/");
        let flag = if url == super::client_args::DEFAULT_RELAY { String::new() } else { format!(" --relay {url}") };
        info!("next, in another terminal: keyrelay listen{flag}");
        relay.run(shutdown).await;
        Ok(())
    })
}
