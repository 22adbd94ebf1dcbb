//! Where a relay is, and what it is called.

use std::fmt;
use std::str::FromStr;

use url::Url;

use crate::identity::Label;

/// A relay's address, such as `https://relay.example.com` or `http://localhost:8080`.
#[derive(Debug, Clone)]
pub struct RelayUrl {
    url: Url,
    hostname: String,
}

impl RelayUrl {
    /// Says what the relay calls itself, when it is dialled by an address or another name.
    ///
    /// The relay is not asked, because it could name another relay and pass the host's key proof on to it.
    #[must_use]
    pub fn named(self, hostname: &str) -> Self {
        Self { hostname: hostname.to_ascii_lowercase(), ..self }
    }

    /// The name under which the relay serves its hosts.
    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    /// Where callers reach the host with this label; without a final slash.
    pub fn host_url(&self, label: &Label) -> String {
        let port = self.url.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{label}.{}{port}", self.url.scheme(), self.hostname)
    }

    /// The `aud` of tokens for the relay itself.
    pub(crate) fn audience(&self) -> String {
        format!("did:web:{}", self.hostname)
    }

    pub(crate) fn endpoint(&self, path: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(path);
        url
    }
}

impl FromStr for RelayUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = super::parse_server(text)?;
        if url.path() != "/" || !url.username().is_empty() {
            return Err("a relay's URL has only a scheme, a name and a port".into());
        }
        let hostname = match url.domain() {
            None if super::is_loopback(&url) => "localhost",
            _ => url.host_str().unwrap_or_default().trim_end_matches('.'),
        };
        Ok(Self { hostname: hostname.to_owned(), url })
    }
}

impl fmt::Display for RelayUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.url.as_str().trim_end_matches('/'))
    }
}
