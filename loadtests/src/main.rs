//! Measures the relay beside its peers. The program under test has core 0 to itself; this one takes core 1.
//! Tables go to standard output as Markdown, progress to standard error.

mod bulk;
mod callbacks;
mod callers;
mod churn;
mod cluster;
mod events;
mod hosts;
mod memory;
mod operator;
mod report;
mod subjects;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What to measure, and for how long.
#[derive(Parser)]
struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// The relay to measure [default: the keyrelay beside this program]
    #[arg(long)]
    keyrelay: Option<PathBuf>,
    /// Turns that each row gets; its figure is their median
    #[arg(long, default_value = "15")]
    rounds: std::num::NonZeroUsize,
    /// The length of a turn
    #[arg(long, default_value = "400ms", value_parser = keyrelay::settings::duration)]
    turn: Duration,
    /// Only the rows whose names hold one of these
    #[arg(long)]
    only: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Callbacks,
    Idle,
    Stalled,
    Bulk,
    LongPath,
    StalledStreams,
    Churn,
    Operator,
    FanOut,
    Filters,
    ClusterFaults,
}

impl Options {
    fn keyrelay(&self) -> Result<PathBuf> {
        self.keyrelay.clone().map_or_else(|| Ok(std::env::current_exe()?.with_file_name("keyrelay")), Ok)
    }

    fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| row.contains(part))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    subjects::move_to_cores(&[1])?;
    for part in if options.parts.is_empty() { Part::value_variants() } else { &options.parts } {
        match part {
            Part::Callbacks => callbacks::run(&options).await?,
            Part::Bulk => bulk::cost(&options).await?,
            Part::LongPath => bulk::long_path(&options).await?,
            Part::StalledStreams => bulk::stalled_streams(&options).await?,
            Part::Churn => churn::run(&options).await?,
            Part::Operator => operator::run(&options).await?,
            Part::FanOut => events::fan_out(&options).await?,
            Part::Filters => events::filters(&options).await?,
            Part::ClusterFaults => cluster::faults(&options).await?,
            Part::Idle => memory::idle_hosts(&options).await?,
            Part::Stalled => memory::stalled_host(&options).await?,
        }
    }
    Ok(())
}
