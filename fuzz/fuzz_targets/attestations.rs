#![no_main]
use keyrelay::fuzzing::ATTESTATIONS as TARGET;
libfuzzer_sys::fuzz_target!(init: TARGET.seed(), |input: &[u8]| TARGET.run(input));
