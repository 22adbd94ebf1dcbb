//! The commands: arguments and printing only. Results go to standard output, everything else to standard error.

mod account_args;
mod admin;
mod associate;
mod associate_write;
mod attest;
mod call;
mod client_args;
mod config;
mod connect;
mod deployed;
mod doctor;
mod expose;
mod host_args;
mod input;
mod key;
mod listen;
mod logging;
mod login;
mod process;
mod publish;
mod serve;
mod token;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// A did:key ingress relay: verified callbacks for hosts with no public address
#[derive(Parser)]
#[command(name = "keyrelay", version = keyrelay::VERSION, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay
    Serve(Box<serve::Args>),
    /// Receive verified callbacks, and print each as a line of JSON
    Listen(listen::Args),
    /// Give a local server a public name
    Expose(expose::Args),
    /// Sign and post a callback
    Call(call::Args),
    /// Join standard input and output to a host's TCP port, as SSH's ProxyCommand
    Connect(connect::Args),
    /// Publish the events on standard input, each a line such as {"event": "vm.load", "data": 3}
    Publish(publish::Args),
    /// Print a publisher's events, each as a line of JSON
    Watch(watch::Args),
    /// See and control a running relay
    Admin(admin::Args),
    /// Check a relay from outside, and say how to mend what fails
    Doctor(doctor::Args),
    /// Make or show a key
    #[command(subcommand)]
    Key(key::Command),
    /// Print a service-auth token, for use with curl
    Token(token::Args),
    /// Sign or verify a record
    #[command(subcommand)]
    Attest(attest::Command),
    /// Sign in to a PDS, so that `associate` can write to its repo
    Login(Box<login::Args>),
    /// Write or check the records that tie a key to a repo, and a repo to an operator
    #[command(subcommand)]
    Associate(associate::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let command = config::with_sources(Cli::command())?;
    let matches = command.try_get_matches().unwrap_or_else(|error| config::masked(error).exit());
    match Cli::from_arg_matches(&matches)?.command {
        Command::Serve(args) => serve::run(*args)?,
        Command::Listen(args) => process::run_client(listen::run(args))?,
        Command::Expose(args) => process::run_client(expose::run(args))?,
        Command::Call(args) => process::run_client(call::run(args))?,
        Command::Connect(args) => process::run_client(connect::run(args))?,
        Command::Attest(command) => return process::run_client(attest::run(command)),
        Command::Login(args) => process::run_client(login::run(*args))?,
        Command::Associate(command) => return process::run_client(associate::run(command)),
        Command::Publish(args) => process::run_client(publish::run(args))?,
        Command::Watch(args) => process::run_client(watch::run(args))?,
        Command::Admin(args) => process::run_client(admin::run(args))?,
        Command::Doctor(args) => return process::run_client(doctor::run(args)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keyrelay", &mut script);
            process::print_line(String::from_utf8_lossy(&script))?;
        }
        Command::Key(command) => key::run(command)?,
        Command::Token(args) => process::run_client(token::run(args))?,
    }
    Ok(ExitCode::SUCCESS)
}
