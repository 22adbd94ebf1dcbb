//! `keyrelay watch`

use std::io::Write;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use keyrelay::events::{EventName, Notice, Subscription};
use keyrelay::identity::Did;
use serde_json::{Map, Value};
use tracing::{info, warn};

use super::client_args::EventArgs;
use super::process;

const MAX_BATCH: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The publisher
    did: Did,
    /// The event's name
    event: EventName,
    /// Only events whose data has all members of this JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    filter: Option<Map<String, Value>>,
    /// JSON to print with each event
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    tag: Option<Value>,
    /// Start with the latest event
    #[arg(long)]
    first_shot: bool,
    #[command(flatten)]
    events: EventArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let mut subscription = Subscription::new(args.did, args.event);
    (subscription.filter, subscription.tag, subscription.first_shot) =
        (args.filter.unwrap_or_default(), args.tag, args.first_shot);
    let (did, builder) = args.events.builder()?;
    let (events, connection) = builder.on_trouble(|trouble| warn!("{trouble}")).connect();
    let mut batches =
        events.subscribe(subscription).await.ready_chunks(MAX_BATCH).take_until(Box::pin(process::shutdown_signal()?));
    let mut output = std::io::BufWriter::new(std::io::stdout());
    while let Some(batch) = batches.next().await {
        for notice in batch {
            match notice {
                Notice::Event(event) => writeln!(output, "{}", serde_json::to_string(&event)?)?,
                Notice::Subscribed => info!("subscribed as {did}"),
                Notice::Missed => warn!("events may have been missed here"),
                Notice::Refused(reason) => bail!("the subscription of {did} was refused: {reason}"),
                _ => {}
            }
        }
        output.flush().context("cannot write to standard output")?;
    }
    // The watch ends by itself only when the connection does.
    if batches.take_result().is_some() { Ok(()) } else { Ok(connection.await??) }
}
