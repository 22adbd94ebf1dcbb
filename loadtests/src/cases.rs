//! What is compared with what. A row's ratio is to the HAProxy row above it.

use keyrelay::Transport::{H2, Json, WebRtc};
use keyrelay::identity::Curve::{P256, Secp256k1};

use crate::callers::Kind;
use crate::case::Way::*;
use crate::case::{Case, Way};
use crate::workload::BID_LEN;

fn case(name: &'static str, way: Way) -> Case {
    Case { name, way, hosts: 1, body_len: BID_LEN, new_tokens: None, callers: (64, Kind::KeptAlive), uses_tls: false }
}

pub fn peers() -> Vec<Case> {
    vec![
        case("HAProxy", HaProxy),
        case("nginx", Nginx),
        case("rathole", Rathole),
        case("keyrelay, `json`", Link(Json)),
        case("keyrelay, `h2`", Link(H2)),
        case("keyrelay, `expose` on `json`", Expose(Json)),
        case("keyrelay, `expose` on `h2`", Expose(H2)),
    ]
}

pub fn wrk() -> Vec<Case> {
    peers().into_iter().map(|case| Case { callers: (64, Kind::Wrk), ..case }).collect()
}

pub fn one_connection() -> Vec<Case> {
    peers().into_iter().map(|case| Case { callers: (1, Kind::KeptAlive), ..case }).collect()
}

pub fn both_cores() -> [Vec<Case>; 2] {
    [("1 connection: HAProxy", 1), ("64 connections: HAProxy", 64)].map(|(name, count)| {
        let ways = [(name, HaProxy), ("`json`", Link(Json)), ("`h2`", Link(H2))];
        ways.map(|(name, way)| Case { callers: (count, Kind::KeptAlive), ..case(name, way) }).into()
    })
}

pub fn hosts() -> [Vec<Case>; 4] {
    let with = |hosts, name, way| Case { hosts, ..case(name, way) };
    let haproxy = with(1000, "1,000 origins: HAProxy", HaProxy);
    [
        vec![
            with(30, "30 origins: HAProxy", HaProxy),
            with(30, "`json`, 30 hosts", Link(Json)),
            with(30, "`h2`, 30 hosts", Link(H2)),
            with(30, "`webrtc`, 30 hosts", Link(WebRtc)),
        ],
        vec![haproxy, with(1000, "`json`, 1,000 hosts", Link(Json)), with(1000, "`h2`, 1,000 hosts", Link(H2))],
        // Apart, since this process needs a descriptor for every link.
        vec![haproxy, with(15_000, "`json`, 15,000 hosts", Link(Json))],
        vec![haproxy, with(15_000, "`h2`, 15,000 hosts", Link(H2))],
    ]
}

pub fn tokens() -> Vec<Case> {
    let new = |curve, name, way| Case { new_tokens: Some(curve), ..case(name, way) };
    vec![
        case("HAProxy", HaProxy),
        new(Secp256k1, "`json`, new secp256k1 tokens", Link(Json)),
        new(Secp256k1, "`h2`, new secp256k1 tokens", Link(H2)),
        new(P256, "`h2`, new P-256 tokens", Link(H2)),
        case("`h2`, attested, from a did:plc", Attested),
        Case { body_len: 10 * BID_LEN, ..case("The same, ten times the size", Attested) },
    ]
}

pub fn bodies() -> [Vec<Case>; 4] {
    let sizes = [
        ("200 B: HAProxy", 200, 64),
        ("64 KiB: HAProxy", 64 << 10, 64),
        ("2 MiB: HAProxy", 2 << 20, 4),
        ("32 MiB, not a callback: HAProxy", 32 << 20, 1),
    ];
    let ways = |(name, body_len, callers)| {
        [
            (name, HaProxy),
            ("rathole", Rathole),
            ("`h2`", Expose(H2)),
            ("`json`", Expose(Json)),
            ("`webrtc`", Expose(WebRtc)),
        ]
        .into_iter()
        // As a frame, a JSON body of that size is past the link's limit.
        .filter(move |(_, way)| body_len < 32 << 20 || *way != Expose(Json))
        .map(move |(name, way)| Case { body_len, callers: (callers, Kind::KeptAlive), ..case(name, way) })
        .collect()
    };
    sizes.map(ways)
}

pub fn callers() -> [Vec<Case>; 4] {
    let kinds = [
        ("HTTP/1.1 on TLS: HAProxy", Kind::KeptAlive, true),
        ("HTTP/2 on TLS: HAProxy", Kind::Http2, true),
        ("A connection each: HAProxy", Kind::NewConnections, false),
        ("A TLS handshake each: HAProxy", Kind::NewConnections, true),
    ];
    let ways = |(name, kind, uses_tls)| {
        [(name, HaProxy), ("`json`", Link(Json)), ("`h2`", Link(H2))]
            .map(|(name, way)| Case { callers: (64, kind), uses_tls, ..case(name, way) })
            .into()
    };
    kinds.map(ways)
}

pub fn clients() -> Vec<Case> {
    vec![
        case("HAProxy", HaProxy),
        case("`listen` on `h2`", Listen(H2)),
        case("`listen` on `json`", Listen(Json)),
        case("`listen` on `webrtc`", Listen(WebRtc)),
        case("Chromium on `json`", Browser(Json)),
        case("Chromium on `webrtc`", Browser(WebRtc)),
    ]
}

pub fn routes() -> Vec<Case> {
    vec![
        case("HAProxy", HaProxy),
        case("`json`, at its label", Link(Json)),
        case("At a custom domain", CustomDomain),
        case("Through a hop, both nodes together", Hop(100)),
        case("The same, with 100,000 hosts in the directory", Hop(100_000)),
    ]
}
