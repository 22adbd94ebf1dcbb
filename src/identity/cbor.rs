//! JSON as DAG-CBOR, in the two readings that the market hashes.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use ipld_core::cid::Cid;
use ipld_core::cid::multihash::Multihash;
use serde::ser::{Error, Serialize, Serializer};
use serde_json::{Map, Number, Value};

use super::BASE64;

const DAG_CBOR: u64 = 0x71;
const SHA2_256: u64 = 0x12;
const MAX_SAFE_INTEGER: f64 = 9_007_199_254_740_991.0;

/// JSON that has no agreed encoding.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct NotEncodable(String);

/// A record's CID, as in a strongRef: over the AT Protocol's data model, with real bytes and links.
pub fn record_cid(record: &Value) -> Result<Cid, NotEncodable> {
    if record.is_object() { cid_of(&Model(record)) } else { Err(NotEncodable("a record is a JSON object".into())) }
}

pub(super) fn cid_of(value: &impl Serialize) -> Result<Cid, NotEncodable> {
    let bytes = serde_ipld_dagcbor::to_vec(value).map_err(|error| {
        // The CBOR encoder drops the reason of a nested value's error, and the JSON one keeps it.
        NotEncodable(
            serde_json::to_writer(std::io::sink(), value).map_or_else(|it| it.to_string(), |()| error.to_string()),
        )
    })?;
    let hash = Multihash::wrap(SHA2_256, digest(&SHA256, &bytes).as_ref()).expect("32 bytes fit a multihash");
    Ok(Cid::new_v1(DAG_CBOR, hash))
}

/// JSON as it is written: `$bytes` and `$link` are maps that hold text.
pub(super) struct Plain<'a>(pub &'a Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Number(number) => integer(number, output),
            Value::Array(items) => output.collect_seq(items.iter().map(Plain)),
            Value::Object(members) => output.collect_map(members.iter().map(|(name, value)| (name, Plain(value)))),
            other => other.serialize(output),
        }
    }
}

struct Model<'a>(&'a Value);

impl Serialize for Model<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => output.collect_seq(items.iter().map(Model)),
            Value::Object(members) if members.contains_key("$bytes") => {
                let bytes = sole_text(members).and_then(|text| BASE64.decode(text).ok());
                output.serialize_bytes(&bytes.ok_or_else(|| Error::custom("$bytes must stand alone, and be base64"))?)
            }
            Value::Object(members) if members.contains_key("$link") => {
                let link =
                    sole_text(members).filter(|text| text.len() <= 128).and_then(|text| text.parse::<Cid>().ok());
                link.ok_or_else(|| Error::custom("$link must stand alone, and be a CID"))?.serialize(output)
            }
            Value::Object(members) => {
                check_type(self.0).map_err(Error::custom)?;
                output.collect_map(members.iter().map(|(name, value)| (name, Model(value))))
            }
            other => Plain(other).serialize(output),
        }
    }
}

/// The market's programs read numbers as doubles, so `1.0` is 1, and they disagree on anything that is not exact.
fn integer<S: Serializer>(number: &Number, output: S) -> Result<S::Ok, S::Error> {
    match number.as_f64().filter(|number| number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER) {
        Some(number) => output.serialize_i64(number as i64),
        None => Err(Error::custom(format!("{number} is not an integer within ±(2^53 − 1)"))),
    }
}

fn sole_text(members: &Map<String, Value>) -> Option<&str> {
    members.values().next().filter(|_| members.len() == 1)?.as_str()
}

fn check_type(object: &Value) -> Result<(), &'static str> {
    let is_blob = || object["ref"].get("$link").is_some() && object["mimeType"].is_string() && object["size"].is_u64();
    match object.get("$type").map(Value::as_str) {
        Some(None | Some("")) => Err("$type must be text, and not empty"),
        Some(Some("blob")) if !is_blob() => Err("a blob needs ref, mimeType and size"),
        _ => Ok(()),
    }
}
