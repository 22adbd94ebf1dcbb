//! `keyrelay doctor`

use std::process::ExitCode;

use anyhow::Result;
use keyrelay::client::doctor::Doctor;
use keyrelay::identity::{Curve, Did, SecretKey};

use super::client_args::ClientArgs;
use super::process::print_line;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: ClientArgs,
    /// The repo that binds --key, for a relay that admits hosts by their operator
    #[arg(long, value_name = "DID")]
    repo: Option<Did>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    // Not the default key: its real host would lose its traffic meanwhile.
    let key =
        if args.client.key.key.is_some() { args.client.key.load()? } else { SecretKey::generate(Curve::Secp256k1) };
    let doctor = args.repo.into_iter().fold(Doctor::new(args.client.relay(), key, args.client.roots()?), Doctor::repo);
    let mut code = ExitCode::SUCCESS;
    for check in Doctor::checks() {
        match doctor.run(check).await {
            Ok(finding) => print_line(format_args!("ok    {check}: {finding}"))?,
            Err(ailment) => {
                print_line(format_args!("FAIL  {check}: {}\n      {}", ailment.symptom, ailment.remedy))?;
                code = ExitCode::FAILURE;
                if check.is_fundamental() {
                    break;
                }
            }
        }
    }
    Ok(code)
}
