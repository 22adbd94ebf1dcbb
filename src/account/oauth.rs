//! The AT Protocol's profile of OAuth: finding the authorization server, and getting tokens from it.

use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use oauth2::basic::{
    BasicErrorResponse, BasicRevocationErrorResponse, BasicTokenIntrospectionResponse, BasicTokenType,
};
use oauth2::{
    AsyncHttpClient, AuthorizationCode, ClientId, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse,
    PkceCodeVerifier, RedirectUrl, RefreshToken, RequestTokenError, StandardRevocableToken, StandardTokenResponse,
    TokenResponse, TokenUrl,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::credentials::{Secret, Tokens, expect_account};
use super::dpop::DpopKey;
use super::error::{AccountError, json_fault};
use super::web::{self, Reply, Web};
use crate::identity::{Did, unix_time};

/// The scope that every AT Protocol session has.
pub const BASE_SCOPE: &str = "atproto";

/// An authorization server's metadata (RFC 8414).
#[derive(Deserialize)]
pub struct Server {
    pub issuer: String,
    pub authorization_endpoint: Url,
    pub pushed_authorization_request_endpoint: Url,
    pub token_endpoint: Url,
}

/// A PDS's metadata (RFC 9728).
#[derive(Deserialize)]
struct Resource {
    authorization_servers: Vec<Url>,
}

impl Server {
    /// The server that issues tokens for a PDS.
    pub async fn of(pds: &Url, web: &Web) -> Result<Self, AccountError> {
        let resource: Resource = web.get_json(&web::at(pds, "/.well-known/oauth-protected-resource")).await?;
        let issuer = resource.authorization_servers.first();
        let issuer = issuer.ok_or_else(|| bad_reply(pds, "it names no authorization server"))?;
        let server: Self = web.get_json(&web::at(issuer, "/.well-known/oauth-authorization-server")).await?;
        if server.issuer != web::origin(issuer) {
            return Err(bad_reply(issuer, "its metadata is that of another issuer"));
        }
        Ok(server)
    }
}

/// This program, as one session's authorization server knows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Client {
    pub client_id: String,
    pub token_endpoint: Url,
    pub dpop_key: DpopKey,
}

/// What the AT Protocol adds to a token response.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subject {
    sub: Did,
}

impl oauth2::ExtraTokenFields for Subject {}

type Granted = StandardTokenResponse<Subject, BasicTokenType>;
type Protocol = oauth2::Client<
    BasicErrorResponse,
    Granted,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointSet,
>;

impl Client {
    pub fn protocol(&self) -> Protocol {
        let client = oauth2::Client::new(ClientId::new(self.client_id.clone()));
        client.set_token_uri(TokenUrl::from_url(self.token_endpoint.clone()))
    }

    /// Trades the code that the browser brought back.
    pub async fn redeem(
        &self,
        web: &Web,
        did: &Did,
        code: &str,
        verifier: PkceCodeVerifier,
        redirect: RedirectUrl,
    ) -> Result<Tokens, AccountError> {
        let protocol = self.protocol().set_redirect_uri(redirect);
        let request = protocol.exchange_code(AuthorizationCode::new(code.into())).set_pkce_verifier(verifier);
        self.tokens(did, request.request_async(&TokenEndpoint { client: self, web, secret: code }).await)
    }

    pub async fn refresh(&self, web: &Web, did: &Did, token: &Secret) -> Result<Tokens, AccountError> {
        let (protocol, secret) = (self.protocol(), token.reveal());
        let (token, endpoint) = (RefreshToken::new(secret.into()), TokenEndpoint { client: self, web, secret });
        self.tokens(did, protocol.exchange_refresh_token(&token).request_async(&endpoint).await)
    }

    pub async fn post_form(&self, web: &Web, url: &Url, form: &[u8]) -> Result<Reply, AccountError> {
        let request = || web.post(url).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form.to_vec());
        self.dpop_key.send(web, &http::Method::POST, url, None, request).await
    }

    fn tokens(
        &self,
        did: &Did,
        granted: Result<Granted, RequestTokenError<AccountError, BasicErrorResponse>>,
    ) -> Result<Tokens, AccountError> {
        let bad = |why: &str| bad_reply(&self.token_endpoint, why);
        let granted = granted.map_err(|error| match error {
            RequestTokenError::Request(error) => error,
            RequestTokenError::Parse(error, _) => bad(&json_fault(error.inner())),
            _ => bad("it is not a token response"),
        })?;
        expect_account(did, &granted.extra_fields().sub)?;
        if !granted.token_type().as_ref().eq_ignore_ascii_case("dpop") {
            return Err(bad("its token is not bound to a DPoP key"));
        }
        let scopes: Vec<_> = granted.scopes().into_iter().flatten().map(|scope| scope.as_str()).collect();
        if !scopes.contains(&BASE_SCOPE) {
            return Err(bad("it does not grant the atproto scope"));
        }
        Ok(Tokens {
            access: Secret::new(granted.access_token().secret()),
            refresh: Secret::new(granted.refresh_token().ok_or_else(|| bad("it has no refresh token"))?.secret()),
            expires_at: granted.expires_in().map(|life| life.as_secs().saturating_add(unix_time() as u64)),
            scope: Some(scopes.join(" ")),
        })
    }
}

/// Carries the `oauth2` crate's token requests, adding the proof.
struct TokenEndpoint<'a> {
    client: &'a Client,
    web: &'a Web,
    /// The code or refresh token that is being spent.
    secret: &'a str,
}

impl<'c> AsyncHttpClient<'c> for TokenEndpoint<'_> {
    type Error = AccountError;
    type Future = BoxFuture<'c, Result<HttpResponse, AccountError>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async move {
            let reply = self.client.post_form(self.web, &self.client.token_endpoint, request.body()).await?;
            if reply.error_name() == "invalid_grant" {
                return Err(AccountError::Ended(reply.reason(&[self.secret])));
            }
            Ok(HttpResponse::new(reply.accepted(&[self.secret])?.body.into()))
        })
    }
}

pub fn bad_reply(server: &Url, why: &str) -> AccountError {
    AccountError::BadReply { server: web::origin(server), why: why.into() }
}
