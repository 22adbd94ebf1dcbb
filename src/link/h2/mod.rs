//! The `h2` link: HTTP/2 on a connection that the host dialled, with the relay as client. See `proto/h2-link.md`.

mod batch;
mod host_end;
mod inbound;
mod outbound;
mod relay_end;
mod session;
mod tunnel;

pub use host_end::HostEnd;
use http::HeaderName;
pub use relay_end::{Sender, open};

pub const PATH: &str = "/link/h2";
pub const PROTOCOL: &str = "keyrelay-h2";

/// HTTP/2 has neither `Upgrade` nor 101. This header stands for both, and the stream then carries the new protocol.
const UPGRADE: HeaderName = HeaderName::from_static("x-relay-upgrade");

/// Stands for a verified callback's `Authorization`, once a response on the link has had the same header.
/// `h2` never puts the real name in its table of repeated headers, and coding a token afresh is a sixth of its work.
const INDEXED_TOKEN: HeaderName = HeaderName::from_static("x-relay-token");

/// The settings of both ends. The `h2` crate's two builders share no trait.
macro_rules! configured {
    ($builder:expr) => {
        $builder
            .initial_window_size(super::inbound::WIDE_WINDOW)
            .initial_connection_window_size(super::inbound::CONNECTION_WINDOW)
            .max_frame_size(256 * 1024)
            .max_send_buffer_size(256 * 1024)
            .max_header_list_size(512 * 1024)
            // Callers can leave, or break off a body, as often as they like. That must not end the link.
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
    };
}
use configured;
