//! Finding an account's PDS, which every kind of sign-in starts with.

use std::str::FromStr;

use url::Url;

use super::credentials::{Credentials, Method, Tokens};
use super::web::Web;
use super::{AccountError, handle};
use crate::atproto::{DirectorySettings, Resolver};
use crate::identity::Did;
use crate::settings::hostname;
use crate::tls::Roots;

/// How a user names an account.
#[derive(Debug, Clone)]
pub enum AccountName {
    /// By its DID.
    Did(Did),
    /// By its handle, in lower case.
    Handle(String),
}

impl FromStr for AccountName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let handle = || hostname(text.strip_prefix('@').unwrap_or(text)).ok().filter(|name| name.contains('.'));
        match text.parse() {
            Ok(_) if text.starts_with("did:key:") => Err("a did:key has no repo; write the account's handle or DID"),
            Ok(did) => Ok(Self::Did(did)),
            Err(_) => handle().map(Self::Handle).ok_or("write a handle, such as alice.example.com, or a DID"),
        }
    }
}

/// An account and where it lives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Home {
    /// The account.
    pub did: Did,
    /// Its PDS.
    pub pds: Url,
}

/// Signs in to accounts, by password, in a browser, by QR code or by taking over a stored login.
pub struct SignIn {
    pub(super) web: Web,
    resolver: Resolver,
    pds: Option<Url>,
}

impl SignIn {
    /// Finds each account's PDS in its DID document; or uses `pds`, which is trusted as given, private or not.
    pub fn new(directory: DirectorySettings, pds: Option<Url>, roots: &Roots) -> Result<Self, AccountError> {
        let web = Web::new(directory.allow_private_addresses || pds.is_some(), roots)?;
        Ok(Self { web, resolver: Resolver::new(directory, roots)?, pds })
    }

    /// The account's DID and PDS.
    pub async fn locate(&self, name: &AccountName) -> Result<Home, AccountError> {
        let did = match (name, &self.pds) {
            (AccountName::Did(did), _) => did.clone(),
            (AccountName::Handle(name), Some(pds)) => handle::ask_pds(name, pds, &self.web).await?,
            (AccountName::Handle(name), None) => handle::resolve(name, &self.web).await?,
        };
        let pds = match &self.pds {
            Some(pds) => pds.clone(),
            None => self.pds_of(&did).await?,
        };
        Ok(Home { did, pds })
    }

    async fn pds_of(&self, did: &Did) -> Result<Url, AccountError> {
        let resolved = self.resolver.resolve(did).await.map_err(|why| AccountError::Unresolved(did.clone(), why))?;
        resolved.document.service_url("atproto_pds").ok_or_else(|| AccountError::NoPds(did.clone()))
    }

    pub(super) fn credentials(&self, home: &Home, tokens: Tokens, method: Method) -> Credentials {
        let Home { did, pds } = home.clone();
        Credentials { did, pds, allow_private_addresses: self.web.allows_private(), tokens, method }
    }
}
