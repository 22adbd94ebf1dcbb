//! The `keyrelay associate` commands that write and delete.

use std::time::SystemTime;

use anyhow::{Context, Result};
use keyrelay::identity::{AtUri, Did, DidKey, StrongRef};
use keyrelay::trust::Role;
use keyrelay::trust::write::{Scope, Statement, Writer};
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::account_args::AccountArgs;
use super::client_args::KeyArgs;
use super::input;
use super::process::print_line;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Bind a signing key, such as a host's, to your repo
    Key {
        /// The key to bind [default: the one in --key]
        #[arg(value_name = "DID")]
        did: Option<DidKey>,
        #[command(flatten)]
        key: KeyArgs,
        #[command(flatten)]
        common: Common,
    },
    /// As an operator, associate a subject: standing, until a time, or for a contract
    Subject {
        /// The subject's repo
        #[arg(value_name = "DID")]
        subject: Did,
        /// Only while this market.accept of yours is held; needs --expires
        #[arg(long, value_name = "AT-URI")]
        contract: Option<AtUri>,
        /// When it ends: an RFC 3339 time, or a duration from now
        #[arg(long, value_name = "WHEN", value_parser = expiry)]
        expires: Option<SystemTime>,
        #[command(flatten)]
        common: Common,
    },
    /// As an operator, claim a subject in badgeBlueKeys, with no expiry
    Claim {
        /// The subject's repo
        #[arg(value_name = "DID")]
        subject: Did,
        #[command(flatten)]
        common: Common,
    },
    /// As a subject, name your operator in your mirror record
    Operator {
        /// The operator's repo
        #[arg(value_name = "DID")]
        operator: Did,
        /// Rest on the present version of this record of the operator's; a guest needs it
        #[arg(long, value_name = "AT-URI")]
        proof: Option<AtUri>,
        #[command(flatten)]
        common: Common,
    },
    /// As a guest, ask the owner of a contract for an association
    Request {
        /// The owner's market.accept
        #[arg(long, value_name = "AT-URI")]
        contract: AtUri,
        /// The nonce that the owner gave you; - for standard input
        #[arg(long, value_name = "FILE", required_unless_present = "delete")]
        nonce_file: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// As the owner of a contract, check a guest's request and associate the guest
    Grant {
        /// The guest's repo
        #[arg(value_name = "DID")]
        guest: Did,
        /// Your market.accept
        #[arg(long, value_name = "AT-URI")]
        contract: AtUri,
        /// The nonce that you gave the guest; - for standard input
        #[arg(long, value_name = "FILE", required_unless_present = "delete")]
        nonce_file: Option<String>,
        /// When it ends: an RFC 3339 time, or a duration from now
        #[arg(long, value_name = "WHEN", value_parser = expiry, required_unless_present = "delete")]
        expires: Option<SystemTime>,
        #[command(flatten)]
        common: Common,
    },
    /// Claim an ssh key as your own
    SshKey {
        /// The public key, such as ~/.ssh/id_ed25519.pub; - for standard input
        file: String,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(clap::Args)]
pub struct Common {
    /// What the subject, or the key, does in the market
    #[arg(long, default_value = "requester")]
    role: Role,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
pub struct Change {
    /// Delete the record
    #[arg(long)]
    delete: bool,
    #[command(flatten)]
    account: AccountArgs,
}

fn expiry(text: &str) -> Result<SystemTime, &'static str> {
    let from_now = || keyrelay::settings::duration(text).map(|duration| SystemTime::now() + duration);
    let time = OffsetDateTime::parse(text, &Rfc3339).map(SystemTime::from).or_else(|_| from_now());
    time.map_err(|_| "write a time such as 2030-01-31T12:00:00Z, or a duration of up to a year, such as 2h")
}

pub async fn run(command: Command) -> Result<()> {
    let (statement, change) = match command {
        Command::Key { did, key, common } => {
            let did = did.map_or_else(|| key.load().map(|key| key.did_key().clone()), Ok)?;
            (Statement::SignerBinding(did, common.role), common.change)
        }
        Command::Subject { subject, contract, expires, common } => {
            (Statement::Association(subject, common.role, Scope { contract, expires_at: expires }), common.change)
        }
        Command::Claim { subject, common } => (Statement::Claim(subject, common.role), common.change),
        Command::Operator { operator, proof, common } => {
            (Statement::Mirror(operator, common.role, proof), common.change)
        }
        Command::Request { contract, nonce_file, common } => {
            (Statement::Request(contract, common.role, read_nonce(nonce_file)?), common.change)
        }
        Command::Grant { guest, contract, nonce_file, expires: Some(expires), common } if !common.change.delete => {
            let (writer, nonce) = (common.change.writer()?, read_nonce(nonce_file)?);
            return print_reference(&writer.grant(guest, common.role, contract, &nonce, expires).await?);
        }
        Command::Grant { guest, contract, common, .. } => {
            let scope = Scope { contract: Some(contract), expires_at: None };
            (Statement::Association(guest, common.role, scope), common.change)
        }
        Command::SshKey { file, change } => {
            let key = input::read(&file)?.parse().with_context(|| format!("cannot use {}", input::name(&file)))?;
            (Statement::SshKey(key), change)
        }
    };
    let writer = change.writer()?;
    if change.delete { delete(&writer, &statement).await } else { print_reference(&writer.write(&statement).await?) }
}

impl Change {
    fn writer(&self) -> Result<Writer> {
        Ok(Writer::new(self.account.open()?, self.account.read.repos()?))
    }
}

async fn delete(writer: &Writer, statement: &Statement) -> Result<()> {
    eprintln!("deleted {}", writer.delete(statement).await?);
    if let Statement::Claim(subject, _) | Statement::Association(subject, ..) = statement {
        for uri in writer.standing_records(subject).await? {
            eprintln!("warning: {subject} is still named by {uri}");
        }
    }
    Ok(())
}

fn read_nonce(file: Option<String>) -> Result<String> {
    Ok(file.map(|file| input::read(&file)).transpose()?.unwrap_or_default().trim().to_owned())
}

fn print_reference(written: &StrongRef) -> Result<()> {
    print_line(json!({"uri": written.uri, "cid": written.cid}))
}
