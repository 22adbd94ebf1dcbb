//! WebRTC signalling through repo records, in the market's two forms. See `proto/webrtc-records.md`.

pub mod ingress;
pub mod sealed;

use crate::identity::unix_time;

/// A record key that sorts by time: 53 bits of microseconds and 10 random ones, in base 32.
pub fn new_tid() -> String {
    let value = ((unix_time() * 1e6) as u64) << 10 | rand::random_range(0..1024);
    (0..13)
        .rev()
        .map(|place| char::from(b"234567abcdefghijklmnopqrstuvwxyz"[(value >> (5 * place)) as usize % 32]))
        .collect()
}

fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
