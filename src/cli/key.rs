//! `keyrelay key`

use anyhow::{Result, ensure};
use keyrelay::files;
use keyrelay::identity::Curve;

use super::client_args::KeyArgs;
use super::process;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key file and print its DID; an existing file is never replaced
    New {
        #[command(flatten)]
        key: KeyArgs,
        /// secp256k1 or p256
        #[arg(long, default_value = "secp256k1")]
        curve: Curve,
    },
    /// Print a key's DID
    Show {
        #[command(flatten)]
        key: KeyArgs,
    },
}

pub fn run(command: Command) -> Result<()> {
    let (path, key) = match command {
        Command::New { key, curve } => {
            let path = key.path()?;
            ensure!(!path.exists(), "{} exists and was left as it is; name a new file with --key", path.display());
            let key = files::create_key(&path, curve)?;
            (path, key)
        }
        Command::Show { key } => (key.path()?, key.load()?),
    };
    let did = key.did_key();
    eprintln!("a {} key in {}, with the label {}", did.curve(), path.display(), did.label());
    process::print_line(did)
}
