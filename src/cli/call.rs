//! `keyrelay call`

use std::io::{IsTerminal, Write};

use anyhow::{Context, Result, bail};
use keyrelay::client::{Caller, Target};
use keyrelay::gate::Callback;
use keyrelay::identity::{Did, Nsid};

use super::client_args::ClientArgs;
use super::input;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: CallArgs,
    /// The JSON input: itself, @FILE, or @- for standard input
    #[arg(long, short, value_name = "JSON|@FILE|@-", default_value = "{}")]
    data: String,
}

/// Who calls what, on whom.
#[derive(clap::Args)]
pub struct CallArgs {
    /// A host's did:key, a URL, or a DID with #serviceId
    #[arg(value_name = "DID|URL")]
    pub target: Target,
    /// submitRfp, submitBid, submitAccept, submitEvent or any NSID
    #[arg(value_name = "NAME", value_parser = method)]
    pub method: Nsid,
    /// Sign as this repo, whose DID document has the key as #atproto
    #[arg(long, value_name = "DID")]
    issuer: Option<Did>,
    /// The token's aud, in place of the one that fits the target
    #[arg(long, value_name = "DID")]
    audience: Option<String>,
    /// The PLC directory that resolves a did:plc target [default: the public one]
    #[arg(long, value_name = "URL", env = "KEYRELAY_PLC_URL", value_parser = keyrelay::settings::http_url)]
    plc_url: Option<url::Url>,
    /// Let a target's DID lead to plain HTTP and private addresses, as a --plc-url on this machine does
    #[arg(long, env = "KEYRELAY_ALLOW_PRIVATE_ADDRESSES", value_parser = clap::builder::BoolishValueParser::new())]
    allow_private_addresses: bool,
    #[command(flatten)]
    client: ClientArgs,
}

impl CallArgs {
    pub fn caller(&self) -> Result<Caller> {
        let caller = Caller::new(self.client.relay(), self.client.key.load()?).roots(self.client.roots()?);
        let caller = self.issuer.iter().cloned().fold(caller, Caller::issuer);
        let caller = self.audience.iter().cloned().fold(caller, Caller::audience);
        let caller = if self.allow_private_addresses { caller.allow_private_addresses() } else { caller };
        Ok(self.plc_url.iter().cloned().fold(caller, Caller::plc_url))
    }
}

fn method(name: &str) -> Result<Nsid, &'static str> {
    let nsid = name.parse().map_or(name, |callback: Callback| callback.nsid());
    nsid.parse().map_err(|_| "write submitRfp, submitBid, submitAccept, submitEvent or a whole NSID")
}

pub async fn run(args: Args) -> Result<()> {
    let body = read_json(&args.data)?;
    let reply = args.call.caller()?.call(&args.call.target, &args.call.method, body.into()).await?;
    let mut output = std::io::stdout();
    output.write_all(reply.body())?;
    if output.is_terminal() && !reply.body().ends_with(b"\n") {
        writeln!(output)?;
    }
    output.flush()?;
    if reply.status().is_success() {
        return Ok(());
    }
    let who = if reply.headers().contains_key("x-relay-error") { "relay" } else { "host" };
    bail!("the {who} answered {}: {}", reply.status(), keyrelay::text::excerpt(&String::from_utf8_lossy(reply.body())))
}

/// The JSON text that an argument holds or names.
pub fn read_json(argument: &str) -> Result<String> {
    let (place, text) = match argument.strip_prefix('@') {
        Some(file) => (input::name(file), input::read(file)?),
        None => ("--data (to send a file, write @FILE)", argument.to_owned()),
    };
    serde_json::from_str::<serde::de::IgnoredAny>(&text).with_context(|| format!("{place} is not JSON"))?;
    Ok(text)
}
