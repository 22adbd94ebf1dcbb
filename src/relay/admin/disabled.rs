//! The labels that an operator has switched off.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::files::FileError;
use crate::identity::Label;
use crate::link::Goodbye;
use crate::relay::registry::Registry;
use crate::relay::{StartError, stored};

#[derive(Default, Serialize, Deserialize)]
struct Stored {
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
        let labels = file.as_deref().map(stored::load::<Stored>).transpose()?.flatten().unwrap_or_default().labels;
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

    /// Applies what has been saved, here or by the cluster.
    pub fn adopt(&self, registry: &Registry, label: &str, is_disabled: bool) {
        self.labels
            .send_if_modified(|labels| if is_disabled { labels.insert(label.into()) } else { labels.remove(label) });
        if is_disabled && let Some(host) = registry.find(label) {
            host.dismiss_all(Goodbye::DISABLED);
        }
    }

    /// Nothing changes unless it has been saved.
    pub async fn change(
        &self,
        registry: &Registry,
        labels: &BTreeSet<String>,
        is_disabled: bool,
    ) -> Result<(), FileError> {
        let _turn = self.changing.lock().await;
        if let Some(file) = self.file.clone() {
            let next = if is_disabled { &self.labels() | labels } else { &self.labels() - labels };
            stored::save(file, &Stored { labels: next }).await?;
        }
        labels.iter().for_each(|label| self.adopt(registry, label, is_disabled));
        Ok(())
    }
}
