//! `keyrelay expose`

use anyhow::Result;
use keyrelay::host::{Origin, OriginUrl};

use super::client_args::HostArgs;
use super::process;

#[derive(clap::Args)]
pub struct Args {
    /// The local server: a port, name:port or a URL
    #[arg(value_name = "PORT|URL")]
    origin: OriginUrl,
    #[command(flatten)]
    host: HostArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let host = args.host.host(|_| format!("forwarding to {}", args.origin))?;
    let origin = Origin::new(args.origin, &args.host.client.roots()?);
    Ok(host.run(origin, process::shutdown_signal()?).await?)
}
