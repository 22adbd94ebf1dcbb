//! Harnesses for the parsers, each kept beside its parser. `fuzz/` runs them under libFuzzer, and a test here runs
//! them on seeded mutations of their examples.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a harness fails by panicking")]

use std::path::PathBuf;
use std::sync::LazyLock;

pub use crate::events::fuzzing::EVENTS;
pub use crate::identity::fuzzing::{ATTESTATIONS, DID_KEY, KEY_FILES, TOKENS};
use crate::identity::{Curve, SecretKey};
pub use crate::link::json::fuzzing::LINK_FRAMES;
pub use crate::relay::fuzzing::{HOST_NAMES, REGISTRATIONS};

/// Fixed, so that a saved input means the same in every run.
pub(crate) static KEYS: LazyLock<[SecretKey; 2]> =
    LazyLock::new(|| [Curve::Secp256k1, Curve::P256].map(|curve| SecretKey::from_bytes(curve, &[7; 32]).unwrap()));

/// One family of parsers.
pub struct Target {
    /// Inputs that are accepted.
    pub(crate) examples: fn() -> Vec<String>,
    /// Whether the input is accepted. It panics if an invariant does not hold.
    pub(crate) check: fn(&[u8]) -> bool,
}

impl Target {
    /// Checks one input.
    pub fn run(&self, input: &[u8]) {
        (self.check)(input);
    }

    /// Writes the examples into the corpus, which is the first folder on libFuzzer's command line.
    pub fn seed(&self) {
        let Some(corpus) = std::env::args_os().skip(1).map(PathBuf::from).find(|path| path.is_dir()) else { return };
        for (index, example) in (self.examples)().iter().enumerate() {
            std::fs::write(corpus.join(format!("example-{index}")), example).unwrap();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    const CASES: u32 = 400;
    const SYNTAX: &[u8] = b"\"\\{}[],:.-/%&=#?+ \t\r\n\0\xff09aZ";

    /// An example in which a few short spans are replaced by nothing, by a byte or by a part of another.
    fn mutants(examples: Vec<String>) -> impl Strategy<Value = Vec<u8>> {
        let part = (select(examples.clone()), any::<Index>(), 0..40usize)
            .prop_map(|(text, at, len)| text.bytes().skip(at.index(text.len())).take(len).collect());
        let byte = prop_oneof![select(SYNTAX), any::<u8>()].prop_map(|byte| vec![byte]);
        let edit = (any::<Index>(), 0..4usize, prop_oneof![1 => Just(vec![]), 3 => byte, 1 => part]);
        (select(examples), prop::collection::vec(edit, 1..4)).prop_map(|(example, edits)| {
            let mut bytes = example.into_bytes();
            for (at, len, new) in edits {
                let start = at.index(bytes.len() + 1);
                bytes.splice(start..bytes.len().min(start + len), new);
            }
            bytes
        })
    }

    fn holds(target: &Target) {
        let examples = (target.examples)();
        examples.iter().for_each(|example| assert!((target.check)(example.as_bytes()), "refused: {example}"));
        let (rng_seed, refused) = (RngSeed::Fixed(1), Cell::new(0));
        let config = ProptestConfig { cases: CASES, rng_seed, failure_persistence: None, ..Default::default() };
        let outcome = TestRunner::new(config).run(&mutants(examples).prop_map(bytes::Bytes::from), |input| {
            refused.set(refused.get() + u32::from(!(target.check)(&input)));
            Ok(())
        });
        outcome.unwrap();
        assert!((1..CASES).contains(&refused.get()), "every mutant had the same verdict");
    }

    macro_rules! properties {
        ($($name:ident: $target:ident,)*) => {
            $(
                #[test]
                fn $name() {
                    holds(&$target);
                }
            )*
        };
    }

    properties! {
        only_a_signed_token_in_date_for_its_method_passes: TOKENS,
        an_identifier_has_one_spelling: DID_KEY,
        only_a_signed_nonce_admits_and_an_offer_keeps_no_candidate: REGISTRATIONS,
        link_frames_survive_a_round_trip: LINK_FRAMES,
        no_spelling_of_a_name_or_path_changes_where_it_leads: HOST_NAMES,
        a_watcher_gets_whole_frames_of_matching_events_only: EVENTS,
        only_what_was_signed_is_attested: ATTESTATIONS,
        a_key_file_gives_one_key_however_it_is_saved: KEY_FILES,
    }
}
