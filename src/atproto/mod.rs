//! Reading the AT Protocol network: DID documents, through one guarded HTTP client.

mod address;
mod document;
mod fetch;
mod resolver;

pub(crate) use address::{AddressGuard, is_localhost};
pub use document::DidDocument;
pub use fetch::{FetchError, Fetcher};
pub use resolver::{DirectorySettings, Resolved, Resolver};
