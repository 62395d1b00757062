//! The parsers for names and backends in the configuration: what they accept, they print and accept again.
#![no_main]

use dnsgate::{config::BackendSpec, policy::DomainName};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(name) = text.parse::<DomainName>() {
        assert_eq!(name.to_string().parse(), Ok(name));
    }
    if let Ok(backend) = text.parse::<BackendSpec>() {
        assert_eq!(backend.to_string().parse(), Ok(backend));
    }
});
