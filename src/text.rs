//! Making text fit to show in a message or a log.

use std::error::Error;

const MAX_EXCERPT_LEN: usize = 256;

/// At most 256 bytes of text that a peer had a hand in, on one line, with anything like a token masked.
pub fn excerpt(text: &str) -> String {
    let is_token_char = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    let mut rest = &text[..text.floor_char_boundary(MAX_EXCERPT_LEN)];
    let mut shown = String::new();
    while let Some(next) = rest.chars().next() {
        // Every JWT starts with the base64 of `{"`. The same letters can occur inside a did:key.
        if rest.starts_with("eyJ") && !shown.ends_with(|last: char| last.is_ascii_alphanumeric()) {
            shown.push_str("***");
            rest = rest.trim_start_matches(is_token_char);
        } else {
            shown.push(if next.is_control() { ' ' } else { next });
            rest = &rest[next.len_utf8()..];
        }
    }
    shown
}

/// An error and all its causes on one line.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&cause| cause.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The pieces of valid JSON without its line breaks, which can only be white space. Parsing and writing it again could
/// round its numbers.
pub fn one_line(json: &str) -> impl Iterator<Item = &str> {
    json.split(['\n', '\r']).map(str::trim_ascii)
}

/// A number of bytes as people write it, such as `2.0 MiB`.
pub(crate) fn size(bytes: usize) -> impl std::fmt::Display {
    bytesize::ByteSize(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_is_one_short_line_without_tokens() {
        assert_eq!(excerpt("a\r\n\x1b[2J t=eyJhbGci.eyJpc3M.c2ln&b"), "a   [2J t=***&b");
        assert_eq!(excerpt(&"é".repeat(1000)).len(), 256);
        assert_eq!(excerpt("did:key:zQ3sheyJabc"), "did:key:zQ3sheyJabc");
    }
}
