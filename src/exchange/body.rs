//! The body of a request or response.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};

use super::Socket;

/// Why a body broke off.
pub type BodyError = Box<dyn std::error::Error + Send + Sync>;

/// What to do with the caller's connection once a 101 response has been sent on it.
pub(crate) type Takeover = Box<dyn FnOnce(Socket) -> BoxFuture<'static, ()> + Send>;

/// Bytes in memory, a stream of them, or the conversation that follows an upgrade.
#[derive(Default)]
pub struct Body(Kind);

enum Kind {
    Whole(Bytes),
    Incoming(hyper::body::Incoming),
    Stream(UnsyncBoxBody<Bytes, BodyError>),
    Upgrade(Takeover),
}

impl Default for Kind {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

impl Body {
    /// A body that is passed on piece by piece, as `source` yields it.
    pub fn stream(source: impl http_body::Body<Data = Bytes, Error: Into<BodyError>> + Send + 'static) -> Self {
        Self(Kind::Stream(source.map_err(Into::into).boxed_unsync()))
    }

    /// The body of a 101 response: `converse` is given the caller's connection once the protocol has switched.
    pub fn upgrade<F>(converse: impl FnOnce(Socket) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self(Kind::Upgrade(Box::new(|socket| Box::pin(converse(socket)))))
    }

    /// Reads the whole body. One of more than `max_len` bytes gives [`http_body_util::LengthLimitError`].
    pub async fn read(self, max_len: usize) -> Result<Bytes, BodyError> {
        match self.0 {
            Kind::Whole(bytes) if bytes.len() <= max_len => Ok(bytes),
            kind => Ok(Limited::new(Self(kind), max_len).collect().await?.to_bytes()),
        }
    }

    /// The bytes, if all of them are in memory.
    pub fn as_whole(&self) -> Option<&Bytes> {
        if let Kind::Whole(bytes) = &self.0 { Some(bytes) } else { None }
    }

    /// Keeps `guard` alive for as long as the body, or the upgraded conversation, goes on.
    pub(crate) fn holding(self, guard: impl Send + 'static) -> Self {
        match self.0 {
            Kind::Whole(_) => self,
            Kind::Upgrade(takeover) => Self::upgrade(async move |socket| {
                takeover(socket).await;
                drop(guard);
            }),
            // Unlike `map_frame`, this keeps the length.
            _ => Self::stream(self.map_err(move |error| {
                let _ = &guard;
                error
            })),
        }
    }

    /// Runs `first` to its end when the body is first read.
    pub(crate) fn after(self, first: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::stream(StreamBody::new(first.map(|()| BodyStream::new(self)).flatten_stream()))
    }

    pub(crate) fn take_takeover(&mut self) -> Option<Takeover> {
        match std::mem::take(&mut self.0) {
            Kind::Upgrade(takeover) => return Some(takeover),
            other => self.0 = other,
        }
        None
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match &mut self.0 {
            Kind::Whole(bytes) if !bytes.is_empty() => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Kind::Whole(_) | Kind::Upgrade(_) => Poll::Ready(None),
            Kind::Incoming(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Kind::Stream(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Incoming(body) => body.is_end_stream(),
            Kind::Stream(body) => body.is_end_stream(),
            Kind::Upgrade(_) => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Incoming(body) => body.size_hint(),
            Kind::Stream(body) => body.size_hint(),
            Kind::Upgrade(_) => SizeHint::with_exact(0),
        }
    }
}

impl From<hyper::body::Incoming> for Body {
    fn from(body: hyper::body::Incoming) -> Self {
        if http_body::Body::is_end_stream(&body) { Self::default() } else { Self(Kind::Incoming(body)) }
    }
}

macro_rules! body_from {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self(Kind::Whole(bytes.into()))
            }
        }
    )*};
}

body_from!(Bytes, String, Vec<u8>, &'static str);

impl std::fmt::Debug for Body {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Body").field(&http_body::Body::size_hint(self)).finish()
    }
}
