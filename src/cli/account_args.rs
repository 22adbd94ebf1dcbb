//! The flags of commands that act as an account.

use std::path::PathBuf;

use anyhow::{Context, Result};
use keyrelay::account::Account;

use super::client_args::{ReadArgs, state_file};

#[derive(clap::Args)]
pub struct AccountArgs {
    /// The file that holds the login [default: account.json in your state folder]
    #[arg(long, value_name = "FILE", env = "KEYRELAY_ACCOUNT")]
    account: Option<PathBuf>,
    #[command(flatten)]
    pub read: ReadArgs,
}

impl AccountArgs {
    pub fn path(&self) -> Result<PathBuf> {
        let path = self.account.clone().or_else(|| state_file("account.json"));
        path.context("there is no home folder to keep a login in; name a file with --account")
    }

    pub fn open(&self) -> Result<Account> {
        Ok(Account::open(&self.path()?, &self.read.ca.roots()?)?)
    }
}
