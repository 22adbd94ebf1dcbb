//! A PLC directory that counts its look-ups and can be taken down.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use http::StatusCode;
use keyrelay::Request;
use keyrelay::exchange::respond_json;
use keyrelay::identity::SecretKey;
use serde_json::{Value, json};

use crate::http::Server;

/// What the directory knows and has seen.
#[derive(Default)]
pub struct Records {
    /// Documents by the path that serves them.
    pub documents: HashMap<String, Value>,
    /// Requests so far.
    pub lookups: usize,
    /// Whether it answers 503.
    pub is_down: bool,
}

/// The running directory.
pub struct Directory {
    /// Its server.
    pub server: Server,
    records: Arc<Mutex<Records>>,
}

impl Directory {
    /// Starts with no accounts.
    pub async fn start() -> Result<Self> {
        let records = Arc::new(Mutex::new(Records::default()));
        let shared = records.clone();
        let server = Server::start(move |request: Request| {
            let mut records = shared.lock().unwrap_or_else(PoisonError::into_inner);
            records.lookups += 1;
            std::future::ready(match records.documents.get(request.uri().path()) {
                _ if records.is_down => respond_json(StatusCode::SERVICE_UNAVAILABLE, "{}"),
                Some(document) => respond_json(StatusCode::OK, document.to_string()),
                None => respond_json(StatusCode::NOT_FOUND, "{}"),
            })
        });
        Ok(Self { server: server.await?, records })
    }

    /// Its state, to read or change.
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Publishes the document of a did:plc, or of this server's did:web, whose services are all at `endpoint`.
    pub fn publish(&self, did: &str, key: &SecretKey, endpoint: &str) {
        let path = if did.starts_with("did:web:") { "/.well-known/did.json".into() } else { format!("/{did}") };
        let method =
            json!({"id": format!("{did}#atproto"), "type": "Multikey", "publicKeyMultibase": key.did_key().multikey()});
        let services = ["#atproto_pds", "#pdr_temp_market"].map(|id| json!({"id": id, "serviceEndpoint": endpoint}));
        self.records().documents.insert(path, json!({"id": did, "verificationMethod": [method], "service": services}));
    }
}
