//! OAuth in the user's browser, which returns to a port on loopback (RFC 8252).

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::StatusCode;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use oauth2::{AuthUrl, CsrfToken, PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use url::{Url, form_urlencoded};

use super::credentials::Method;
use super::dpop::DpopKey;
use super::oauth::{BASE_SCOPE, Client, Server};
use super::{AccountError, Credentials, Home, SignIn};
use crate::exchange::respond;
use crate::text::excerpt;

const MAX_CONNECTIONS: usize = 32;
/// Browsers open connections that they never use.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);

/// The query that the browser brings back.
type Parameters = HashMap<String, String>;

/// A sign-in that waits for the user to open [`url`](Self::url).
pub struct BrowserSignIn<'a> {
    sign_in: &'a SignIn,
    home: Home,
    url: Url,
    issuer: String,
    client: Client,
    listener: TcpListener,
    redirect: RedirectUrl,
    state: CsrfToken,
    verifier: PkceCodeVerifier,
}

/// The answer to a pushed authorization request (RFC 9126).
#[derive(Deserialize)]
struct Pushed {
    request_uri: String,
}

impl SignIn {
    /// Asks for `atproto` and these scopes. The browser returns to `port` on 127.0.0.1; 0 picks a free one.
    pub async fn in_browser(
        &self,
        home: Home,
        scopes: &[String],
        port: u16,
    ) -> Result<BrowserSignIn<'_>, AccountError> {
        let server = Server::of(&home.pds, &self.web).await?;
        let (listener, redirect) = listen(port).await.map_err(|error| AccountError::Listen(port, error))?;
        let scope = [&[BASE_SCOPE.to_owned()], scopes].concat().join(" ");
        let client_id = loopback_client_id(&redirect, &scope);
        let client = Client { client_id, token_endpoint: server.token_endpoint, dpop_key: DpopKey::generate() };

        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let mut url = server.authorization_endpoint;
        self.web.check(&url)?;
        let protocol =
            client.protocol().set_auth_uri(AuthUrl::from_url(url.clone())).set_redirect_uri(redirect.clone());
        let request = protocol.authorize_url(CsrfToken::new_random).set_pkce_challenge(challenge);
        let (request, state) =
            request.add_scope(Scope::new(scope)).add_extra_param("login_hint", home.did.as_str()).url();

        let form = request.query().unwrap_or_default().as_bytes();
        let reply = client.post_form(&self.web, &server.pushed_authorization_request_endpoint, form).await?;
        let Pushed { request_uri } = reply.accepted(&[])?.json()?;
        url.query_pairs_mut().append_pair("client_id", &client.client_id).append_pair("request_uri", &request_uri);
        let issuer = server.issuer;
        Ok(BrowserSignIn { sign_in: self, home, url, issuer, client, listener, redirect, state, verifier })
    }
}

impl BrowserSignIn<'_> {
    /// The page on which the user signs in and agrees.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Waits for the browser to return, for at most `patience`.
    pub async fn finish(self, patience: Duration) -> Result<Credentials, AccountError> {
        let returned =
            timeout(patience, self.browsers_return()).await.map_err(|_| AccountError::Abandoned(patience))?;
        let returned = returned.map_err(|error| AccountError::Listen(self.port(), error))?;
        // RFC 9207: a code must not go to another server than the one that issued it.
        if returned.get("iss") != Some(&self.issuer) {
            return Err(AccountError::Denied(format!("the browser did not return from {}", self.issuer)));
        }
        let Some(code) = returned.get("code") else {
            let why = ["error_description", "error"].into_iter().find_map(|name| returned.get(name));
            return Err(AccountError::Denied(excerpt(why.map_or("no reason was given", String::as_str))));
        };
        let tokens = self.client.redeem(&self.sign_in.web, &self.home.did, code, self.verifier, self.redirect).await?;
        Ok(self.sign_in.credentials(&self.home, tokens, Method::OAuth(Box::new(self.client))))
    }

    fn port(&self) -> u16 {
        self.redirect.url().port_or_known_default().unwrap_or_default()
    }

    async fn browsers_return(&self) -> std::io::Result<Parameters> {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                    connections.push(self.serve(accepted?.0));
                }
                Some(served) = connections.next() => if let Some(returned) = served {
                    return Ok(returned);
                },
            }
        }
    }

    /// Any web page can send requests here, so one without this sign-in's `state` changes nothing.
    async fn serve(&self, socket: TcpStream) -> Option<Parameters> {
        let returned = Mutex::new(None);
        let answer = hyper::service::service_fn(|request: http::Request<Incoming>| {
            let query = request.uri().query().unwrap_or_default();
            let parameters: Parameters = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
            let state = parameters.get("state").map_or("", String::as_str);
            let response = if verify_slices_are_equal(state.as_bytes(), self.state.secret().as_bytes()).is_ok() {
                *returned.lock() = Some(parameters);
                respond(StatusCode::OK, "You can close this tab and return to the terminal.\n")
            } else {
                respond(StatusCode::BAD_REQUEST, "This is not the sign-in that keyrelay is waiting for.\n")
            };
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection =
            hyper::server::conn::http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), answer);
        _ = timeout(CONNECTION_DEADLINE, connection).await;
        returned.into_inner()
    }
}

async fn listen(port: u16) -> std::io::Result<(TcpListener, RedirectUrl)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let redirect = RedirectUrl::new(format!("http://{}/callback", listener.local_addr()?));
    Ok((listener, redirect.map_err(std::io::Error::other)?))
}

/// A client with no web site of its own writes its metadata in its id.
fn loopback_client_id(redirect: &RedirectUrl, scope: &str) -> String {
    let mut metadata = form_urlencoded::Serializer::new(String::new());
    format!("http://localhost?{}", metadata.append_pair("redirect_uri", redirect).append_pair("scope", scope).finish())
}
