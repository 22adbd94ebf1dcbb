//! How long commands take, from their start to their result.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use keyrelay::Transport;
use tempfile::TempDir;
use testkit::http::Server;
use testkit::process::Process;

use crate::report::{Spread, Table};
use crate::subjects::{NO_DIRECTORY, Tunnel};
use crate::{Options, workload};

/// A folder of input files, in which commands run.
#[derive(Clone)]
struct Shell {
    keyrelay: PathBuf,
    folder: PathBuf,
    relay: String,
}

/// How a command shows that it has done its work.
enum Done {
    Exits,
    /// It prints a line, and stays.
    Prints,
    /// It logs a line, and stays.
    Logs,
    /// It prints this many lines, once another command has run.
    PrintsAfter(usize, String),
}

impl Shell {
    /// A last word such as `<name` names the file for standard input.
    fn command(&self, line: &str) -> Result<Command> {
        let (mut command, (line, input)) =
            (Command::new(&self.keyrelay), line.split_once(" <").unwrap_or((line, "/dev/null")));
        command.args(line.split(' ')).current_dir(&self.folder).env("HOME", &self.folder).env_remove("XDG_STATE_HOME");
        command.env("KEYRELAY_RELAY", &self.relay).stdin(File::open(self.folder.join(input))?);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    fn output(&self, line: &str) -> Result<Vec<u8>> {
        let output = self.command(line)?.output()?;
        ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    fn millis(&self, line: &str, done: &Done) -> Result<f64> {
        let mut started = Instant::now();
        if let Done::Exits = done {
            return self.output(line).map(|_| started.elapsed().as_secs_f64() * 1e3);
        }
        let mut child = self.command(line)?.spawn()?;
        let mut out = BufReader::new(child.stdout.take().context("no output")?).lines();
        let mut log = BufReader::new(child.stderr.take().context("no log")?).lines();
        let is_done = std::thread::scope(|scope| match done {
            Done::Prints => out.next().is_some(),
            Done::PrintsAfter(count, other) => {
                log.next();
                started = Instant::now();
                let watched = scope.spawn(move || out.nth(count - 1).is_some());
                let has_run = self.output(other).is_ok();
                while has_run && !watched.is_finished() && started.elapsed().as_secs() < 20 {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                _ = child.kill();
                watched.join().is_ok_and(|has_all| has_all)
            }
            _ => log.next().is_some(),
        });
        let millis = started.elapsed().as_secs_f64() * 1e3;
        child.kill()?;
        child.wait()?;
        ensure!(is_done, "{line} did not give its result");
        Ok(millis)
    }
}

pub async fn run(options: &Options) -> Result<Table> {
    let sink = Server::raw(async |mut socket| tokio::io::copy(&mut socket, &mut tokio::io::sink()).await).await?;
    let listener = Tunnel::direct(options, Transport::H2, "listen").await?;
    let relay = format!("http://localhost:{}", listener.server.address.port());
    let exposed =
        Process::start(options.keyrelay()?, ["expose", "--tcp", &sink.address.to_string(), "--relay", &relay])?;
    let (folder, bidder) = (TempDir::new()?, workload::BIDDER);
    let shell = Shell { keyrelay: fs::canonicalize(options.keyrelay()?)?, folder: folder.path().into(), relay };
    let (host, tcp) = (listener.client.line(0).await?, exposed.line(0).await?);

    let own = String::from_utf8(shell.output("key new")?)?.trim().to_owned();
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes);
    for (name, len) in [("small", workload::BID_LEN), ("large", 2_000_000)] {
        write(name, workload::record(len).to_string().as_bytes())?;
        write(&format!("signed-{name}"), &shell.output(&format!("attest sign --repo {bidder} {name}"))?)?;
    }
    let event = format!("{{\"event\":\"e\",\"data\":{{\"text\":\"{:x<189}\"}}}}\n", "");
    write("few", event.repeat(2000).as_bytes())?;
    write("many", event.repeat(20_000).as_bytes())?;
    write("bulk", &vec![7; 256 << 20])?;

    let serve = format!("serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 {NO_DIRECTORY}");
    let verify = format!("attest verify --signature-only {NO_DIRECTORY} --repo {bidder}");
    let events = |count, file| Done::PrintsAfter(count, format!("publish --public e <{file}"));
    let rows = [
        ("`--version`", "--version".into(), Done::Exits),
        ("`serve`, until it listens", serve, Done::Logs),
        ("`listen`, until its URL", format!("listen {NO_DIRECTORY}"), Done::Prints),
        ("`token`", format!("token {host} submitBid"), Done::Exits),
        ("`call`, 1.3 KB", format!("call {host} submitBid --data @small"), Done::Exits),
        ("`call`, 2 MB", format!("call {host} submitBid --data @large"), Done::Exits),
        ("`attest sign`, 1.3 KB", format!("attest sign --repo {bidder} small"), Done::Exits),
        ("`attest sign`, 2 MB", format!("attest sign --repo {bidder} large"), Done::Exits),
        ("`attest verify`, 1.3 KB", format!("{verify} signed-small"), Done::Exits),
        ("`attest verify`, 2 MB", format!("{verify} signed-large"), Done::Exits),
        ("`connect`, with no input", format!("connect {tcp}"), Done::Exits),
        ("`connect`, 256 MiB", format!("connect {tcp} <bulk"), Done::Exits),
        ("`publish` to `watch`, 2,000 events", format!("watch {own} e"), events(2000, "few")),
        ("`publish` to `watch`, 20,000 events", format!("watch {own} e"), events(20_000, "many")),
    ];
    let mut table = Table::new(&["", "ms"]);
    for (name, line, done) in rows.into_iter().filter(|(name, ..)| options.wants(name)) {
        let (shell, rounds) = (shell.clone(), options.rounds.get());
        let time = move || (0..rounds).map(|_| shell.millis(&line, &done)).collect::<Result<Vec<_>>>();
        table.row(&[&name, &Spread::of(tokio::task::spawn_blocking(time).await??)]);
    }
    Ok(table)
}
