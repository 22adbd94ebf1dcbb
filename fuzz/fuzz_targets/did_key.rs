#![no_main]
use keyrelay::fuzzing::DID_KEY as TARGET;
libfuzzer_sys::fuzz_target!(init: TARGET.seed(), |input: &[u8]| TARGET.run(input));
