//! The flags that `listen` and `expose` share, and the host that they describe.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use anyhow::Result;
use keyrelay::Transport;
use keyrelay::account::Account;
use keyrelay::atproto::DirectorySettings;
use keyrelay::host::{Event, Host};
use keyrelay::identity::{Did, Label};
use tracing::{info, warn};

use super::client_args::ClientArgs;
use super::process;

#[derive(clap::Args)]
pub struct HostArgs {
    #[command(flatten)]
    pub client: ClientArgs,
    /// The kind of link: auto, h2, json or webrtc. auto takes h2, and falls back to json
    #[arg(long, value_name = "KIND", default_value = "auto", value_parser = transport)]
    transport: std::option::Option<Transport>,
    /// Also accept tokens addressed to this DID, such as your repo's; callbacks must then verify, while other paths stay open
    #[arg(long, value_name = "DID", value_parser = Did::without_fragment)]
    audience: Vec<Did>,
    /// Serve this custom domain too, whose _xrpc TXT record holds this host's did:key
    #[arg(long, value_name = "NAME", value_parser = keyrelay::settings::hostname)]
    domain: Vec<String>,
    /// The repo that binds this key, for a relay that admits hosts by their operator
    #[arg(long, value_name = "DID")]
    repo: Option<Did>,
    /// Take a callback only from its record's author, with the record signed by a key of that repo
    #[arg(long)]
    require_attestation: bool,
    /// Listen as the repo of this login, under its label, on WebRTC that is signalled through its records
    #[arg(long, value_name = "FILE", conflicts_with = "repo")]
    announce: Option<PathBuf>,
    /// Used only with a relay that does not verify callbacks.
    #[command(flatten)]
    directory: DirectorySettings,
}

fn transport(name: &str) -> Result<Option<Transport>, &'static str> {
    if name == "auto" { Ok(None) } else { name.parse().map(Some).map_err(|_| "write auto, h2, json or webrtc") }
}

/// Marks a key as hosted for as long as the result lives. A second host is allowed, since that is how one is replaced.
fn mark_hosted(key: &Path) -> Option<File> {
    // Opening a pipe again would wait for another writer.
    let file = key.is_file().then(|| File::open(key))?.ok()?;
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        warn!(
            "another process here hosts the key in {}; on the same relay, this one takes all its requests. To run both, give each its own --key",
            key.display()
        );
    }
    _ = (file.unlock(), file.try_lock_shared());
    Some(file)
}

impl HostArgs {
    /// The host, which prints its URL when it first connects, and then a `hint` about how to name it in a command.
    pub fn host(&self, hint: impl FnOnce(&str) -> String) -> Result<Host> {
        let (roots, key) = (self.client.roots()?, self.client.key.load_or_create()?);
        let account = self.announce.as_ref().map(|file| Account::open(file, &roots)).transpose()?;
        anyhow::ensure!(
            account.is_none() || self.transport.is_none_or(|it| it == Transport::WebRtc),
            "--announce needs --transport webrtc"
        );
        let mark = if account.is_none() { mark_hosted(&self.client.key.path()?) } else { None };
        let url_of = |account: &Account| self.client.relay().host_url(&Label::of(account.did().as_str()));
        let hint = hint(&account.as_ref().map_or_else(|| key.did_key().to_string(), url_of));
        let did = account.as_ref().map_or_else(|| key.did_key().to_string(), |account| account.did().to_string());
        for name in &self.domain {
            info!("{name} must lead to the relay, and have this record: _xrpc.{name}. TXT \"{did}\"");
        }
        let host = Host::new(self.client.relay(), key).roots(roots).directory(self.directory.clone());
        let host = self.audience.iter().cloned().fold(host, Host::audience);
        let host = self.domain.iter().cloned().fold(host, Host::domain);
        let host = self.transport.into_iter().fold(host, Host::transport);
        let host = self.repo.iter().cloned().fold(host, Host::repo);
        let host = if self.require_attestation { host.require_attestation() } else { host };
        let host = account.into_iter().fold(host, Host::announced_by);
        let (url, relay, first, announced) = (host.url(), self.client.relay(), Once::new(), OnceLock::new());
        Ok(host.on_event(move |event| match event {
            Event::Connected { transport, .. } => {
                let _held = &mark;
                info!("connected to {relay} on the {transport} link");
                first.call_once(|| {
                    _ = process::print_line(&url);
                    _ = announced.get().map(process::print_line);
                    info!("{hint}");
                });
            }
            Event::Disconnected { reason, retry_in } => warn!("{reason}; trying {relay} again in {retry_in:.1?}"),
            Event::Announced(listen) => _ = announced.set(serde_json::json!(listen)),
            _ => {}
        }))
    }
}
