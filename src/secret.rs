//! A shared secret that an operator keeps in a file.

use std::path::Path;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};

use crate::files::{self, FileError};

/// One word of printable ASCII. It has no `Debug`, so it cannot end up in a log.
pub struct SharedSecret(String);

impl SharedSecret {
    /// Reads the file, ignoring white space around the word.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let word = files::read_text(path)?.trim().to_owned();
        if word.is_empty() || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
            let why = "it must hold one word of printable ASCII, such as the output of: openssl rand -hex 32";
            return Err(FileError::Read(path.into(), std::io::Error::other(why)));
        }
        Ok(Self(word))
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Compares in a time that tells nothing of the secret, not even its length.
    pub fn matches(&self, given: &str) -> bool {
        let [own, given] = [&self.0, given].map(|text| digest(&SHA256, text.as_bytes()));
        verify_slices_are_equal(own.as_ref(), given.as_ref()).is_ok()
    }
}
