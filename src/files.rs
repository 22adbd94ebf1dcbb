//! Reading files that users write, and keeping keys on disk.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::identity::{Curve, KeyTextError, SecretKey};

/// More than any key, token, certificate or config file.
const MAX_SMALL_FILE: u64 = 1 << 20;

/// A file that could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// Reading failed, or the file is not UTF-8 text.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// Writing failed, or would have replaced a key.
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// The file does not hold a key.
    #[error("{} is not a usable key file: {}. It was left as it is; restore it or name another file", .0.display(), .1)]
    Key(PathBuf, KeyTextError),
}

/// The text of a small UTF-8 file, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    let text = std::fs::File::open(path).and_then(|file| read_text_from(file, MAX_SMALL_FILE));
    text.map_err(|error| FileError::Read(path.into(), error))
}

/// At most `max_len` bytes of UTF-8 text, without a byte-order mark.
pub fn read_text_from(source: impl Read, max_len: u64) -> io::Result<String> {
    let text = io::read_to_string(source.take(max_len + 1))?;
    if text.len() as u64 > max_len {
        return Err(io::Error::other(format!("it is over {}", bytesize::ByteSize(max_len))));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The key in a file of any form that [`SecretKey`] parses.
pub fn read_key(path: &Path) -> Result<SecretKey, FileError> {
    read_text(path)?.parse().map_err(|error| FileError::Key(path.into(), error))
}

/// Saves a new key that only its owner can read. An existing file is never replaced.
pub fn create_key(path: &Path, curve: Curve) -> Result<SecretKey, FileError> {
    let key = SecretKey::generate(curve);
    let written = stage(path, key.to_jwk().as_bytes()).and_then(|file| Ok(file.persist_noclobber(path)?));
    written.map_err(|error| FileError::Write(path.into(), error))?;
    Ok(key)
}

/// The key in `path`, made now if there is no such file; and whether it was made now.
pub fn read_or_create_key(path: &Path) -> Result<(SecretKey, bool), FileError> {
    match read_key(path) {
        Err(FileError::Read(_, error)) if error.kind() == io::ErrorKind::NotFound => {}
        other => return Ok((other?, false)),
    }
    match create_key(path, Curve::Secp256k1) {
        // Another process made it first.
        Err(FileError::Write(_, error)) if error.kind() == io::ErrorKind::AlreadyExists => Ok((read_key(path)?, false)),
        other => Ok((other?, true)),
    }
}

/// A complete file of mode 0600 beside `path`, ready to be renamed to it.
fn stage(path: &Path, contents: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}
