//! `keyrelay serve`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use futures_util::FutureExt;
use keyrelay::relay::{Relay, Settings};
use sd_notify::NotifyState;
use tracing::{Level, info, warn};

use super::{deployed, logging, process};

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
    deployed: deployed::Args,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(mut args: Args) -> Result<()> {
    let _log = logging::start(args.log_format, args.log_level);
    args.deployed.apply(&mut args.settings);
    args.settings.state_dir = args.settings.state_dir.take().or_else(|| default_state_dir(&args.settings));
    process::run(args.workers, async {
        let shutdown = process::shutdown_signal()?;
        let socket = args.settings.unix_socket.clone();
        let relay = Relay::bind(args.settings)?;
        let url = relay.url();
        let place = socket.map_or_else(|| relay.address().to_string(), |path| path.display().to_string());
        info!("listening on {place} as {url}");
        info!("metrics are at http://{}/metrics", relay.admin_address());
        if let Some(address) = relay.webrtc_address() {
            info!("WebRTC is on UDP {address}");
        }
        info!("to receive callbacks in a browser tab, open {url}/");
        let flag = if url == super::client_args::DEFAULT_RELAY { String::new() } else { format!(" --relay {url}") };
        info!("next, in another terminal: keyrelay listen{flag}");
        tell_systemd(NotifyState::Ready);
        // On a worker, which hands each new connection on without waking another thread.
        Ok(tokio::spawn(relay.run(shutdown.map(|()| tell_systemd(NotifyState::Stopping)))).await?)
    })
}

/// So that a restart does not undo `admin disable`. A cluster keeps that in NATS, and a service may have no home.
fn default_state_dir(settings: &Settings) -> Option<PathBuf> {
    let is_needed = settings.admin_token_file.is_some() && settings.cluster.cluster.is_empty();
    let folder = super::client_args::state_file("relays").filter(|_| is_needed)?.join(&settings.hostname);
    std::fs::create_dir_all(&folder).ok()?;
    info!("state is kept in {}", folder.display());
    Some(folder)
}

/// Does nothing unless systemd has asked to be told.
fn tell_systemd(state: NotifyState<'_>) {
    _ = sd_notify::notify(&[state]).inspect_err(|error| warn!("cannot notify systemd: {error}"));
}
