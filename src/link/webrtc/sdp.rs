//! What the relay takes from an offer, and what it puts in an answer.

use std::net::{IpAddr, SocketAddr};

use super::Advertised;

/// The offer without its candidates, or what is wrong with it. The relay learns a host's address from the host's own
/// checks, so nothing in an offer can aim it anywhere.
pub fn check_offer(offer: &[u8]) -> Result<String, &'static str> {
    let offer =
        str::from_utf8(offer).ok().filter(|text| text.starts_with("v=0")).ok_or("the body is not an SDP offer")?;
    match offer.lines().filter(|line| line.starts_with("m=")).collect::<Vec<_>>()[..] {
        [only] if only.starts_with("m=application ") => {}
        [] => return Err("the offer has no data channel section"),
        _ => return Err("the offer must have one data channel section, and no media"),
    }
    if offer.lines().any(|line| line.trim_end() == "a=ice-lite") {
        return Err("the relay is ICE-lite, so the host cannot be");
    }
    Ok(rewrite_candidates(offer, |_, _| None))
}

/// The answer with the address at which hosts reach the relay from outside.
pub fn advertise(answer: &str, advertised: Advertised) -> String {
    let mut is_first = true;
    rewrite_candidates(answer, |_, port| {
        std::mem::take(&mut is_first).then(|| SocketAddr::new(advertised.address, advertised.port.unwrap_or(port)))
    })
}

/// Changes or drops each `a=candidate:<foundation> <component> <transport> <priority> <address> <port> …` line.
/// A candidate that is a name is always dropped, since resolving it would take an mDNS query.
fn rewrite_candidates(sdp: &str, mut rewrite: impl FnMut(IpAddr, u16) -> Option<SocketAddr>) -> String {
    let line_after = |line: &str| {
        if !line.starts_with("a=candidate") {
            return Some(format!("{line}\r\n"));
        }
        let fields: Vec<_> = line.split(' ').collect();
        let new = rewrite(fields.get(4)?.parse().ok()?, fields.get(5)?.parse().ok()?)?;
        Some(format!("{} {} {} {}\r\n", fields[..4].join(" "), new.ip(), new.port(), fields[6..].join(" ")))
    };
    sdp.lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && *line != "a=end-of-candidates")
        .filter_map(line_after)
        .collect()
}
