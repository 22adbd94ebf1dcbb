//! A PLC directory and the reading half of a PDS, which count their look-ups and can be taken down.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use http::StatusCode;
use keyrelay::Request;
use keyrelay::exchange::respond_json;
use keyrelay::identity::{SecretKey, record_cid};
use serde_json::{Value, json};

use crate::http::Server;

/// What the directory knows and has seen.
#[derive(Default)]
pub struct Records {
    /// Documents by the path that serves them.
    pub documents: HashMap<String, Value>,
    /// Records by their at-uri.
    pub repos: BTreeMap<String, Value>,
    /// Requests so far.
    pub lookups: usize,
    /// Whether it answers 503.
    pub is_down: bool,
}

impl Records {
    fn read_repo(&self, uri: &http::Uri) -> keyrelay::Response {
        let query: HashMap<_, _> = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
        let param = |name| query.get(name).map_or("", |value| value);
        let prefix = format!("at://{}/{}/", param("repo"), param("collection"));
        let output = if uri.path().ends_with("listRecords") {
            let all = self.repos.iter().filter(|(uri, _)| uri.starts_with(&prefix) && uri.as_str() > param("cursor"));
            let page: Vec<_> =
                all.take(param("limit").parse().unwrap_or(50)).map(|(uri, value)| reported(uri, value)).collect();
            Some(json!({"cursor": page.last().map(|record| &record["uri"]), "records": page}))
        } else {
            self.repos.get_key_value(&(prefix + param("rkey"))).map(|(uri, value)| reported(uri, value))
        };
        match output {
            Some(output) => respond_json(StatusCode::OK, output.to_string()),
            None => respond_json(StatusCode::BAD_REQUEST, r#"{"error":"RecordNotFound"}"#),
        }
    }
}

fn reported(uri: &str, value: &Value) -> Value {
    json!({"uri": uri, "cid": record_cid(value).map(|cid| cid.to_string()).unwrap_or_default(), "value": value})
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
                None if request.uri().path().starts_with("/xrpc/") => records.read_repo(request.uri()),
                None => respond_json(StatusCode::NOT_FOUND, "{}"),
            })
        });
        Ok(Self { server: server.await?, records })
    }

    /// Its state, to read or change.
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes a record, with its collection as `$type`, and returns a strongRef to it.
    pub fn put(&self, repo: &str, collection: &str, rkey: &str, mut value: Value) -> Value {
        value["$type"] = collection.into();
        let uri = format!("at://{repo}/{collection}/{rkey}");
        let reference = json!({"uri": uri, "cid": reported(&uri, &value)["cid"]});
        self.records().repos.insert(uri, value);
        reference
    }

    /// Deletes the record that a strongRef names.
    pub fn delete(&self, reference: &Value) {
        self.records().repos.remove(reference["uri"].as_str().unwrap_or_default());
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
