//! The files in the state folder: JSON with a format version, replaced atomically and readable by their owner alone.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::StartError;
use crate::files::{self, FileError};

const FORMAT_VERSION: u32 = 1;
const MAX_FILE_LEN: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

/// Nothing if there is no such file.
pub fn load<T: DeserializeOwned>(file: &Path) -> Result<Option<T>, StartError> {
    let unusable = |why: &dyn std::fmt::Display| StartError::State(file.into(), why.to_string());
    let text = match std::fs::File::open(file).and_then(|file| files::read_text_from(file, MAX_FILE_LEN)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| unusable(&error))?,
    };
    match serde_json::from_str::<Versioned<serde_json::Value>>(&text).map_err(|error| unusable(&error))? {
        Versioned { version: FORMAT_VERSION, contents } => {
            serde_json::from_value(contents).map_err(|error| unusable(&error))
        }
        Versioned { version, .. } => {
            Err(unusable(&format_args!("its format is version {version}, and this keyrelay reads {FORMAT_VERSION}")))
        }
    }
}

pub async fn save(file: PathBuf, contents: &impl Serialize) -> Result<(), FileError> {
    let text = format!("{:#}\n", serde_json::json!(Versioned { version: FORMAT_VERSION, contents }));
    let path = file.clone();
    let saving = tokio::task::spawn_blocking(move || files::replace(&file, text.as_bytes()));
    saving.await.map_err(|error| FileError::Write(path, error.into()))?
}
