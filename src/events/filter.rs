//! Filters, and an index in which those that do not match cost a publish nothing.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde_json::Value;
use serde_json::value::RawValue;

pub const MAX_MEMBERS: usize = 16;

/// An object's members, each as text that is equal if the members are.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Members(BTreeSet<Box<str>>);

impl Members {
    /// Nothing unless `json` is an object.
    pub fn parse(json: &str) -> Option<Self> {
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
        let as_text = |(name, raw): (String, &RawValue)| {
            // Half a surrogate pair, or a vast number, is JSON that no `Value` holds.
            let value = serde_json::from_str(raw.get()).map(|mut value| {
                level_numbers(&mut value);
                value.to_string()
            });
            format!("{}:{}", Value::String(name), value.as_deref().unwrap_or(raw.get())).into()
        };
        Some(Self(object.into_iter().map(as_text).collect()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }
}

/// Makes `1.0` equal to `1`.
fn level_numbers(value: &mut Value) {
    match value {
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 9e15) {
                *value = (whole as i64).into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(level_numbers),
        Value::Object(members) => members.values_mut().for_each(level_numbers),
        _ => {}
    }
}

/// A tree in which each filter is the path of its sorted members. An event walks only the branches that it has.
pub struct Index<T> {
    here: HashMap<u64, T>,
    branches: HashMap<Box<str>, Index<T>>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { here: HashMap::default(), branches: HashMap::default() }
    }
}

impl<T> Index<T> {
    pub fn is_empty(&self) -> bool {
        self.here.is_empty() && self.branches.is_empty()
    }

    pub fn has_filters(&self) -> bool {
        !self.branches.is_empty()
    }

    pub fn insert(&mut self, filter: &Members, id: u64, item: T) {
        filter
            .0
            .iter()
            .fold(self, |node, member| node.branches.entry(member.clone()).or_default())
            .here
            .insert(id, item);
    }

    pub fn remove(&mut self, filter: &Members, id: u64) {
        self.remove_along(filter.0.iter(), id);
    }

    fn remove_along<'a>(&mut self, mut path: impl Iterator<Item = &'a Box<str>>, id: u64) {
        let Some(member) = path.next() else { return drop(self.here.remove(&id)) };
        if let Some(branch) = self.branches.get_mut(member) {
            branch.remove_along(path, id);
            if branch.is_empty() {
                self.branches.remove(member);
            }
        }
    }

    pub fn retain(&mut self, keep: &mut impl FnMut(&T) -> bool) {
        self.here.retain(|_, item| keep(item));
        self.branches.retain(|_, branch| {
            branch.retain(keep);
            !branch.is_empty()
        });
    }

    /// Visits each item whose filter lies within `data`.
    pub fn matching(&self, data: &Members, visit: &mut impl FnMut(&T)) {
        self.here.values().for_each(&mut *visit);
        if self.branches.len() <= data.len() {
            let branches = self.branches.iter().filter(|(member, _)| data.0.contains(*member));
            branches.for_each(|(_, branch)| branch.matching(data, visit));
        } else {
            data.0
                .iter()
                .filter_map(|member| self.branches.get(member))
                .for_each(|branch| branch.matching(data, visit));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn members() -> impl Strategy<Value = Members> {
        prop::collection::btree_map("[a-d]", 0..2u8, 0..4)
            .prop_map(|it| Members::parse(&serde_json::json!(it).to_string()).unwrap())
    }

    proptest! {
        #[test]
        fn the_index_finds_what_a_scan_does_and_empties_again(filters in prop::collection::vec(members(), 0..30), data in members()) {
            let (mut index, mut found) = (Index::default(), BTreeSet::new());
            filters.iter().zip(0..).for_each(|(filter, id)| index.insert(filter, id, id));
            index.matching(&data, &mut |&id| assert!(found.insert(id)));
            prop_assert_eq!(found, filters.iter().zip(0..).filter(|(filter, _)| filter.is_within(&data)).map(|(_, id)| id).collect());
            filters.iter().zip(0..).for_each(|(filter, id)| index.remove(filter, id));
            prop_assert!(index.is_empty());
        }
    }

    #[test]
    fn equal_values_match_however_they_are_written() {
        assert_eq!(
            Members::parse(r#"{"a": {"y": [1.0], "x": "\u0041"}}"#),
            Members::parse(r#"{"a":{"x":"A","y":[1]}}"#)
        );
        assert_ne!(Members::parse(r#"{"a": 1}"#), Members::parse(r#"{"a": "1"}"#));
    }
}
