//! `keyrelay attest`

use std::process::ExitCode;

use anyhow::{Context, Result};
use keyrelay::identity::Did;
use keyrelay::identity::attestation::{self, Signature};
use keyrelay::trust::{Denial, TrustSettings};
use serde_json::{Value, json};

use super::client_args::{KeyArgs, ReadArgs};
use super::{input, process};

const INVALID: u8 = 1;
const COULD_NOT_TELL: u8 = 2;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a record with your signature added
    Sign {
        #[command(flatten)]
        record: RecordArgs,
        /// Name this DID as the signature's issuer
        #[arg(long, value_name = "DID")]
        issuer: Option<Did>,
        #[command(flatten)]
        key: KeyArgs,
    },
    /// Check a record; exit 0 if it is valid, 1 if not, 2 if that could not be told
    Verify {
        #[command(flatten)]
        record: RecordArgs,
        /// Do not ask whether the repo vouches for the key; nothing is fetched
        #[arg(long)]
        signature_only: bool,
        #[command(flatten)]
        read: ReadArgs,
    },
}

#[derive(clap::Args)]
pub struct RecordArgs {
    /// The record as JSON, or - for standard input
    file: String,
    /// The repo that the record lives in
    #[arg(long, value_name = "DID")]
    repo: Did,
    /// The record is a proof or a receipt, for the record in this file
    #[arg(long, value_name = "FILE", requires = "subject_repo")]
    subject: Option<String>,
    /// The repo that the subject lives in
    #[arg(long, value_name = "DID", requires = "subject")]
    subject_repo: Option<Did>,
}

impl RecordArgs {
    fn subject(&self) -> Result<Option<(Value, &Did)>> {
        Ok(self.subject.as_deref().map(read_record).transpose()?.zip(self.subject_repo.as_ref()))
    }
}

fn read_record(file: &str) -> Result<Value> {
    serde_json::from_str(&input::read(file)?).with_context(|| format!("{} is not JSON", input::name(file)))
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Sign { record: args, issuer, key } => {
            let mut record = read_record(&args.file)?;
            if let Some((subject, subject_repo)) = args.subject()? {
                record["cid"] = attestation::proof_cid(&record, &subject, subject_repo)?.to_string().into();
            }
            attestation::sign(&mut record, &args.repo, &key.load()?, issuer.as_ref())?;
            process::print_line(format_args!("{record:#}")).map(|()| ExitCode::SUCCESS)
        }
        Command::Verify { record, signature_only, read } => {
            let (output, code) = match verify(&record, signature_only, &read).await {
                Ok(Ok(Signature { key, cid, .. })) => (
                    json!({"valid": true, "key": key.as_str(), "cid": cid.to_string(), "keyBound": (!signature_only).then_some(true)}),
                    0,
                ),
                Ok(Err((reason, message))) => (json!({"valid": false, "reason": reason, "message": message}), INVALID),
                Err(error) => {
                    eprintln!("error: {error:#}");
                    (
                        json!({"valid": false, "reason": "could-not-tell", "message": format!("{error:#}")}),
                        COULD_NOT_TELL,
                    )
                }
            };
            process::print_line(output).map(|()| code.into())
        }
    }
}

/// The signature that makes the record valid, or the name and text of why there is none.
async fn verify(
    args: &RecordArgs,
    signature_only: bool,
    read: &ReadArgs,
) -> Result<Result<Signature, (&'static str, String)>> {
    let record = read_record(&args.file)?;
    let proven = args.subject()?.map_or(Ok(()), |(subject, repo)| attestation::verify_proof(&record, &subject, repo));
    match proven.and_then(|()| attestation::verify(&record, &args.repo)) {
        Err(fault) => Ok(Err(((&fault).into(), fault.to_string()))),
        Ok(mut signatures) if signature_only => Ok(Ok(signatures.swap_remove(0))),
        Ok(_) => match read.trust(TrustSettings::default())?.signer(&record, &args.repo).await {
            Err(Denial::Refused(message)) => Ok(Err(("unbound-key", message))),
            other => Ok(Ok(other?)),
        },
    }
}
