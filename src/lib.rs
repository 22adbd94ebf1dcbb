//! A did:key ingress relay, and its clients.
//!
//! A **host** has a key and no public address. It dials the relay, proves its key, and is then reachable at
//! `https://<label>.<relay hostname>`. A **caller** sends requests to that name, and they reach the host over the
//! **link** that it dialled. The relay checks the token of each market **callback** and stamps it with its issuer.
//!
//! ```
//! use keyrelay::client::Caller;
//! use keyrelay::gate::Callback;
//! use keyrelay::host::{Host, Inbox};
//! use keyrelay::identity::{Curve, SecretKey};
//! use keyrelay::relay::{Relay, Settings};
//! use std::future::pending;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut settings = Settings::default();
//! (settings.listen, settings.admin_listen) = ("127.0.0.1:0".parse()?, "127.0.0.1:0".parse()?);
//! let relay = Relay::bind(settings)?;
//! let relay_url: keyrelay::client::RelayUrl = format!("http://{}", relay.address()).parse()?;
//! tokio::spawn(relay.run(pending()));
//!
//! let key = SecretKey::generate(Curve::Secp256k1);
//! let target = key.did_key().as_str().parse()?;
//! let (inbox, mut deliveries) = Inbox::new();
//! tokio::spawn(Host::new(relay_url.clone(), key).verified_only().run(inbox, pending()));
//! tokio::spawn(async move {
//!     while let Some(delivery) = deliveries.recv().await {
//!         println!("{} sent {}", delivery.caller, delivery.body);
//!         delivery.accept();
//!     }
//! });
//!
//! let caller = Caller::new(relay_url, SecretKey::generate(Curve::P256));
//! let reply = caller.call(&target, &Callback::SubmitBid.nsid().parse()?, r#"{"cid":"bafy"}"#.into()).await?;
//! assert_eq!(reply.status(), 200);
//! # Ok(()) }
//! ```

pub mod account;
pub mod atproto;
mod backoff;
mod cache;
pub mod client;
pub mod events;
pub mod exchange;
pub mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod gate;
pub mod host;
pub mod identity;
mod link;
pub mod relay;
pub mod secret;
pub mod settings;
pub mod text;
pub mod tls;
pub mod trust;

pub use exchange::{Body, Handler, Request, Response};
pub use link::Transport;

/// The release, and the commit that it was built from.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("KEYRELAY_COMMIT"));
