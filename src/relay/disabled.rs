//! The labels that an operator has switched off.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::StartError;
use crate::files::{self, FileError};
use crate::identity::Label;

const FORMAT_VERSION: u32 = 1;
const MAX_FILE_LEN: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    labels: BTreeSet<String>,
}

pub struct Disabled {
    labels: watch::Sender<BTreeSet<String>>,
    file: Option<PathBuf>,
    /// Held from reading the set to publishing its successor.
    changing: tokio::sync::Mutex<()>,
}

impl Disabled {
    /// A file that cannot be read stops the start, since going on would let its hosts back in.
    pub fn load(state_dir: Option<&Path>) -> Result<Self, StartError> {
        let file = state_dir.map(|folder| folder.join("disabled.json"));
        let mut labels = BTreeSet::new();
        if let Some(file) = file.as_ref().filter(|file| !matches!(file.try_exists(), Ok(false))) {
            let unusable = |why: String| StartError::State(file.clone(), why);
            let text = std::fs::File::open(file).and_then(|file| files::read_text_from(file, MAX_FILE_LEN));
            let stored: Stored = serde_json::from_str(&text.map_err(|it| unusable(it.to_string()))?)
                .map_err(|it| unusable(it.to_string()))?;
            if stored.version != FORMAT_VERSION {
                return Err(unusable(format!(
                    "its format is version {}, and this keyrelay reads {FORMAT_VERSION}",
                    stored.version
                )));
            }
            labels = stored.labels;
        }
        Ok(Self { labels: watch::Sender::new(labels), file, changing: Default::default() })
    }

    pub fn includes(&self, label: &Label) -> bool {
        self.labels.borrow().contains(label.as_str())
    }

    /// Completes once `label` is disabled.
    pub async fn includes_later(&self, label: &Label) {
        _ = self.labels.subscribe().wait_for(|labels| labels.contains(label.as_str())).await;
    }

    pub fn labels(&self) -> BTreeSet<String> {
        self.labels.borrow().clone()
    }

    pub fn count(&self) -> usize {
        self.labels.borrow().len()
    }

    pub fn survives_restart(&self) -> bool {
        self.file.is_some()
    }

    /// Nothing changes unless it has been saved.
    pub async fn change(&self, edit: impl FnOnce(&mut BTreeSet<String>)) -> Result<(), FileError> {
        let _turn = self.changing.lock().await;
        let mut stored = Stored { version: FORMAT_VERSION, labels: self.labels() };
        edit(&mut stored.labels);
        if let Some(file) = self.file.clone() {
            let (text, path) = (format!("{:#}\n", serde_json::json!(stored)), file.clone());
            let saving = tokio::task::spawn_blocking(move || files::replace(&file, text.as_bytes()));
            saving.await.map_err(|error| FileError::Write(path, error.into()))??;
        }
        self.labels.send_replace(stored.labels);
        Ok(())
    }
}
