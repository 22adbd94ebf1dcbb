//! The flags that client commands share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use keyrelay::atproto::{DirectorySettings, Repos, Resolver};
use keyrelay::client::RelayUrl;
use keyrelay::events::{self, Events};
use keyrelay::files;
use keyrelay::identity::{Did, SecretKey};
use keyrelay::tls::Roots;
use keyrelay::trust::{Trust, TrustSettings};

pub const DEFAULT_RELAY: &str = "http://localhost:8080";

/// Where a file is kept unless a flag names another.
pub fn state_file(name: &str) -> Option<PathBuf> {
    Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("keyrelay").join(name))
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The key file: a JWK, hex or multibase [default: made on first use in your state folder]
    #[arg(long, value_name = "FILE", env = "KEYRELAY_KEY")]
    pub key: Option<PathBuf>,
}

impl KeyArgs {
    pub fn path(&self) -> Result<PathBuf> {
        let path = self.key.clone().or_else(|| state_file("key.jwk"));
        path.context("there is no home folder to keep a key in; name a file with --key")
    }

    /// The key. Only the default one is made if it is missing: a mistyped path must not sign as a stranger.
    pub fn load(&self) -> Result<SecretKey> {
        match &self.key {
            Some(path) if !path.exists() => {
                anyhow::bail!("there is no key file {0}; make one with: keyrelay key new --key {0}", path.display())
            }
            _ => self.load_or_create(),
        }
    }

    /// The key, which is made if it is missing.
    pub fn load_or_create(&self) -> Result<SecretKey> {
        let path = self.path()?;
        let (key, is_new) = files::read_or_create_key(&path)?;
        if is_new {
            eprintln!("made a new key in {}; keep it to keep your name", path.display());
        }
        Ok(key)
    }
}

#[derive(clap::Args)]
pub struct ClientArgs {
    /// The relay
    #[arg(long, value_name = "URL", default_value = DEFAULT_RELAY, env = "KEYRELAY_RELAY")]
    relay: RelayUrl,
    /// The relay's --hostname, if --relay reaches it by an address or another name
    #[arg(long, value_name = "NAME", value_parser = keyrelay::settings::hostname)]
    relay_hostname: Option<String>,
    #[command(flatten)]
    pub key: KeyArgs,
    #[command(flatten)]
    ca: CaArgs,
}

#[derive(clap::Args)]
pub struct CaArgs {
    /// Certificates in PEM to trust besides the system's
    #[arg(long, value_name = "FILE", env = "KEYRELAY_CA_FILE")]
    ca_file: Option<PathBuf>,
}

impl CaArgs {
    pub fn roots(&self) -> Result<Roots> {
        Ok(self.ca_file.iter().try_fold(Roots::default(), |roots, path| roots.with_file(path))?)
    }
}

/// How repos are read.
#[derive(clap::Args)]
pub struct ReadArgs {
    #[command(flatten)]
    pub ca: CaArgs,
    #[command(flatten)]
    pub directory: DirectorySettings,
}

impl ReadArgs {
    pub fn repos(&self) -> Result<Repos> {
        let roots = self.ca.roots()?;
        Ok(Repos::new(Resolver::new(self.directory.clone(), &roots)?, &roots)?)
    }

    pub fn trust(&self, settings: TrustSettings) -> Result<Trust> {
        Ok(Trust::new(self.repos()?, settings))
    }
}

impl ClientArgs {
    pub fn relay(&self) -> RelayUrl {
        self.relay_hostname.iter().fold(self.relay.clone(), |relay, hostname| relay.named(hostname))
    }

    pub fn roots(&self) -> Result<Roots> {
        self.ca.roots()
    }
}

#[derive(clap::Args)]
pub struct EventArgs {
    #[command(flatten)]
    client: ClientArgs,
    /// Act as this repo, whose DID document lists the key as #atproto [default: the key's did:key]
    #[arg(long, value_name = "DID")]
    issuer: Option<Did>,
}

impl EventArgs {
    /// Who the client is, and the client.
    pub fn builder(&self) -> Result<(Did, events::Builder)> {
        let key = self.client.key.load()?;
        let did = self.issuer.clone().unwrap_or_else(|| key.did_key().into());
        Ok((did.clone(), Events::builder(self.client.relay(), key).issuer(did).roots(self.client.roots()?)))
    }
}
