//! `keyrelay connect`

use std::io::IsTerminal;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use keyrelay::client::{Target, Tunnel};

use super::client_args::ClientArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The host's did:key or URL
    #[arg(value_name = "DID|URL")]
    host: Target,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let url = match args.host {
        Target::Key(key) => {
            let url = args.client.relay().host_url(&key.label());
            url.parse().context("say what the relay is called with --relay-hostname")?
        }
        Target::Url(url) => url,
        _ => bail!("name the host by its did:key or its URL"),
    };
    let tunnel = Tunnel::open(&url, &args.client.roots()?).await?;
    let (input, output, is_typed) = (tokio::io::stdin(), take_stdout()?, std::io::stdin().is_terminal());
    Ok(if is_typed { tunnel.join_terminal(input, output).await } else { tunnel.join(input, output).await }?)
}

/// Standard output as a file that closes on drop, so that its reader sees the end while input still flows.
fn take_stdout() -> std::io::Result<tokio::fs::File> {
    let output = std::io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(std::fs::File::options().write(true).open("/dev/null")?)?;
    Ok(std::fs::File::from(output).into())
}
