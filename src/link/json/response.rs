//! A response as a `#response` frame, and back.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, TRAILER};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::MAX_FRAME_LEN;
use super::frame::{Frame, Writer, escaped_len};
use crate::exchange::{ErrorName, Failure, headers};

const MAX_HEADER_VALUES: usize = 64;
const MAX_HEADER_VALUE_LEN: usize = 8 * 1024;
const MAX_HEADERS_LEN: usize = 32 * 1024;

/// Counts headers against the link's limits.
#[derive(Default)]
struct HeaderRoom {
    values: usize,
    bytes: usize,
}

impl HeaderRoom {
    fn take(&mut self, name: &str, value: &str) -> bool {
        let bytes = self.bytes + name.len() + value.len();
        let fits = self.values < MAX_HEADER_VALUES && value.len() <= MAX_HEADER_VALUE_LEN && bytes <= MAX_HEADERS_LEN;
        if fits {
            *self = Self { values: self.values + 1, bytes };
        }
        fits
    }
}

/// The frame for a response, or what it has that the frame would damage.
pub fn encode(id: &str, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Result<Vec<u8>, &'static str> {
    let body = str::from_utf8(body).map_err(|_| match headers.contains_key(CONTENT_ENCODING) {
        true => "a compressed body",
        false => "a body that is not UTF-8",
    })?;
    if 7 * body.len() > MAX_FRAME_LEN && escaped_len(body) > MAX_FRAME_LEN - 8 * MAX_HEADERS_LEN {
        return Err("a body that is over 64 MiB as a frame");
    }
    let text = |value| str::from_utf8(HeaderValue::as_bytes(value)).map_err(|_| "a header that is not UTF-8");
    let mut frame = Writer::new("response", 1024 + body.len());
    frame.name("requestId").string(id);
    frame.name("status").raw(status.as_str());
    // Left out, it would mean JSON.
    frame.name("contentType").string(headers.get(CONTENT_TYPE).map_or(Ok("application/octet-stream"), text)?);
    frame.name("headers").raw("{");
    let mut room = HeaderRoom::default();
    for name in headers.keys().filter(|&name| name != CONTENT_TYPE) {
        let values = headers.get_all(name);
        let is_list = values.iter().nth(1).is_some();
        frame.name(name.as_str()).raw(if is_list { "[" } else { "" });
        for value in values {
            let value = text(value)?;
            if !room.take(name.as_str(), value) {
                return Err("more than 64 headers, 8 KiB in one or 32 KiB in all");
            }
            if is_list { frame.separate() } else { &mut frame }.string(value);
        }
        frame.raw(if is_list { "]" } else { "" });
    }
    // As a string, even JSON reaches the caller byte for byte.
    frame.raw("}").name("body").string(body);
    Ok(frame.finish())
}

/// The response in a `#response` frame. Headers that are invalid or past the limits are left out.
pub fn decode(frame: Frame<'_>) -> Result<http::Response<Bytes>, Failure> {
    let bad = |why| ErrorName::BadHostResponse.because(why);
    let status = match frame.status {
        None | Some(0) => Some(StatusCode::OK),
        Some(code) => StatusCode::from_u16(code).ok().filter(|_| (200..600).contains(&code)),
    };
    let body = match (frame.body.map(|body| body.get()), frame.raw_body) {
        (None | Some("null"), Some(raw)) => raw.0.into_owned(),
        (Some(json), _) if json.starts_with('"') => {
            serde_json::from_str(json).map_err(|_| bad("the host's body is not valid Unicode"))?
        }
        (json, _) => json.unwrap_or_default().to_owned(),
    };
    let mut response = http::Response::new(Bytes::from(body));
    *response.status_mut() = status.ok_or_else(|| bad("the host's status is not from 200 to 599"))?;

    let headers = response.headers_mut();
    // hyper reuses this map for the connection's next request, which then need not grow it.
    headers.reserve(12);
    let mut room = HeaderRoom::default();
    for (name, values) in frame.headers.iter().flat_map(|headers| &headers.0) {
        let Some(name) = name.parse::<HeaderName>().ok().filter(|name| name != TRAILER) else { continue };
        for text in values.iter() {
            if let Some(value) =
                HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| room.take(name.as_str(), &text))
            {
                headers.append(&name, value);
            }
        }
    }
    match frame.content_type.as_deref().filter(|text| (1..=MAX_HEADER_VALUE_LEN).contains(&text.len())) {
        Some("application/json") => _ = headers.insert(CONTENT_TYPE, headers::JSON),
        Some(text) if let Ok(value) = HeaderValue::from_bytes(text.as_bytes()) => {
            _ = headers.insert(CONTENT_TYPE, value)
        }
        _ => _ = headers.entry(CONTENT_TYPE).or_insert(headers::JSON),
    }
    Ok(response)
}
