//! Measures the relay beside its peers. The program under test has core 0 to itself; this one takes core 1.
//! Tables go to standard output as Markdown, progress to standard error.

mod browser;
mod bulk;
mod callers;
mod case;
mod cases;
mod certificate;
mod chart;
mod churn;
mod cluster;
mod commands;
mod compare;
mod connection;
mod events;
mod hosts;
mod load;
mod memory;
mod operator;
mod peers;
mod report;
mod restart;
mod soak;
mod soak_traffic;
mod storm;
mod subjects;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::report::Table;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What to measure, and for how long.
#[derive(Clone, Parser)]
struct Options {
    /// The parts to run [default: all but soak]
    parts: Vec<Part>,
    /// Put each table in its place in this page, and the chart in images/peers.svg beside it
    #[arg(long, value_name = "PAGE")]
    write: Option<PathBuf>,
    /// The relay to measure [default: the keyrelay beside this program]
    #[arg(long)]
    keyrelay: Option<PathBuf>,
    /// Turns that each row gets; its figure is their median
    #[arg(long, default_value = "7")]
    rounds: std::num::NonZeroUsize,
    /// The length of a turn
    #[arg(long, default_value = "300ms", value_parser = keyrelay::settings::duration)]
    turn: Duration,
    /// Only the rows whose names hold one of these
    #[arg(long)]
    only: Vec<String>,
    #[arg(skip)]
    both_cores: bool,
    /// The hosts that a restart sends away
    #[arg(long, value_name = "COUNT", default_value = "5000")]
    restart_hosts: std::num::NonZeroUsize,
    /// The length of the soak
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = keyrelay::settings::duration)]
    soak: Duration,
}

#[derive(Clone, Copy, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Part {
    Peers,
    Wrk,
    OneConnection,
    BothCores,
    Hosts,
    Tokens,
    Bodies,
    Callers,
    Clients,
    Routes,
    Storm,
    Commands,
    Idle,
    Stalled,
    Operator,
    Churn,
    Bulk,
    LongPath,
    StalledStreams,
    FanOut,
    Filters,
    ClusterFaults,
    Restart,
    Soak,
}

impl Options {
    fn keyrelay(&self) -> Result<PathBuf> {
        self.keyrelay.clone().map_or_else(|| Ok(std::env::current_exe()?.with_file_name("keyrelay")), Ok)
    }

    fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| row.contains(part))
    }
}

impl Part {
    async fn measure(self, options: &Options) -> Result<Table> {
        match self {
            Self::Peers => {
                let (table, chart) = compare::peers(options).await?;
                if let Some(page) = &options.write {
                    std::fs::write(page.with_file_name("images/peers.svg"), chart)?;
                }
                Ok(table)
            }
            Self::Wrk => compare::run(options, [cases::wrk()]).await,
            Self::OneConnection => compare::run(options, [cases::one_connection()]).await,
            Self::BothCores => {
                compare::run(&Options { both_cores: true, ..options.clone() }, cases::both_cores()).await
            }
            Self::Hosts => compare::run(options, cases::hosts()).await,
            Self::Tokens => compare::run(options, [cases::tokens()]).await,
            Self::Bodies => compare::run(options, cases::bodies()).await,
            Self::Callers => compare::run(options, cases::callers()).await,
            Self::Clients => compare::run(options, [cases::clients()]).await,
            Self::Routes => compare::run(options, [cases::routes()]).await,
            Self::Storm => storm::run(options).await,
            Self::Commands => commands::run(options).await,
            Self::Idle => memory::idle_hosts(options).await,
            Self::Stalled => memory::stalled_host(options).await,
            Self::Operator => operator::run(options).await,
            Self::Churn => churn::run(options).await,
            Self::Bulk => bulk::cost(options).await,
            Self::LongPath => bulk::long_path(options).await,
            Self::StalledStreams => bulk::stalled_streams(options).await,
            Self::FanOut => events::fan_out(options).await,
            Self::Filters => events::filters(options).await,
            Self::ClusterFaults => cluster::faults(options).await,
            Self::Restart => restart::run(options).await,
            Self::Soak => soak::run(options).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    subjects::move_to_cores(&[1])?;
    let usual: Vec<_> = Part::value_variants().iter().copied().filter(|part| !matches!(part, Part::Soak)).collect();
    for part in if options.parts.is_empty() { &usual } else { &options.parts } {
        let table = Box::pin(part.measure(&options)).await?;
        println!("### {part}\n\n{table}");
        if let Some(page) = &options.write {
            table.write_into(page, &part.to_string())?;
        }
    }
    Ok(())
}
