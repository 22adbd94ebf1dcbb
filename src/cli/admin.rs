//! `keyrelay admin`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use futures_util::TryStreamExt;
use keyrelay::client::Admin;
use keyrelay::secret::SharedSecret;
use serde_json::{Value, json};

use super::client_args::CaArgs;
use super::process::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// The relay's admin listener
    #[arg(long, global = true, default_value = "http://127.0.0.1:9464", env = "KEYRELAY_ADMIN_URL", value_parser = keyrelay::settings::http_url)]
    url: url::Url,
    /// The file that holds the admin token
    #[arg(long, global = true, value_name = "FILE", env = "KEYRELAY_ADMIN_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    ca: CaArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the links
    Hosts,
    /// Show totals since the start
    Stats,
    /// Follow registrations, refusals and deliveries
    Tail,
    /// Close the hosts whose labels match, and keep them out
    Disable { regex: String },
    /// Let disabled hosts whose labels match come back
    Enable { regex: String },
    /// Shut the relay down gracefully, as SIGTERM does
    Drain,
}

pub async fn run(args: Args) -> Result<()> {
    let token =
        SharedSecret::read(&args.token_file.context("name the file that holds the admin token with --token-file")?)?;
    let admin = Admin::new(args.url, token, &args.ca.roots()?)?;
    let show = |output: &Value, as_text: fn(&Value) -> String| {
        print_line(if args.json { output.to_string() } else { as_text(output) })
    };
    let (name, pattern) = match args.command {
        Command::Hosts => return show(&admin.call("hosts", None).await?, table),
        Command::Stats => return show(&admin.call("stats", None).await?, |stats| pairs(stats, "").join("\n")),
        Command::Drain => return show(&admin.call("drain", Some(json!({}))).await?, |_| "draining".into()),
        Command::Tail => {
            let mut entries = admin.tail().await?;
            eprintln!("following the relay");
            while let Some(entry) =
                entries.try_next().await.context("the feed broke off; entries may have been missed")?
            {
                show(&entry, feed_line)?;
            }
            return Ok(());
        }
        Command::Disable { regex } => ("disable", regex),
        Command::Enable { regex } => ("enable", regex),
    };
    let output = admin.call(name, Some(json!({"pattern": pattern}))).await?;
    let labels = output["labels"].as_array().map_or(&[][..], Vec::as_slice);
    if labels.is_empty() {
        eprintln!(
            "no {} matches '{pattern}'; nothing was changed",
            if name == "enable" { "disabled label" } else { "host's label" }
        );
    } else if output["stored"] == false && name == "disable" {
        eprintln!("the relay has no --state-dir, so this lasts until it restarts");
    }
    if args.json {
        print_line(&output)
    } else {
        labels.iter().try_for_each(|label| print_line(format_args!("{name}d {}", text(label))))
    }
}

fn text(value: &Value) -> String {
    keyrelay::text::excerpt(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

fn pairs(value: &Value, prefix: &str) -> Vec<String> {
    let pair = |(name, value): (&String, &Value)| match value {
        Value::Object(_) => pairs(value, &format!("{prefix}{name}.")),
        _ => vec![format!("{prefix}{name}={}", text(value))],
    };
    value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()).flat_map(pair).collect()
}

fn feed_line(entry: &Value) -> String {
    let mut rest = entry.clone();
    let [time, kind] = ["time", "kind"].map(|name| text(&rest[name].take()));
    format!("{time} {kind} {}", pairs(&rest, "").join(" "))
}

fn table(hosts: &Value) -> String {
    let row = |host: &Value| {
        let number = |name: &str| host[name].as_u64().unwrap_or_default();
        let link = text(&host["transport"]) + if host["serving"] == true { "" } else { " (stand-by)" };
        let age = humantime::format_duration(Duration::from_secs(number("ageSeconds"))).to_string().replace(' ', "");
        let [received, sent] = ["bytesIn", "bytesOut"]
            .map(|name| host[name].as_u64().map_or("-".into(), |bytes| ByteSize(bytes).to_string()));
        let link = host["node"].as_str().iter().fold(link, |link, node| format!("{link} at {node}"));
        [text(&host["did"]), link, text(&host["address"]), age, text(&host["openRequests"]), received, sent]
    };
    let heading = ["DID", "LINK", "ADDRESS", "AGE", "OPEN", "IN", "OUT"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(hosts.as_array().into_iter().flatten().map(row)).collect();
    let widths: Vec<_> =
        (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0)).collect();
    let line =
        |row: &[String; 7]| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}
