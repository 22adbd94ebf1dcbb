//! `keyrelay listen`

use std::io::Write;

use anyhow::{Context, Result};
use keyrelay::host::{Delivery, Inbox};
use tokio::sync::mpsc::Receiver;

use super::client_args::DEFAULT_RELAY;
use super::host_args::HostArgs;
use super::process;

const MAX_BATCH: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let relay = args.host.client.relay().to_string();
    let flag = if relay == DEFAULT_RELAY { String::new() } else { format!(" --relay {relay}") };
    let host = args.host.host(|name| format!("try: keyrelay call {name} submitBid --data '{{}}'{flag}"))?;
    let (inbox, deliveries) = Inbox::new();
    let printer = tokio::task::spawn_blocking(|| print_all(deliveries));
    tokio::select! {
        biased;
        stopped = host.verified_only().run(inbox, process::shutdown_signal()?) => Ok(stopped?),
        Ok(Err(error)) = printer => Err(error).context("cannot write to standard output"),
    }
}

/// A caller is told `ok` only once its line has been written.
fn print_all(mut deliveries: Receiver<Delivery>) -> std::io::Result<()> {
    let mut batch = Vec::new();
    while deliveries.blocking_recv_many(&mut batch, MAX_BATCH) > 0 {
        let lines: String = batch.iter().map(line).collect();
        std::io::stdout().write_all(lines.as_bytes())?;
        batch.drain(..).for_each(Delivery::accept);
    }
    Ok(())
}

fn line(delivery: &Delivery) -> String {
    let body: String = keyrelay::text::one_line(delivery.body.get()).collect();
    // Neither a DID nor an NSID needs escaping.
    format!("{{\"caller\":\"{}\",\"nsid\":\"{}\",\"body\":{body}}}\n", delivery.caller, delivery.callback.nsid())
}
