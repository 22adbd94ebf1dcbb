//! The relay, its clients and its commands, tested from outside over loopback.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod admission;
mod commands;
mod gate;
mod host;
mod json_link;
mod lifecycle;
mod limits;
mod support;
mod vectors;
