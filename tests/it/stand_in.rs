//! One account's PDS, its authorization server and the QR service, as a server that a test can bend.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::StatusCode;
use http::request::Parts;
use keyrelay::exchange::respond_json;
use keyrelay::identity::{Curve, DidKey, HighS, SecretKey, Token, unix_time};
use keyrelay::{Request, Response};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::directory::Directory;
use testkit::http::Server;

use crate::support::*;

pub const PASSWORD: &str = "abcd-efgh-ijkl-mnop";
pub const GRANTED: &str = "atproto repo:com.example.granted";
const QR_METHOD: &str = "com.fedfork.atprotoOauthQR";
const NONCE: &str = "the-nonce";

#[derive(Default)]
pub struct State {
    /// Only the tokens with this number work. Each refresh raises it.
    pub generation: u32,
    pub has_access_expired: bool,
    pub refresh_delay: Duration,
    /// Members that replace those of a token response or a transfer.
    pub overrides: Value,
    /// The QR code's nonce, once a phone has scanned it.
    pub scanned: Option<String>,
    pub polls: usize,
    pub refusals: usize,
    /// The latest pushed authorization request.
    pub pushed: HashMap<String, String>,
}

struct Shared {
    state: Mutex<State>,
    directory: Directory,
    dpop_key: SecretKey,
}

pub struct StandIn {
    pub server: Server,
    shared: Arc<Shared>,
    folder: TempDir,
}

impl StandIn {
    pub async fn start() -> Result<Self> {
        let (directory, dpop_key) = (Directory::start().await?, SecretKey::generate(Curve::P256));
        let shared = Arc::new(Shared { state: Mutex::default(), directory, dpop_key });
        let served = shared.clone();
        let server = Server::start(move |request| served.clone().answer(request)).await?;
        shared.directory.publish(ACCOUNT, &new_key(), &server.url());
        Ok(Self { server, shared, folder: tempfile::tempdir()? })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    /// It holds the DID documents and the records.
    pub fn directory(&self) -> &Directory {
        &self.shared.directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn account_file(&self) -> PathBuf {
        self.path("account.json")
    }

    pub fn flags(&self) -> String {
        let (file, directory) = (self.account_file(), self.directory().server.url());
        format!("--account {} --plc-url {directory} --allow-private-addresses", file.display())
    }

    /// An OAuth login that some other program made.
    pub fn transfer(&self) -> Value {
        self.shared.transfer(&self.state())
    }
}

impl Shared {
    async fn answer(self: Arc<Self>, request: Request) -> Response {
        if request.uri().path().ends_with("getRecord") {
            return testkit::http::open(self.directory.server.address, request).await.unwrap();
        }
        let (head, body) = request.into_parts();
        let body = body.read(1 << 20).await.unwrap();
        let ((status, output), delay) = {
            let mut state = self.state.lock();
            let generation = state.generation;
            let reply = self.route(&mut state, &head, &body);
            (reply, state.refresh_delay * (state.generation - generation))
        };
        tokio::time::sleep(delay).await;
        let mut response = respond_json(StatusCode::from_u16(status).unwrap(), output.to_string());
        response.headers_mut().insert("dpop-nonce", NONCE.parse().unwrap());
        response
    }

    fn route(&self, state: &mut State, head: &Parts, body: &[u8]) -> (u16, Value) {
        let origin = format!("http://{}", header_of(head, "host"));
        if head.headers.contains_key("dpop") && proof_claims(head, &origin)["nonce"] != NONCE {
            return (400, json!({"error": "use_dpop_nonce"}));
        }
        let input: Value = serde_json::from_slice(body).unwrap_or_default();
        let form: HashMap<String, String> = url::form_urlencoded::parse(body).into_owned().collect();
        match head.uri.path().trim_start_matches("/xrpc/") {
            "/.well-known/oauth-protected-resource" => (200, json!({"authorization_servers": [origin]})),
            "/.well-known/oauth-authorization-server" => {
                let metadata = json!({
                    "issuer": origin,
                    "authorization_endpoint": format!("{origin}/authorize"),
                    "pushed_authorization_request_endpoint": format!("{origin}/push"),
                    "token_endpoint": format!("{origin}/token"),
                });
                (200, state.bend(metadata))
            }
            "/push" => {
                state.pushed = form;
                (201, json!({"request_uri": "urn:pushed"}))
            }
            "/token" => state.grant(&form, &origin),
            "com.atproto.server.createSession" if input["password"] == PASSWORD => (200, state.session()),
            "com.atproto.server.createSession" => (401, json!({"error": "BadPassword", "message": input.to_string()})),
            "com.atproto.server.refreshSession" if token_of(head) == state.refresh_token() => (200, state.session()),
            "com.atproto.server.refreshSession" => (400, json!({"error": "ExpiredToken", "message": token_of(head)})),
            QR_METHOD => self.poll(state, head),
            _ if state.has_access_expired || token_of(head) != state.access_token() => {
                state.refusals += 1;
                if head.headers.contains_key("dpop") {
                    (401, json!({}))
                } else {
                    (400, json!({"error": "ExpiredToken"}))
                }
            }
            method => (200, self.write(method, &input)),
        }
    }

    fn write(&self, method: &str, input: &Value) -> Value {
        let [repo, collection, rkey] = ["repo", "collection", "rkey"].map(|name| input[name].as_str().unwrap());
        if method == "com.atproto.repo.putRecord" {
            return self.directory.put(repo, collection, rkey, input["record"].clone());
        }
        assert_eq!(method, "com.atproto.repo.deleteRecord");
        self.directory.delete(&json!({"uri": format!("at://{repo}/{collection}/{rkey}")}));
        json!({})
    }

    fn poll(&self, state: &mut State, head: &Parts) -> (u16, Value) {
        let token = Token::parse(token_of(head), QR_METHOD, unix_time()).unwrap();
        assert!(token.is_signed_by(&token.issuer.as_str().parse().unwrap()));
        assert_eq!(token.audiences, [format!("did:web:{}", header_of(head, "host"))]);
        assert_eq!(head.uri.query().unwrap().replace("%3A", ":"), format!("cliDid={}", token.issuer));
        state.polls += 1;
        match state.scanned.take_if(|nonce| nonce == header_of(head, "x-oauth-qr-nonce")) {
            Some(_) => (200, state.bend(self.transfer(state))),
            None => (404, json!({})),
        }
    }

    fn transfer(&self, state: &State) -> Value {
        json!({
            "userDid": ACCOUNT,
            "verifiedDid": ACCOUNT,
            "accessJwt": state.access_token(),
            "refreshJwt": state.refresh_token(),
            "scope": "atproto transition:generic",
            "dpopPrivateJwk": serde_json::from_str::<Value>(&self.dpop_key.to_jwk()).unwrap(),
        })
    }
}

impl State {
    fn access_token(&self) -> String {
        format!("secret-access-{}", self.generation)
    }

    fn refresh_token(&self) -> String {
        format!("secret-refresh-{}", self.generation)
    }

    fn renew(&mut self) -> (String, String) {
        (self.generation, self.has_access_expired) = (self.generation + 1, false);
        (self.access_token(), self.refresh_token())
    }

    fn session(&mut self) -> Value {
        let (access, refresh) = self.renew();
        self.bend(json!({"did": ACCOUNT, "accessJwt": access, "refreshJwt": refresh}))
    }

    fn grant(&mut self, form: &HashMap<String, String>, origin: &str) -> (u16, Value) {
        let is_ours = form["client_id"] == format!("{origin}/oauth-client-metadata.json");
        if !is_ours || form.get("refresh_token") != Some(&self.refresh_token()) {
            return (400, json!({"error": "invalid_grant", "error_description": form.get("refresh_token")}));
        }
        let (access, refresh) = self.renew();
        let granted = json!({
            "sub": ACCOUNT,
            "token_type": "DPoP",
            "access_token": access,
            "refresh_token": refresh,
            "expires_in": 900,
            "scope": GRANTED,
        });
        (200, self.bend(granted))
    }

    fn bend(&self, mut output: Value) -> Value {
        for (name, value) in output.as_object_mut().unwrap() {
            *value = self.overrides.get(name).unwrap_or(value).clone();
        }
        output
    }
}

fn header_of<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

fn token_of(head: &Parts) -> &str {
    header_of(head, "authorization").split_once(' ').unwrap_or_default().1
}

/// The claims of a request's DPoP proof, which must be signed by the key in its header and fit the request.
fn proof_claims(head: &Parts, origin: &str) -> Value {
    let decode = |text: &str| URL_SAFE_NO_PAD.decode(text).unwrap();
    let (signed, signature) = header_of(head, "dpop").rsplit_once('.').unwrap();
    let (header, claims) = signed.split_once('.').unwrap();
    let [header, claims] = [header, claims].map(|part| serde_json::from_slice::<Value>(&decode(part)).unwrap());
    let [x, y] = ["x", "y"].map(|name| decode(header["jwk"][name].as_str().unwrap()));
    let key = DidKey::from_point(Curve::P256, &[vec![4], x, y].concat()).unwrap();
    assert!(key.verifies(signed.as_bytes(), &decode(signature), HighS::Refuse) && header["jwk"]["d"].is_null());
    assert_eq!(claims["htu"], format!("{origin}{}", head.uri.path()));
    assert_eq!(claims["ath"].is_string(), head.headers.contains_key("authorization"));
    claims
}
