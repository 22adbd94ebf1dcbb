//! The page that makes a browser tab a host, and the operator's status page. Their files are compiled in.

use http::header::{
    ACCESS_CONTROL_ALLOW_ORIGIN, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};

use crate::exchange::{Response, headers};

/// The page shows what strangers send, next to a key. Nothing but its own files may run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        [$((concat!("/web/", $name), include_str!(concat!("../../../web/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = &files![
    "index.html",
    "page.css",
    "page.js",
    "status.html",
    "status.js",
    "src/events.js",
    "src/exchange.js",
    "src/http1.js",
    "src/index.js",
    "src/json-link.js",
    "src/key.js",
    "src/register.js",
    "src/watching.js",
    "src/webrtc-link.js",
];

pub const HOST: &str = "/web/index.html";
pub const STATUS: &str = "/web/status.html";

/// The file at `path`, where `/` is `front`.
pub fn file(path: &str, front: &str) -> Option<Response> {
    let path = if path == "/" { front } else { path };
    let (_, text) = FILES.iter().find(|(name, _)| *name == path)?;
    let content_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    let response = http::Response::builder()
        .header(CONTENT_TYPE, content_type)
        .header(CONTENT_SECURITY_POLICY, POLICY)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(ACCESS_CONTROL_ALLOW_ORIGIN, headers::ANY_ORIGIN)
        .header(CACHE_CONTROL, "no-cache");
    response.body((*text).into()).ok()
}
