//! Reading files that users write, and keeping keys and logins on disk.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::identity::{Curve, KeyTextError, SecretKey};

/// More than any key, token, certificate or config file.
const MAX_SMALL_FILE: u64 = 1 << 20;
const LOCK_POLL_PAUSE: Duration = Duration::from_millis(20);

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
    let text = File::open(path).and_then(|file| read_text_from(file, MAX_SMALL_FILE));
    text.map_err(|error| FileError::Read(path.into(), error))
}

/// At most `max_len` bytes of UTF-8 text, without a byte-order mark.
pub fn read_text_from(source: impl Read, max_len: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(max_len + 1).read_to_end(&mut bytes)? as u64 > max_len {
        return Err(io::Error::other(format!("it is over {}", bytesize::ByteSize(max_len))));
    }
    // UTF-16 without a byte-order mark passes for UTF-8 that is full of zeros.
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| io::Error::other("it is UTF-16 or another encoding; save it as UTF-8"))?;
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

/// Replaces a file with one that only its owner can read. A reader, or a crash, finds all of one or of the other.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    let replace = || {
        stage(path, contents)?.persist(path)?;
        File::open(folder_of(path))?.sync_all()
    };
    replace().map_err(|error| FileError::Write(path.into(), error))
}

/// The right to replace a file, which ends on drop or with the process.
pub(crate) struct FileLock {
    _held: File,
}

impl FileLock {
    /// Waits for `<path>.lock`. A lock on the file itself would stay behind with the version that is replaced.
    pub async fn beside(path: &Path) -> Result<Self, FileError> {
        let path = path.with_added_extension("lock");
        let failed = |error| FileError::Write(path.clone(), error);
        std::fs::create_dir_all(folder_of(&path)).map_err(failed)?;
        let file = File::options().append(true).create(true).mode(0o600).open(&path).map_err(failed)?;
        // Polled, since a thread that waits in `lock` cannot be told to give up.
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { _held: file }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_PAUSE).await,
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A complete file of mode 0600 beside `path`, ready to be renamed to it.
fn stage(path: &Path, contents: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let folder = folder_of(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    #[test]
    fn utf16_is_named() {
        for bytes in [&b"\xff\xfea\0"[..], b"a\0"] {
            assert!(super::read_text_from(bytes, 9).unwrap_err().to_string().contains("UTF-16"));
        }
    }
}
