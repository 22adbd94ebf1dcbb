//! Writing and reading the JSON of frames.

use std::borrow::Cow;
use std::marker::PhantomData;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

const TYPE_PREFIX: &str = "com.fedproxy.temp.xrpc.subscribe#";
/// The escaper reserves six times its input, so long text goes through it in pieces.
const ESCAPE_PIECE_LEN: usize = 16 * 1024;

/// Builds a frame. Escaping a body is most of the cost of one, and this does it with SIMD, which serde does not.
pub struct Writer(Vec<u8>);

impl Writer {
    pub fn new(kind: &'static str, capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity);
        for part in ["{\"$type\":\"", TYPE_PREFIX, kind, "\""] {
            bytes.extend_from_slice(part.as_bytes());
        }
        Self(bytes)
    }

    /// Starts a member whose name needs no escaping.
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.separate().raw("\"").raw(name).raw("\":")
    }

    /// Starts a member with any name.
    pub fn any_name(&mut self, name: &str) -> &mut Self {
        self.separate().string(name).raw(":")
    }

    /// Writes the comma, if one is due, before a member or an item.
    pub fn separate(&mut self) -> &mut Self {
        if matches!(self.0.last(), Some(b'{' | b'[')) { self } else { self.raw(",") }
    }

    pub fn string(&mut self, mut text: &str) -> &mut Self {
        let mut next_piece = || {
            let (piece, rest) = text.split_at(text.floor_char_boundary(ESCAPE_PIECE_LEN));
            text = rest;
            piece
        };
        json_escape_simd::escape_into(next_piece(), &mut self.0);
        for piece in std::iter::repeat_with(next_piece).take_while(|piece| !piece.is_empty()) {
            // Each piece comes in quotes of its own.
            self.0.pop();
            let joint = self.0.len();
            json_escape_simd::escape_into(piece, &mut self.0);
            self.0.remove(joint);
        }
        self
    }

    pub fn base64(&mut self, bytes: &[u8]) -> &mut Self {
        self.raw("\"").raw(&base64::Engine::encode(&crate::identity::BASE64, bytes)).raw("\"")
    }

    /// Writes text that is JSON already.
    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.0.push(b'}');
        self.0
    }
}

/// The length of `text` as a JSON string, without writing it.
pub fn escaped_len(text: &str) -> usize {
    let width = |byte| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' | 0x08 | 0x0c => 2,
        0..0x20 => 6,
        _ => 1,
    };
    2 + text.bytes().map(width).sum::<usize>()
}

/// Any frame. Each kind uses a few of the members; unknown members are ignored.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frame<'a> {
    #[serde(rename = "$type", borrow)]
    r#type: Text<'a>,
    pub request_id: Option<Text<'a>>,
    pub method: Option<Text<'a>>,
    pub path: Option<Text<'a>>,
    pub params: Option<Members<'a, Text<'a>>>,
    pub headers: Option<Members<'a, HeaderValues<'a>>>,
    pub status: Option<u16>,
    pub content_type: Option<Text<'a>>,
    #[serde(default, deserialize_with = "null_is_a_value")]
    pub body: Option<&'a RawValue>,
    pub raw_body: Option<Text<'a>>,
    pub subscription_id: Option<Text<'a>>,
    pub nsid: Option<Text<'a>>,
    pub data: Option<Text<'a>>,
    #[serde(default, deserialize_with = "null_is_a_value")]
    pub message: Option<&'a RawValue>,
    pub code: Option<i64>,
    pub reason: Option<Text<'a>>,
    #[serde(default)]
    pub gate: bool,
}

impl<'a> Frame<'a> {
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    /// The names in an alias frame, whose whole `text` this is.
    pub fn aliases(&self, text: &str) -> Option<Vec<String>> {
        #[derive(Deserialize)]
        struct Alias {
            hosts: Vec<String>,
        }
        let is_alias = *self.r#type == *super::ALIAS && text.len() <= MAX_ALIAS_LEN;
        Some(is_alias.then(|| serde_json::from_str::<Alias>(text).ok())??.hosts).filter(|hosts| !hosts.is_empty())
    }

    /// What follows the `#` in `$type`; empty for the frames of other methods.
    pub fn kind(&self) -> &str {
        self.r#type.strip_prefix(TYPE_PREFIX).unwrap_or_default()
    }
}

/// The `requestId` of a frame that is otherwise unreadable.
pub fn salvage_request_id(text: &str) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Addressed {
        request_id: String,
    }
    serde_json::from_str::<Addressed>(text).ok().map(|frame| frame.request_id)
}

fn null_is_a_value<'de, D: Deserializer<'de>>(input: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl std::ops::Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A header's value: a string or a list of strings. Other types hold no values.
#[derive(Deserialize)]
pub struct HeaderValues<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> HeaderValues<'a> {
    pub fn iter(&self) -> impl Iterator<Item = Text<'a>> + use<'a> {
        let json = self.0.get();
        let (one, several) = if json.starts_with('[') {
            (None, serde_json::from_str(json).map(|Items::<&RawValue>(items)| items).unwrap_or_default())
        } else {
            (Some(self.0), Vec::new())
        };
        one.into_iter().chain(several).filter_map(|value| serde_json::from_str(value.get()).ok())
    }
}

const MAX_ALIAS_LEN: usize = 16 * 1024;

/// How many members or items are kept. Parsed, a tiny one takes ten times the room of its text.
pub const MAX_ITEMS: usize = 1024;

/// An object's first members, in their order.
pub struct Members<'a, V>(pub Vec<(Text<'a>, V)>);

impl<'de: 'a, 'a, V: Deserialize<'de>> Deserialize<'de> for Members<'a, V> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Collect(PhantomData::<Self>))
    }
}

/// A list's first items.
struct Items<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Items<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Collect(PhantomData::<Self>))
    }
}

struct Collect<T>(PhantomData<T>);

impl<'de: 'a, 'a, V: Deserialize<'de>> Visitor<'de> for Collect<Members<'a, V>> {
    type Value = Members<'a, V>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        first_items(|| map.next_entry()).map(Members)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Collect<Items<T>> {
    type Value = Items<T>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        first_items(|| list.next_element()).map(Items)
    }
}

fn first_items<T, E>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    let mut items = Vec::new();
    while let Some(item) = next()? {
        if items.len() < MAX_ITEMS {
            items.push(item);
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_text_is_read_back_as_it_was_written(piece in "(?s).{0,40}", repeats in 0..2000usize) {
            let text = piece.repeat(repeats);
            let mut writer = Writer::new("request", 0);
            let before = writer.name("rawBody").0.len();
            prop_assert_eq!(writer.string(&text).0.len() - before, escaped_len(&text));
            let written = String::from_utf8(writer.finish()).unwrap();
            let frame = Frame::parse(&written).unwrap();
            prop_assert_eq!(frame.kind(), "request");
            prop_assert_eq!(&*frame.raw_body.unwrap(), text);
        }
    }
}
