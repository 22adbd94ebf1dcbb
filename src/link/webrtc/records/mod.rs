//! WebRTC signalling through repo records, in the market's two forms. See `proto/webrtc-records.md`.

pub mod ingress;
pub mod sealed;

use crate::identity::unix_time;
use crate::trust::rkey;

/// A record key that sorts by time: 53 bits of microseconds and 10 random ones, in base 32.
pub fn new_tid() -> String {
    rkey::tid(((unix_time() * 1e6) as u64) << 10 | rand::random_range(0..1024))
}

fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
