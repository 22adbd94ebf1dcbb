//! A client of the relay's admin API.

use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use http_body_util::BodyDataStream;
use serde_json::Value;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;
use url::Url;

use crate::exchange::{Body, BodyError};
use crate::secret::SharedSecret;
use crate::tls::Roots;

const DEADLINE: Duration = Duration::from_secs(30);
/// The list of a million hosts.
const MAX_REPLY_LEN: usize = 512 << 20;
const MAX_LINE_LEN: usize = 1 << 20;

/// Why a call of the admin API failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// The admin listener could not be reached.
    #[error("cannot reach the admin listener")]
    Http(#[from] reqwest::Error),
    /// The relay said no.
    #[error("{0}")]
    Refused(String),
    /// The reply broke off, or is not the API's.
    #[error("cannot read the reply")]
    Reply(#[source] BodyError),
}

/// The admin API of one relay.
pub struct Admin {
    url: Url,
    token: SharedSecret,
    client: reqwest::Client,
}

impl Admin {
    /// `url` is that of the admin listener.
    pub fn new(url: Url, token: SharedSecret, roots: &Roots) -> Result<Self, AdminError> {
        Ok(Self { client: super::http_client(&url, roots)?, url, token })
    }

    /// Gets `/api/<name>`, or posts `input` to it.
    pub async fn call(&self, name: &str, input: Option<Value>) -> Result<Value, AdminError> {
        let request = match input {
            Some(input) => self.client.post(self.endpoint(name)).json(&input),
            None => self.client.get(self.endpoint(name)),
        };
        let body = self.send(request.timeout(DEADLINE)).await?.read(MAX_REPLY_LEN).await.map_err(AdminError::Reply)?;
        serde_json::from_slice(&body).map_err(|error| AdminError::Reply(error.into()))
    }

    /// The entries of the live feed.
    pub async fn tail(&self) -> Result<impl Stream<Item = Result<Value, AdminError>> + Unpin + use<>, AdminError> {
        let body = BodyDataStream::new(self.send(self.client.get(self.endpoint("tail"))).await?)
            .map_err(std::io::Error::other);
        let lines = FramedRead::new(StreamReader::new(body), LinesCodec::new_with_max_length(MAX_LINE_LEN));
        let entry = |line: String| {
            serde_json::from_str::<Value>(&line).ok().and_then(|mut frame| frame.get_mut("data").map(Value::take))
        };
        Ok(lines
            .map_err(|error| AdminError::Reply(error.into()))
            .try_filter_map(move |line| std::future::ready(Ok(entry(line)))))
    }

    fn endpoint(&self, name: &str) -> String {
        format!("{}/api/{name}", self.url.as_str().trim_end_matches('/'))
    }

    async fn send(&self, request: reqwest::RequestBuilder) -> Result<Body, AdminError> {
        let response = request.bearer_auth(self.token.reveal()).send().await?;
        match response.status() {
            status if status.is_success() => Ok(Body::stream(reqwest::Body::from(response))),
            status => Err(AdminError::Refused(super::read_error(response).await.unwrap_or_else(|| status.to_string()))),
        }
    }
}
