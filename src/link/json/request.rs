//! A request as a `#request` frame, and back.

use std::collections::HashSet;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, COOKIE, TE, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::IgnoredAny;

use super::MAX_FRAME_LEN;
use super::frame::{Frame, MAX_ITEMS, Writer, escaped_len};
use crate::exchange::{ErrorName, Failure, Request, headers};

/// More than any request's head takes in a frame.
const HEAD_ROOM: usize = 1 << 20;
const RESERVED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

fn unsupported(what: &str) -> Failure {
    ErrorName::UnsupportedByHost.because(format!("the host is on the json link, which cannot carry {what}"))
}

/// The frame for a request whose body is in memory, or why the frame would damage it.
pub fn encode(id: &str, request: &Request) -> Result<Vec<u8>, Failure> {
    let body = request.body().as_whole().ok_or_else(|| unsupported("a streamed body"))?;
    let body = simdutf8::basic::from_utf8(body).map_err(|_| unsupported("a body that is not UTF-8"))?;
    let has_body = !matches!(*request.method(), Method::GET | Method::HEAD);
    if !has_body && !body.is_empty() {
        return Err(unsupported("the body of a GET or HEAD"));
    }
    // Older hosts read only `body`, newer ones `rawBody`. The caller's own text keeps large integers exact.
    let as_json = if serde_json::from_str::<IgnoredAny>(body).is_ok() { body } else { "null" };
    if 7 * body.len() > MAX_FRAME_LEN - HEAD_ROOM && as_json.len() + escaped_len(body) > MAX_FRAME_LEN - HEAD_ROOM {
        return Err(ErrorName::PayloadTooLarge.because("as a frame, the body is over the 64 MiB that json hosts read"));
    }

    let mut frame = Writer::new("request", 4096 + (7 * body.len()).min(2 * body.len() + (128 << 10)));
    frame.name("requestId").string(id);
    frame.name("method").string(request.method().as_str());
    frame.name("path").string(request.uri().path());
    write_params(&mut frame, request.uri())?;
    // The link has no trailers, and an upgrade that is not a stream goes on as a plain request.
    write_headers(&mut frame, request.headers(), |name| !matches!(*name, CONNECTION | UPGRADE | TE))?;
    if has_body {
        frame.name("rawBody").string(body);
    }
    // Some hosts would hand on a null beside an empty `rawBody` as the text `null`.
    if !body.is_empty() {
        frame.name("body").raw(as_json);
    }
    Ok(frame.finish())
}

/// The frame that opens a stream.
pub fn encode_subscribe(id: &str, nsid: &str, request: &Request) -> Result<Vec<u8>, Failure> {
    let mut frame = Writer::new("subscribe", 1024);
    frame.name("subscriptionId").string(id).name("nsid").string(nsid);
    write_params(&mut frame, request.uri())?;
    write_headers(&mut frame, request.headers(), |name| name == AUTHORIZATION || name == "atproto-proxy")?;
    Ok(frame.finish())
}

fn write_params(frame: &mut Writer, uri: &Uri) -> Result<(), Failure> {
    let decode = |text: &str| {
        let decoded = percent_decode_str(&text.replace('+', " ")).decode_utf8().map(String::from);
        decoded.map_err(|_| unsupported("a query that is not UTF-8"))
    };
    frame.name("params").raw("{");
    if let Some(query) = uri.query() {
        let mut seen = HashSet::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = decode(name)?;
            frame.any_name(&name).string(&decode(value)?);
            if !seen.insert(name) {
                return Err(unsupported("a repeated query key"));
            } else if seen.len() > MAX_ITEMS {
                return Err(unsupported("more than 1,024 query keys"));
            }
        }
    }
    frame.raw("}");
    Ok(())
}

/// Hosts take one string per name, so repeats are joined.
fn write_headers(
    frame: &mut Writer,
    headers: &HeaderMap,
    is_wanted: impl Fn(&HeaderName) -> bool,
) -> Result<(), Failure> {
    let text = |bytes| simdutf8::basic::from_utf8(bytes).map_err(|_| unsupported("a header that is not UTF-8"));
    frame.name("headers").raw("{");
    // A name's values come one after the other.
    let mut lines = headers.iter().filter(|(name, _)| is_wanted(name)).peekable();
    while let Some((name, first)) = lines.next() {
        let mut joined = std::borrow::Cow::Borrowed(text(first.as_bytes())?);
        while let Some((_, value)) = lines.next_if(|(next, _)| *next == name) {
            joined.to_mut().extend([if name == COOKIE { "; " } else { ", " }, text(value.as_bytes())?]);
        }
        frame.name(name.as_str()).string(&joined);
    }
    frame.raw("}");
    Ok(())
}

/// The request in a `#request` frame.
pub fn decode(frame: Frame<'_>) -> Result<Request, Failure> {
    let mut request = decode_head(frame.path.as_deref().unwrap_or_default(), &frame)?;
    *request.method_mut() = frame.method.as_deref().unwrap_or_default().parse().map_err(|_| malformed())?;
    let declared = request.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<usize>().ok());
    let body = match (frame.raw_body, frame.body.map(|body| body.get())) {
        // Another relay may have replaced the bytes that were not UTF-8.
        (Some(raw), _) if declared.is_some_and(|len| len != raw.len()) && raw.contains('\u{fffd}') => {
            return Err(unsupported("a body that is not UTF-8"));
        }
        (Some(raw), _) => raw.0.into_owned(),
        (None, None | Some("null")) => String::new(),
        (None, Some(json)) => json.to_owned(),
    };
    if declared.is_some() || !body.is_empty() {
        request.headers_mut().insert(CONTENT_LENGTH, body.len().into());
    }
    *request.body_mut() = body.into();
    Ok(request)
}

/// A GET of `path` with the frame's `params` and `headers`.
pub fn decode_head(path: &str, frame: &Frame<'_>) -> Result<Request, Failure> {
    // A `#` would cut off the rest of the target.
    let mut target = path.replace('#', "%23");
    for (index, (name, value)) in frame.params.iter().flat_map(|params| &params.0).enumerate() {
        target.push(if index == 0 { '?' } else { '&' });
        target.extend(utf8_percent_encode(name, RESERVED_IN_QUERY));
        target.push('=');
        target.extend(utf8_percent_encode(value, RESERVED_IN_QUERY));
    }
    let mut request = Request::default();
    request.headers_mut().reserve(frame.headers.as_ref().map_or(0, |headers| headers.0.len() + 1));
    let target = http::uri::PathAndQuery::from_maybe_shared(Bytes::from(target)).map_err(|_| malformed())?;
    *request.uri_mut() = target.into();
    for (name, values) in frame.headers.iter().flat_map(|headers| &headers.0) {
        let name: HeaderName = name.parse().map_err(|_| malformed())?;
        if let Some(value) = values.iter().next() {
            request.headers_mut().insert(name, HeaderValue::from_bytes(value.as_bytes()).map_err(|_| malformed())?);
        }
    }
    headers::remove_hop_by_hop(request.headers_mut(), |name| name == http::header::EXPECT);
    Ok(request)
}

fn malformed() -> Failure {
    ErrorName::InvalidRequest.because("the relay's frame is not a valid HTTP request")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_in_a_path_cuts_nothing_off() {
        let frame = Frame::parse(r#"{"$type": "", "params": {"q": "1"}}"#).unwrap();
        assert_eq!(decode_head("/a#b", &frame).unwrap().uri(), "/a%23b?q=1");
        assert!(decode_head("#/", &frame).is_err());
    }
}
