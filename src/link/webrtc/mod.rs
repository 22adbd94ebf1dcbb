//! The `webrtc` link: HTTP/1.1 on data channels, one channel to a connection. See `proto/webrtc-link.md`.

mod channel;
mod host_end;
mod peer;
mod port;
pub mod records;
mod relay_end;
mod sdp;

pub use host_end::{HostEnd, Offer};
pub use port::{Advertised, Port};
pub use relay_end::{Driver, Pending, Sender};
pub use sdp::check_offer;

pub const PATH: &str = "/link/webrtc";
pub const CONTENT_TYPE: &str = "application/sdp";

/// The channel that the host opens. The link lasts as long as it does.
const CONTROL: &str = "control";
/// As the `control` channel's protocol, it says that the host knows the signals, which are text messages.
const SIGNALS: &str = "keyrelay-signals";
/// On `control`: send no new requests.
const DRAIN: &str = "drain";
