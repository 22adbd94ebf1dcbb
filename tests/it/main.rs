//! The relay, its clients and its commands, tested from outside over loopback.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod acme;
mod admin;
mod admission;
mod associate;
mod attestation;
mod caddy;
mod cluster;
mod cluster_faults;
mod commands;
mod deploy;
mod docs;
mod domains;
mod event_client;
mod event_gate;
mod faults;
mod gate;
mod h2_link;
mod host;
mod json_link;
mod lifecycle;
mod limits;
mod memory_cap;
mod operators;
mod pds;
mod real_pds;
mod records;
mod sign_in;
mod stalls;
mod stand_in;
mod streams;
mod support;
mod swap;
mod tls;
mod transparency;
mod tunnel;
mod vectors;
mod webrtc_link;
