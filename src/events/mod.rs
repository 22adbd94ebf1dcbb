//! Events: a publisher sends each one once, and the relay fans it out. See `proto/events.md`.
//!
//! ```no_run
//! use keyrelay::events::{Events, Notice, Subscription};
//! # async fn example(relay: keyrelay::client::RelayUrl, key: keyrelay::identity::SecretKey, vm: keyrelay::identity::Did) -> anyhow::Result<()> {
//! let (events, _connection) = Events::builder(relay, key).connect();
//! let mut load = events.subscribe(Subscription::new(vm, "vm.load".parse()?)).await;
//! while let Some(notice) = load.next().await {
//!     if let Notice::Event(event) = notice {
//!         println!("{}", event.data);
//!     }
//! }
//! # Ok(()) }
//! ```

mod client;
mod client_end;
mod filter;
pub(crate) mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod hub;
pub(crate) mod outbox;
pub(crate) mod session;

pub use client::{Builder, Event, Events, EventsError, Notice, Subscription, Trouble, Watch};
pub use frame::EventName;

pub(crate) const PATH: &str = "/events";
/// The `lxm` of the token on an identity card.
pub(crate) const METHOD: &str = "dev.keyrelay.events";
