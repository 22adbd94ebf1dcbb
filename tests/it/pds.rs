//! Bluesky's PDS on loopback, with a stand-in PLC directory. `.ci/install` installs it.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use http::{Method, StatusCode};
use keyrelay::Request;
use keyrelay::exchange::respond_json;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::http::{Reply, Server};
use testkit::process::Process;

use crate::commands::finished;
use crate::support::*;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pds");
const PASSWORD: &str = "the password of every account";

type Documents = Arc<Mutex<HashMap<String, Value>>>;

pub struct Pds {
    pub url: String,
    address: SocketAddr,
    directory: Server,
    documents: Documents,
    _process: Process,
    folder: TempDir,
}

pub struct User {
    pub did: String,
    pub handle: String,
    /// Where its login is, once it has one.
    pub account_file: PathBuf,
    /// What `login` and `associate` need to act as it.
    pub flags: String,
    /// Of a session that keyrelay has no part in.
    pub token: String,
}

impl Pds {
    pub async fn start() -> Result<Self> {
        ensure!(Path::new(SCRIPTS).join("node_modules").exists(), "the PDS is not installed; run .ci/install");
        let (documents, folder) = (Documents::default(), tempfile::tempdir()?);
        let shared = documents.clone();
        let directory = Server::start(move |request| answer_as_directory(shared.clone(), request)).await?;
        let process = node("start.js", &[&directory.url(), &folder.path().display().to_string()])?;
        let url = process.line(0).await?;
        let port = url.strip_prefix("http://localhost:").context("the PDS is not on loopback")?.parse()?;
        Ok(Self { url, address: ([127, 0, 0, 1], port).into(), directory, documents, _process: process, folder })
    }

    /// What any command needs to read this PDS's repos.
    pub fn flags(&self) -> String {
        format!("--plc-url {} --allow-private-addresses", self.directory.url())
    }

    /// A path for the test's own use.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A new account, with no login.
    pub async fn create_account(&self, name: &str) -> Result<User> {
        let handle = format!("{name}.test");
        let input = json!({"handle": handle, "email": format!("{name}@mail.test"), "password": PASSWORD});
        let output = succeeded(&self.post("com.atproto.server.createAccount", &[], &input).await?)?;
        let (did, token) = (text(&output["did"]), text(&output["accessJwt"]));
        let account_file = self.path(&format!("{name}.json"));
        let flags = format!("--account {} {}", account_file.display(), self.flags());
        Ok(User { did, handle, account_file, flags, token })
    }

    /// A new account, which `keyrelay login` has signed in to with an app password.
    pub async fn signed_in(&self, name: &str) -> Result<User> {
        let (user, file) = (self.create_account(name).await?, self.path(&format!("{name}.password")));
        let made = self.call(&user, "com.atproto.server.createAppPassword", &json!({"name": "keyrelay"})).await?;
        fs::write(&file, text(&made["password"]) + "\n")?;
        finished(&format!("login {} --password-file {} {}", user.did, file.display(), user.flags), 0).await?;
        Ok(user)
    }

    pub async fn post(&self, method: &str, headers: &[(&str, &str)], input: &Value) -> Result<Reply> {
        let request = http::Request::post(format!("/xrpc/{method}")).header("content-type", "application/json");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        testkit::http::send(self.address, request.header("host", "localhost").body(input.to_string().into())?).await
    }

    pub async fn call(&self, user: &User, method: &str, input: &Value) -> Result<Value> {
        succeeded(&self.post(method, &[("authorization", &format!("Bearer {}", user.token))], input).await?)
    }

    /// Writes a record that no keyrelay command writes, and returns a strongRef to it.
    pub async fn put(&self, user: &User, collection: &str, rkey: &str, record: Value) -> Result<Value> {
        let input = json!({"repo": user.did, "collection": collection, "rkey": rkey, "record": record});
        let output = self.call(user, "com.atproto.repo.putRecord", &input).await?;
        Ok(json!({"uri": output["uri"], "cid": output["cid"]}))
    }

    /// The record that a strongRef names; null if there is none.
    pub async fn record(&self, reference: &Value) -> Result<Value> {
        let uri: keyrelay::identity::AtUri = text(&reference["uri"]).parse()?;
        let (repo, collection, rkey) = (uri.repo(), uri.collection(), uri.rkey());
        let target = format!("/xrpc/com.atproto.repo.getRecord?repo={repo}&collection={collection}&rkey={rkey}");
        let request = http::Request::get(target).header("host", "localhost").body("".into())?;
        Ok(json_of(&testkit::http::send(self.address, request).await?)["value"].take())
    }

    /// How many records a repo has in a collection.
    pub async fn count(&self, user: &User, collection: &str) -> Result<usize> {
        let target = format!("/xrpc/com.atproto.repo.listRecords?repo={}&collection={collection}", user.did);
        let request = http::Request::get(target).header("host", "localhost").body("".into())?;
        Ok(succeeded(&testkit::http::send(self.address, request).await?)?["records"].as_array().map_or(0, Vec::len))
    }

    /// Adds a DID whose market service is at `endpoint`.
    pub fn publish_service(&self, did: &str, endpoint: &str) {
        let service = json!({"id": "#pdr_temp_market", "type": "PDRTempMarket", "serviceEndpoint": endpoint});
        self.documents.lock().insert(did.into(), json!({"id": did, "service": [service]}));
    }
}

/// Opens `url` in Chromium, types the password, presses `button`, and returns the text of the last page.
pub async fn consent(url: &str, button: &str) -> Result<String> {
    let mut browser = node("consent.js", &[url, PASSWORD, button])?;
    ensure!(browser.exit_code().await? == 0, "{}", browser.err());
    Ok(browser.out())
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

fn node(script: &str, args: &[&str]) -> Result<Process> {
    Process::of(std::process::Command::new("node").arg(Path::new(SCRIPTS).join(script)).args(args))
}

fn succeeded(reply: &Reply) -> Result<Value> {
    ensure!(reply.status() == 200, "{reply:?}");
    Ok(json_of(reply))
}

/// Takes each operation on trust, and serves the document that it describes.
async fn answer_as_directory(documents: Documents, request: Request) -> keyrelay::Response {
    let did = request.uri().path()[1..].replace("%3A", ":");
    if request.method() == Method::POST {
        let operation: Value = serde_json::from_slice(&request.into_body().read(1 << 16).await.unwrap()).unwrap();
        let key = text(&operation["verificationMethods"]["atproto"]).replace("did:key:", "");
        let method =
            json!({"id": format!("{did}#atproto"), "type": "Multikey", "controller": did, "publicKeyMultibase": key});
        let pds = &operation["services"]["atproto_pds"];
        let service = json!({"id": "#atproto_pds", "type": pds["type"], "serviceEndpoint": pds["endpoint"]});
        let names = &operation["alsoKnownAs"];
        let document = json!({"id": did, "alsoKnownAs": names, "verificationMethod": [method], "service": [service]});
        documents.lock().insert(did.clone(), document);
    }
    match documents.lock().get(&did) {
        Some(document) => respond_json(StatusCode::OK, document.to_string()),
        None => respond_json(StatusCode::NOT_FOUND, "{}"),
    }
}
