//! `keyrelay expose`

use std::io::IsTerminal;
use std::time::Instant;

use anyhow::Result;
use http::StatusCode;
use keyrelay::exchange::respond_error;
use keyrelay::host::{Origin, OriginUrl, TcpTarget, WithTcp};
use keyrelay::text::excerpt;
use keyrelay::{Handler, Request, Response};

use super::host_args::HostArgs;
use super::process;

#[derive(clap::Args)]
pub struct Args {
    /// The local HTTP server: a port, name:port or a URL
    #[arg(value_name = "PORT|URL", required_unless_present = "tcp")]
    origin: Option<OriginUrl>,
    /// A local TCP server, such as sshd, for `keyrelay connect`: a port or name:port
    #[arg(long, value_name = "ADDR")]
    tcp: Option<TcpTarget>,
    /// Show a line for each request even when standard error is not a terminal
    #[arg(long)]
    log_requests: bool,
    #[command(flatten)]
    host: HostArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let host = args.host.host(|name| {
        let http = args.origin.iter().map(|origin| format!("forwarding to {origin}"));
        let tcp = args.tcp.iter().map(|target| format!("keyrelay connect {name} reaches {target}"));
        http.chain(tcp).collect::<Vec<_>>().join("; ")
    })?;
    let roots = args.host.client.roots()?;
    let http = OptionalOrigin(args.origin.map(|url| Origin::new(url, &roots)));
    let (is_on, stop) = (args.log_requests || std::io::stderr().is_terminal(), process::shutdown_signal()?);
    match args.tcp {
        Some(target) => host.run(Logged { handler: WithTcp::new(target, http), is_on }, stop).await?,
        None => host.run(Logged { handler: http, is_on }, stop).await?,
    }
    Ok(())
}

struct OptionalOrigin(Option<Origin>);

impl Handler for OptionalOrigin {
    async fn handle(&self, request: Request) -> Response {
        match &self.0 {
            Some(origin) => origin.handle(request).await,
            None => respond_error(StatusCode::NOT_FOUND, "NotFound", "this host exposes only a TCP port"),
        }
    }
}

struct Logged<H> {
    handler: H,
    is_on: bool,
}

impl<H: Handler> Handler for Logged<H> {
    async fn handle(&self, request: Request) -> Response {
        // The query is left out, since it may hold secrets.
        let asked = self.is_on.then(|| {
            let caller = request.headers().get("x-relay-caller").and_then(|stamp| stamp.to_str().ok());
            let caller = caller.map(|did| format!(" from {}", excerpt(did))).unwrap_or_default();
            (excerpt(&format!("{} {}", request.method(), request.uri().path())), caller, Instant::now())
        });
        let response = self.handler.handle(request).await;
        if let Some((what, caller, started)) = asked {
            tracing::info!("{} {what} {:.1?}{caller}", response.status().as_u16(), started.elapsed());
        }
        response
    }
}
