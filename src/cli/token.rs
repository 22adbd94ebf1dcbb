//! `keyrelay token`

use std::time::Duration;

use anyhow::Result;

use super::call::CallArgs;
use super::process;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: CallArgs,
    /// How long the token is good for
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = keyrelay::settings::duration)]
    ttl: Duration,
}

pub async fn run(Args { call, ttl }: Args) -> Result<()> {
    let caller = call.caller()?;
    let destination = caller.locate(&call.target, &call.method).await?;
    eprintln!("for POST {}", destination.url);
    process::print_line(caller.token(&destination.audience, &call.method, ttl))
}
