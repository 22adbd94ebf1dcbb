//! `keyrelay publish`

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use futures_util::future::{FusedFuture, OptionFuture};
use futures_util::{FutureExt, TryStreamExt};
use keyrelay::events::{EventName, Events, Trouble};
use keyrelay::identity::Did;
use serde_json::value::RawValue;
use tokio_util::codec::{Decoder, FramedRead, LinesCodec, LinesCodecError};
use tracing::{info, warn};

use super::client_args::EventArgs;
use super::process;

const MAX_LINE_LEN: usize = 16 << 20;
const PATIENCE_AFTER_SIGNAL: std::time::Duration = std::time::Duration::from_secs(3);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("declared").required(true).multiple(true))]
pub struct Args {
    /// An event that anyone may watch
    #[arg(long, value_name = "NAME", group = "declared")]
    public: Vec<EventName>,
    /// An event that only these DIDs may watch
    #[arg(long, value_name = "NAME=DID,...", group = "declared", value_parser = guarded)]
    guarded: Vec<(EventName, Vec<Did>)>,
    /// The repo that binds this key, for a relay that admits hosts by their operator
    #[arg(long, value_name = "DID")]
    repo: Option<Did>,
    #[command(flatten)]
    events: EventArgs,
}

fn guarded(text: &str) -> Result<(EventName, Vec<Did>)> {
    let (name, dids) = text.split_once('=').context("write NAME=DID,DID")?;
    Ok((name.parse()?, dids.split(',').map(|did| did.trim().parse()).collect::<Result<_, _>>()?))
}

#[derive(serde::Deserialize)]
struct Line<'a> {
    event: String,
    #[serde(borrow)]
    data: &'a RawValue,
}

/// Yields a line that is too long or not UTF-8 as an item, since an error would end the stream.
struct Lines(LinesCodec);

impl Decoder for Lines {
    type Item = Result<String, LinesCodecError>;
    type Error = std::io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        Ok(self.0.decode(input).transpose())
    }

    fn decode_eof(&mut self, input: &mut BytesMut) -> std::io::Result<Option<Self::Item>> {
        Ok(self.0.decode_eof(input).transpose())
    }
}

#[derive(Default)]
struct Tally {
    sent: AtomicUsize,
    /// Lines that were refused, and troubles in which an event may have been lost.
    faults: AtomicUsize,
}

pub async fn run(args: Args) -> Result<()> {
    let guarded = args.guarded.into_iter().map(|(name, dids)| (name, Some(dids)));
    let declared: Vec<_> = args.public.into_iter().map(|name| (name, None)).chain(guarded).collect();
    let names: HashSet<_> = declared.iter().map(|(name, _)| name.clone()).collect();
    ensure!(names.len() == declared.len(), "an event is declared twice; give each one --public or one --guarded");

    let tally = Arc::new(Tally::default());
    let (did, builder) = args.events.builder()?;
    let seen = tally.clone();
    let (events, mut connection) = builder
        .publishing(args.repo)
        .on_trouble(move |trouble| {
            let has_sent = seen.sent.load(Relaxed) > 0;
            let is_harmless = matches!(trouble, Trouble::Disconnected { was_open, .. } if !(was_open && has_sent));
            seen.faults.fetch_add((!is_harmless).into(), Relaxed);
            warn!("{trouble}");
        })
        .connect();
    info!("publishing as {did}");
    let read = async {
        for (name, guard) in declared {
            events.declare(name, guard).await?;
        }
        let (mut lines, mut number) =
            (FramedRead::new(tokio::io::stdin(), Lines(LinesCodec::new_with_max_length(MAX_LINE_LEN))), 0);
        while let Some(line) = lines.try_next().await.with_context(|| format!("cannot read line {}", number + 1))? {
            number += 1;
            match publish(&events, &names, line).await {
                Ok(count) => tally.sent.fetch_add(count, Relaxed),
                Err(error) => {
                    warn!("line {number} was not published: {error:#}");
                    tally.faults.fetch_add(1, Relaxed)
                }
            };
        }
        anyhow::Ok(())
    };
    let mut stop = std::pin::pin!(process::shutdown_signal()?.fuse());
    let outcome = tokio::select! {
        biased;
        stopped = &mut connection => return Ok(stopped??),
        () = &mut stop => Ok(()),
        outcome = read => outcome,
    };
    drop(events);
    let give_up = async {
        OptionFuture::from((!stop.is_terminated()).then_some(&mut stop)).await;
        tokio::time::sleep(PATIENCE_AFTER_SIGNAL).await;
    };
    tokio::select! {
        stopped = connection => stopped??,
        () = give_up => anyhow::bail!("stopped before the relay had confirmed everything"),
    }
    ensure!(tally.faults.load(Relaxed) == 0, "some events were not published, or may have been lost");
    outcome
}

/// Returns how many events the line held.
async fn publish(
    events: &Events,
    declared: &HashSet<EventName>,
    line: Result<String, LinesCodecError>,
) -> Result<usize> {
    let line = line?;
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(0);
    }
    let line: Line<'_> = serde_json::from_str(line).context("it is not JSON with an event and its data")?;
    let event = line.event.parse()?;
    ensure!(declared.contains(&event), "{} is not declared with --public or --guarded", line.event);
    events.publish(&event, line.data).await?;
    Ok(1)
}
