//! From a socket to its requests: listening, the handshakes, HTTP, and a connection's deadlines.

pub mod connection;
pub mod handshake;
pub mod listener;
mod progress;
mod repoll;
mod stall;
mod unix_socket;
