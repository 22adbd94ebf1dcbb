//! What the relay takes from a peer's description, and what it puts in its own.

use std::net::{IpAddr, SocketAddr};

use super::Advertised;
use crate::atproto::is_public;

const MAX_CANDIDATES: usize = 16;

/// The offer without its candidates, or what is wrong with it. The relay learns a host's address from the host's own
/// checks, so nothing in an offer can aim it anywhere.
pub fn check_offer(offer: &[u8]) -> Result<String, &'static str> {
    let offer = str::from_utf8(offer).unwrap_or_default();
    check_sections(offer)?;
    if lines(offer).any(|line| line == "a=ice-lite") {
        return Err("the relay is ICE-lite, so the host cannot be");
    }
    Ok(rewrite_candidates(offer, |_, _| None))
}

/// A listener's answer with only the candidates that the relay may send checks to.
pub fn check_answer(answer: &str, allow_private: bool) -> Result<String, &'static str> {
    check_sections(answer).map_err(|_| "is not SDP with one data channel section")?;
    let mut room = 0..MAX_CANDIDATES;
    Ok(rewrite_candidates(answer, |address, port| {
        ((allow_private || is_public(address)) && room.next().is_some()).then(|| SocketAddr::new(address, port))
    }))
}

fn check_sections(sdp: &str) -> Result<(), &'static str> {
    match lines(sdp).filter(|line| line.starts_with("m=")).collect::<Vec<_>>()[..] {
        _ if !sdp.starts_with("v=0") => Err("the body is not an SDP offer"),
        [only] if only.starts_with("m=application ") => Ok(()),
        [] => Err("the offer has no data channel section"),
        _ => Err("the offer must have one data channel section, and no media"),
    }
}

/// A description with the address at which hosts reach the relay from outside.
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
    lines(sdp).filter(|line| *line != "a=end-of-candidates").filter_map(line_after).collect()
}

/// What is checked and what is passed on must be split alike, or a line could hide behind a lone CR.
fn lines(sdp: &str) -> impl Iterator<Item = &str> {
    sdp.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_line_hides_behind_a_lone_cr_or_a_space() {
        for hidden in ["\rm=audio 9", "\ra=ice-lite", "\n a=ice-lite"] {
            assert!(
                super::check_offer(format!("v=0\r\nm=application 9{hidden}\r\n").as_bytes()).is_err(),
                "{hidden:?}"
            );
        }
    }

    #[test]
    fn only_public_candidates_are_kept_unless_others_are_allowed() {
        let candidates = ["9.9.9.9", "127.0.0.1", "10.0.0.1", "fe80::1", "name.local"]
            .map(|it| format!("a=candidate:1 1 udp 1 {it} 9 typ host\r\n"));
        let answer = format!("v=0\r\nm=application 9\r\n{}", candidates.concat());
        for (allow_private, kept) in [(false, 1), (true, 4)] {
            assert_eq!(
                super::check_answer(&answer, allow_private).unwrap(),
                format!("v=0\r\nm=application 9\r\n{}", candidates[..kept].concat())
            );
        }
    }
}
