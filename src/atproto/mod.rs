//! Reading the AT Protocol network: DID documents and records, through one guarded HTTP client.

mod address;
mod document;
mod fetch;
mod repos;
mod resolver;

pub(crate) use address::{AddressError, AddressGuard, Names, is_localhost, is_public};
pub use document::DidDocument;
pub use fetch::{FetchError, Fetcher};
pub use repos::{Record, Repos};
pub use resolver::{DirectorySettings, Resolved, Resolver};
