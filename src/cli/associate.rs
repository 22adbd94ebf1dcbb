//! `keyrelay associate`

use std::process::ExitCode;

use anyhow::Result;
use keyrelay::identity::{Did, DidKey};
use keyrelay::trust::{Denial, TrustSettings};

use super::associate_write;
use super::client_args::ReadArgs;
use super::process::print_line;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Explain why a repo has or lacks an operator; exit 0 if it has one, 1 if not, 2 if that could not be told
    Check(Box<CheckArgs>),
    #[command(flatten)]
    Write(Box<associate_write::Command>),
}

#[derive(clap::Args)]
pub struct CheckArgs {
    /// The subject's repo
    did: Did,
    /// Also check that the repo binds this host key
    #[arg(long, value_name = "DID")]
    host_key: Option<DidKey>,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    trust: TrustSettings,
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check(args) => check(*args).await,
        Command::Write(command) => associate_write::run(*command).await.map(|()| ExitCode::SUCCESS),
    }
}

async fn check(args: CheckArgs) -> Result<ExitCode> {
    let (steps, verdict) = args.read.trust(args.trust)?.explain(&args.did, args.host_key.as_ref()).await;
    steps.iter().try_for_each(print_line)?;
    let (line, code) = match verdict {
        Ok(standing) => {
            let until = standing.expires_at.map(|time| format!(" until {}", humantime::format_rfc3339_seconds(time)));
            (format!("operator: {}{}", standing.operator, until.unwrap_or_default()), 0)
        }
        Err(Denial::Refused(reason)) => (format!("no operator: {reason}"), 1),
        Err(Denial::Unavailable(reason)) => (format!("could not tell: {reason}"), 2),
    };
    print_line(line).map(|()| code.into())
}
