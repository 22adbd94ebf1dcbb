//! Why a sign-in or a write failed.

use std::path::PathBuf;
use std::time::Duration;

use http::StatusCode;

use crate::atproto::FetchError;
use crate::files::FileError;
use crate::identity::Did;

/// Why an account could not be signed in to or used. No message holds a password, token or key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AccountError {
    /// There is no account file.
    #[error("there is no login in {}; sign in with: keyrelay login", .0.display())]
    NotSignedIn(PathBuf),
    /// A file could not be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// A file does not hold a login.
    #[error("{} is not a usable login: {}. It was left as it is", .0.display(), .1)]
    Unusable(PathBuf, String),
    /// Another process or task has held the account file for too long.
    #[error("{} is locked by a refresh that has not finished", .0.display())]
    Busy(PathBuf),
    /// The handle leads to no DID.
    #[error("cannot resolve the handle {0}: {1}. Check its spelling, or give the DID")]
    Handle(String, String),
    /// The DID's document could not be read.
    #[error("cannot resolve {0}")]
    Unresolved(Did, #[source] FetchError),
    /// The DID's document does not say where its repo is.
    #[error("the document of {0} has no #atproto_pds service with an http or https endpoint")]
    NoPds(Did),
    /// A server gave no whole answer, or may not be reached.
    #[error("no answer from {server}: {why}")]
    Unreachable {
        /// Its origin.
        server: String,
        /// What went wrong.
        why: String,
    },
    /// A server said no.
    #[error("{server} answered {status}: {why}")]
    Refused {
        /// Its origin.
        server: String,
        /// The HTTP status.
        status: StatusCode,
        /// The server's name and words for the error.
        why: String,
    },
    /// A server's answer breaks the protocol.
    #[error("cannot use the answer of {server}: {why}")]
    BadReply {
        /// Its origin.
        server: String,
        /// What is wrong with it.
        why: String,
    },
    /// The refresh token has expired, was revoked or was used by another program.
    #[error("the login has ended ({0}); sign in again with: keyrelay login")]
    Ended(String),
    /// The user signed in, but to another account than the one named.
    #[error("the sign-in was for {expected}, but {actual} signed in")]
    WrongAccount {
        /// The account that was named.
        expected: Did,
        /// The account that the server reported.
        actual: Did,
    },
    /// The user or the server turned the sign-in down.
    #[error("the sign-in was refused: {0}")]
    Denied(String),
    /// The user did not finish.
    #[error("nobody finished the sign-in within {}", humantime::format_duration(*.0))]
    Abandoned(Duration),
    /// The port for the browser's return could not be used.
    #[error("cannot listen for the browser on 127.0.0.1:{0}")]
    Listen(u16, #[source] std::io::Error),
    /// The HTTP client could not be built.
    #[error("cannot start an HTTP client")]
    Client(#[from] reqwest::Error),
    /// The runtime stopped during a refresh.
    #[error("the refresh was interrupted")]
    Interrupted,
}

impl AccountError {
    /// Whether trying again later may help.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Refused { status, .. } => status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS,
            other => matches!(other, Self::Unreachable { .. } | Self::BadReply { .. } | Self::Busy(_)),
        }
    }
}

/// What is wrong with JSON that holds secrets. Serde's own messages quote values.
pub(super) fn json_fault(error: &serde_json::Error) -> String {
    let message = error.to_string();
    if message.starts_with("missing field") {
        return message;
    }
    let fault = if error.is_data() { "a value is not of the right kind" } else { "it is not JSON" };
    format!("{fault} at line {}, column {}", error.line(), error.column())
}
