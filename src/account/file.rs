//! The file that holds an account's credentials.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Credentials;
use super::error::{AccountError, json_fault};
use crate::files::{self, FileError, FileLock};

const VERSION: u64 = 1;
/// Longer than a refresh can take: two requests, each with its deadline.
pub(super) const LOCK_PATIENCE: Duration = Duration::from_secs(40);

/// One JSON file of mode 0600, which is only ever replaced whole and under a lock.
#[derive(Debug, Clone)]
pub struct AccountFile(PathBuf);

#[derive(Deserialize)]
struct Format {
    version: u64,
}

#[derive(Serialize)]
struct Written<'a> {
    version: u64,
    #[serde(flatten)]
    credentials: &'a Credentials,
}

impl AccountFile {
    /// The file that a new login will go to. Ask before signing in: a login that cannot be saved is lost.
    pub async fn prepare(path: &Path) -> Result<Self, AccountError> {
        let file = Self::at(path);
        file.check_replaceable()?;
        file.lock().await?;
        Ok(file)
    }

    /// Saves a login in place of any earlier one. A file that holds something else is left as it is.
    pub async fn save(&self, credentials: &Credentials) -> Result<(), AccountError> {
        let lock = self.lock().await?;
        self.check_replaceable()?;
        self.write(credentials, &lock)
    }

    /// Follows links, so that all of a file's names share one lock and see each new version.
    pub(super) fn at(path: &Path) -> Self {
        Self(path.canonicalize().unwrap_or_else(|_| path.into()))
    }

    pub(super) fn read(&self) -> Result<Credentials, AccountError> {
        let text = files::read_text(&self.0).map_err(|error| match error {
            FileError::Read(path, cause) if cause.kind() == ErrorKind::NotFound => AccountError::NotSignedIn(path),
            other => other.into(),
        })?;
        let malformed = |error| self.unusable(json_fault(&error));
        match serde_json::from_str(&text).map_err(malformed)? {
            Format { version: VERSION } => serde_json::from_str(&text).map_err(malformed),
            Format { version } => {
                Err(self.unusable(format!("it has format version {version}, and this keyrelay reads {VERSION}")))
            }
        }
    }

    pub(super) fn write(&self, credentials: &Credentials, _held: &FileLock) -> Result<(), AccountError> {
        let json = serde_json::to_string_pretty(&Written { version: VERSION, credentials });
        let json = json.map_err(|error| FileError::Write(self.0.clone(), error.into()))?;
        Ok(files::replace(&self.0, format!("{json}\n").as_bytes())?)
    }

    pub(super) async fn lock(&self) -> Result<FileLock, AccountError> {
        Ok(tokio::time::timeout(LOCK_PATIENCE, FileLock::beside(&self.0)).await.map_err(|_| self.busy())??)
    }

    pub(super) fn busy(&self) -> AccountError {
        AccountError::Busy(self.0.clone())
    }

    pub(super) fn unusable(&self, why: String) -> AccountError {
        AccountError::Unusable(self.0.clone(), why)
    }

    fn check_replaceable(&self) -> Result<(), AccountError> {
        match self.read() {
            Ok(_) | Err(AccountError::NotSignedIn(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
