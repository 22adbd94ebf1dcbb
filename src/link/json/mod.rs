//! The `json` link: one JSON object per WebSocket message, as deployed clients speak it. See `proto/json-link.md`.

mod bridge;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod host_end;
mod relay_end;
mod request;
mod response;
mod streams;

pub use host_end::HostEnd;
pub use relay_end::{Sender, open, refuse};

pub const PATH: &str = "/xrpc/com.fedproxy.temp.xrpc.subscribe";
/// The `$type` of a frame that claims custom domains.
pub const ALIAS: &str = "com.fedproxy.temp.xrpc.alias";

/// The largest message that deployed hosts and relays read.
const MAX_FRAME_LEN: usize = 64 << 20;
