//! The frames of the event channel.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// The name of a kind of event, such as `vm.load`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct EventName(Box<str>);

/// Text that cannot name an event.
#[derive(Debug, thiserror::Error)]
#[error("an event's name has 1 to 128 characters from A-Z a-z 0-9 . _ : / -")]
pub struct BadEventName;

impl std::str::FromStr for EventName {
    type Err = BadEventName;

    fn from_str(text: &str) -> Result<Self, BadEventName> {
        let is_name = (1..=128).contains(&text.len())
            && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._:/-".contains(&it));
        if is_name { Ok(Self(text.into())) } else { Err(BadEventName) }
    }
}

impl EventName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Any frame. What the peer chooses freely stays text until it has been measured.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frame<'a> {
    #[serde(borrow)]
    pub r#type: Cow<'a, str>,
    pub token: Option<String>,
    #[serde(default)]
    pub publish: bool,
    pub repo: Option<String>,
    pub publisher: Option<String>,
    pub event: Option<String>,
    #[serde(borrow)]
    pub guard: Option<&'a RawValue>,
    pub data: Option<&'a RawValue>,
    pub filter: Option<&'a RawValue>,
    pub tag: Option<&'a RawValue>,
    #[serde(default)]
    pub first_shot: bool,
    pub of: Option<String>,
    pub message: Option<String>,
    pub run: Option<String>,
    #[serde(default)]
    pub seq: u64,
    pub max_frame: Option<usize>,
}

/// The members of a subscription that mean nothing.
pub fn unknown_members(frame: &str) -> Vec<String> {
    let members: BTreeMap<String, IgnoredAny> = serde_json::from_str(frame).unwrap_or_default();
    members
        .into_keys()
        .filter(|name| !["type", "publisher", "event", "filter", "tag", "firstShot"].contains(&name.as_str()))
        .collect()
}

/// A frame for a log line: the value of anything named like a secret is masked, at any depth.
pub fn masked(frame: &str) -> String {
    fn is_secret(name: &str) -> bool {
        let name = name.to_ascii_lowercase().replace(['_', '-'], "");
        ["passw", "token", "secret", "jwt", "apikey", "privatekey", "auth", "cookie"]
            .iter()
            .any(|part| name.contains(part))
    }
    fn mask(value: &mut Value) {
        match value {
            Value::Object(members) => {
                members.iter_mut().for_each(|(name, it)| if is_secret(name) { *it = "***".into() } else { mask(it) })
            }
            Value::Array(items) => items.iter_mut().for_each(mask),
            Value::String(text) => {
                let hide = |word: &str| match word.split_once('=') {
                    Some((name, _)) if is_secret(name) => format!("{name}=***"),
                    _ => word.to_owned(),
                };
                *text = text.split([' ', '&']).map(hide).collect::<Vec<_>>().join(" ");
            }
            _ => {}
        }
    }
    // What cannot be parsed cannot be masked, and parsing much would cost more than a log line is worth.
    let parsed = Some(frame).filter(|frame| frame.len() <= 4096).and_then(|frame| serde_json::from_str(frame).ok());
    parsed.map_or_else(
        || format!("({} bytes)", frame.len()),
        |mut value| {
            mask(&mut value);
            value.to_string()
        },
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_are_masked_by_name_at_any_depth() {
        let frame = r#"{"a":[{"API_Key":{"x":1}}],"command":"help my-token=abc x=1","Password":7}"#;
        assert_eq!(
            super::masked(frame),
            r#"{"Password":"***","a":[{"API_Key":"***"}],"command":"help my-token=*** x=1"}"#
        );
        assert_eq!(super::masked("token=abc"), "(9 bytes)");
    }
}
