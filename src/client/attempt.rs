//! One attempt to open a lasting connection to a relay, and whether its failure may pass.

use std::time::Duration;

use http::StatusCode;
use tokio::time::timeout;

use super::read_error;
use crate::link::Ended;
use crate::text::causes;

const DEADLINE: Duration = Duration::from_secs(15);
const POLICY_VIOLATION: u16 = 1008;

pub enum DialError {
    Passing(String),
    Final(String),
}

impl DialError {
    /// A relay's "no". One that time may cure is told only by its words: a nonce lost in a restart, or the clock of a
    /// machine that has just booted.
    pub fn refusal(reason: String) -> Self {
        let may_pass =
            ["expired nonce", "nonce expired", "token expired", "is expired", "clock", "too many", "try again"]
                .iter()
                .any(|word| reason.contains(word));
        if may_pass { Self::Passing(reason) } else { Self::Final(reason) }
    }
}

impl From<reqwest::Error> for DialError {
    fn from(error: reqwest::Error) -> Self {
        // The URL holds a token.
        Self::Passing(format!("cannot reach the relay: {}", causes(&error.without_url())))
    }
}

impl From<Ended> for DialError {
    fn from(ended: Ended) -> Self {
        match ended {
            Ended::There { code: POLICY_VIOLATION, reason } => Self::refusal(reason),
            other => Self::Passing(other.to_string()),
        }
    }
}

/// Sends the request that opens a link.
pub async fn expect(status: StatusCode, request: reqwest::RequestBuilder) -> Result<reqwest::Response, DialError> {
    match request.send().await? {
        response if response.status() == status => Ok(response),
        // A proxy in front of a relay that is down has no such body.
        response if response.status() == StatusCode::NOT_FOUND => Err(match read_error(response).await {
            Some(reason) => DialError::Final(reason),
            None => DialError::Passing("the relay answered 404; it may not offer this kind of link".into()),
        }),
        response => Err(unexpected(response).await),
    }
}

pub async fn in_time<T>(step: impl Future<Output = Result<T, DialError>>) -> Result<T, DialError> {
    timeout(DEADLINE, step)
        .await
        .map_err(|_| DialError::Passing(format!("the relay did not answer within {DEADLINE:?}")))?
}

/// Only a relay's own refusal is final. A proxy in front of one that is down may answer with any status.
pub async fn unexpected(response: reqwest::Response) -> DialError {
    let status = response.status();
    match read_error(response).await {
        Some(reason) if matches!(status.as_u16(), 400 | 401 | 403 | 413) => DialError::refusal(reason),
        Some(reason) => DialError::Passing(format!("the relay answered {status}: {reason}")),
        None => DialError::Passing(format!("the relay answered {status}")),
    }
}
