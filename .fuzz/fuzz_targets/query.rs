#![no_main]

#[expect(dead_code, reason = "the other target uses the rest")]
#[path = "../../tests/wire/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|packet: &[u8]| exercise::query(packet));
