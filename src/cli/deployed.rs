//! The deployed Go relay's names for settings. See `docs/swap.md`.

use std::time::Duration;

use clap::Arg;
use keyrelay::relay::Settings;
use keyrelay::settings::duration;

/// Our flag, and what follows `--ingress-relay-` in theirs.
const PREFIXED: [(&str, &str); 10] = [
    ("service-id", "service-id"),
    ("request-timeout", "timeout"),
    ("nonce-ttl", "nonce-ttl"),
    ("additional-hosts", "additional-hosts"),
    ("allowed-dids", "allowed-dids"),
    ("plc-url", "plc-url"),
    ("expire-sessions", "expire-sessions"),
    ("ask-listen", "ask-listen"),
    ("caddy-admin-socket", "caddy-admin-socket"),
    ("caddy-custom-domains", "caddy-custom-domains"),
];

/// Settings that have no flag of ours to stand for.
#[derive(clap::Args)]
#[group(id = "deployed")]
pub struct Args {
    #[arg(long, hide = true, conflicts_with = "max_json_body", value_parser = clap::value_parser!(u16).range(1..))]
    ingress_relay_max_body_mib: Option<u16>,
    #[arg(long, hide = true, value_parser = duration)]
    ingress_relay_keepalive: Option<Duration>,
    #[arg(long, hide = true, value_parser = duration)]
    ingress_relay_keepalive_timeout: Option<Duration>,
}

impl Args {
    pub fn apply(&self, settings: &mut Settings) {
        if let Some(mib) = self.ingress_relay_max_body_mib {
            settings.limits.max_json_body = usize::from(mib) << 20;
        }
        if self.ingress_relay_keepalive.or(self.ingress_relay_keepalive_timeout).is_some() {
            tracing::info!("the keepalive settings have no effect: a quiet link is pinged every 10 s");
        }
    }
}

/// Adds their flag to `arg`, and returns the name of their variable as it would be written as a flag.
pub fn alias(arg: Arg) -> (Arg, Option<String>) {
    let ours = arg.get_long().unwrap_or_default().to_owned();
    match PREFIXED.iter().find(|(flag, _)| *flag == ours) {
        Some((_, theirs)) => {
            (arg.alias(format!("ingress-relay-{theirs}")), Some(format!("socialweb-ingress-relay-{theirs}")))
        }
        None if ["hostname", "listen", "unix-socket"].contains(&&*ours) => {
            (arg, Some(format!("socialweb-ingress-relay-{ours}")))
        }
        None if ours.starts_with("tls-") || ours.starts_with("ingress-relay-") => {
            (arg, Some(format!("socialweb-{ours}")))
        }
        None => (arg, None),
    }
}
