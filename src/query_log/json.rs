//! A query as one line of JSON: the same object that `dnsgate tail --json` prints.
//!
//! The line is put together from pieces, because making a `QueryRecord` allocates nine strings for each query. A
//! property test holds the two equal.

use std::{
    hash::Hash,
    io::Write,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use serde::Serialize;

use crate::{
    engine::QueryEvent,
    text::{name_text, rcode_text, type_text},
    wire,
};

/// More than the types, rcodes or backends of real traffic. Clients choose the type, so there must be a bound.
const MAX_REMEMBERED: usize = 256;

#[derive(Default)]
pub struct LineEncoder {
    seconds: Remembered<u64>,
    types: Remembered<u16>,
    rcodes: Remembered<u16>,
    backends: Remembered<Option<SocketAddr>>,
}

impl LineEncoder {
    pub fn write(
        &mut self,
        event: QueryEvent<'_>,
        service: Option<&[u8]>,
        time: SystemTime,
        out: &mut Vec<u8>,
    ) {
        let QueryEvent {
            query, name, zone, ..
        } = event;
        out.extend_from_slice(br#"{"time":""#);
        self.write_time(time, out);
        out.extend_from_slice(br#"","client":""#);
        write_address(query.client, out);
        out.extend_from_slice(br#"","transport":""#);
        out.extend_from_slice(query.transport.as_str().as_bytes());
        if name.is_empty() {
            out.extend_from_slice(br#"","name":null,"type":null"#);
        } else {
            out.extend_from_slice(br#"","name":"#);
            write_name(wire::labels(name), out);
            out.extend_from_slice(br#","type":"#);
            self.types.write(query.qtype, out, |out| {
                write_value(&type_text(query.qtype), out)
            });
        }
        out.extend_from_slice(br#","zone":"#);
        match zone {
            "" => out.extend_from_slice(b"null"),
            zone => write_value(&zone, out),
        }
        out.extend_from_slice(br#","service":"#);
        match service {
            Some(label) => write_name([label].into_iter(), out),
            None => out.extend_from_slice(b"null"),
        }
        out.extend_from_slice(br#","rcode":"#);
        self.rcodes.write(query.rcode, out, |out| {
            write_value(&rcode_text(query.rcode), out)
        });
        out.extend_from_slice(br#","answers":"#);
        write_value(&query.answers, out);
        out.extend_from_slice(br#","truncated":"#);
        write_value(&query.truncated, out);
        out.extend_from_slice(br#","outcome":""#);
        out.extend_from_slice(query.outcome.as_str().as_bytes());
        out.extend_from_slice(br#"","backend":"#);
        self.backends
            .write(query.backend, out, |out| write_value(&query.backend, out));
        out.extend_from_slice(br#","seconds":"#);
        write_value(&query.latency.as_secs_f64(), out);
        out.extend_from_slice(b"}\n");
    }

    fn write_time(&mut self, time: SystemTime, out: &mut Vec<u8>) {
        let since_epoch = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let (seconds, millis) = (since_epoch.as_secs(), since_epoch.subsec_millis());
        self.seconds.write(seconds, out, |out| {
            let text = humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
            );
            out.extend_from_slice(text.to_string().trim_end_matches('Z').as_bytes());
        });
        let digit = |place: u32| b'0' + (millis / place % 10) as u8;
        out.extend_from_slice(&[b'.', digit(100), digit(10), digit(1), b'Z']);
    }
}

/// Keeps the text of values that recur, so that each is formatted once.
#[derive(Default)]
struct Remembered<K>(HashMap<K, Vec<u8>>);

impl<K: Hash + Eq> Remembered<K> {
    fn write(&mut self, key: K, out: &mut Vec<u8>, format: impl FnOnce(&mut Vec<u8>)) {
        if let Some(text) = self.0.get(&key) {
            return out.extend_from_slice(text);
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let start = out.len();
        format(out);
        self.0.insert(key, out[start..].to_vec());
    }
}

fn write_value(value: &impl Serialize, out: &mut Vec<u8>) {
    // Writing a string or a number to memory cannot fail.
    let _ = serde_json::to_writer(out, value);
}

fn write_address(address: SocketAddr, out: &mut Vec<u8>) {
    let SocketAddr::V4(address) = address else {
        let _ = write!(out, "{address}");
        return;
    };
    for (octet, separator) in address.ip().octets().into_iter().zip(*b"...:") {
        write_value(&octet, out);
        out.push(separator);
    }
    write_value(&address.port(), out);
}

/// Writes a name as a JSON string. A name of plain labels is copied, with no allocation.
fn write_name<'a>(labels: impl Iterator<Item = &'a [u8]> + Clone, out: &mut Vec<u8>) {
    let is_plain = |&byte: &u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let start = out.len();
    let mut separator = b'"';
    for label in labels.clone() {
        if !label.iter().all(is_plain) {
            out.truncate(start);
            break;
        }
        out.push(separator);
        out.extend_from_slice(label);
        separator = b'.';
    }
    // Nothing was written for the root, or for a name that needs escapes.
    if out.len() == start {
        return write_value(&name_text(labels), out);
    }
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{
        admin::socket::QueryRecord, config::Config, control::worker_policy, engine::EndedQuery,
        observe::services::ServiceReader,
    };

    fn name() -> impl Strategy<Value = Vec<u8>> {
        let label = prop_oneof![3 => "[a-zA-Z0-9_-]{1,9}".prop_map(String::into_bytes), 1 => vec(any::<u8>(), 1..9)];
        let in_wire_form = |labels: Vec<Vec<u8>>| {
            labels
                .into_iter()
                .flat_map(|label| [vec![label.len() as u8], label])
                .flatten()
                .chain([0])
                .collect()
        };
        prop_oneof![9 => vec(label, 0..4).prop_map(in_wire_form), 1 => Just(Vec::new())]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_line_is_what_tail_prints(
            name in name(),
            zone in prop_oneof![Just(""), Just("."), Just("dc1.consul")],
            service in proptest::option::of(vec(prop_oneof![9 => b'a'..=b'z', 1 => any::<u8>()], 1..9)),
            client: SocketAddr,
            backend: Option<SocketAddr>,
            (qtype, rcode, answers, truncated) in (0..300_u16, 0..20_u16, any::<u16>(), any::<bool>()),
            (millis, micros) in (0..1_u64 << 42, 0..1_u64 << 24),
        ) {
            let latency = Duration::from_micros(micros);
            let query = EndedQuery { client, backend, qtype, rcode, answers, truncated, latency, ..EndedQuery::example() };
            let event = QueryEvent { query: &query, name: &name, zone, reply: &[] };
            let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
            let (mut encoder, mut lines) = (LineEncoder::default(), Vec::new());
            (0..2).for_each(|_| encoder.write(event, service.as_deref(), time, &mut lines));
            let expected = serde_json::to_string(&QueryRecord::new(event, service.as_deref(), time)).unwrap() + "\n";
            prop_assert_eq!(String::from_utf8(lines).unwrap(), expected.repeat(2));
        }
    }

    #[test]
    fn an_ordinary_query_allocates_nothing() {
        let (query, time) = (EndedQuery::example(), SystemTime::now());
        let event = QueryEvent {
            query: &query,
            name: b"\x03web\x07service\x06consul\0",
            zone: "consul",
            reply: &[],
        };
        let (mut encoder, mut lines) = (LineEncoder::default(), Vec::with_capacity(1000));
        let policy = worker_policy::build(&Config::default(), &[]);
        let (_sender, policies) = tokio::sync::watch::channel(policy.into());
        let mut reader = ServiceReader::new(policies);
        let mut write = || {
            encoder.write(
                event,
                reader.service(event.name).as_deref(),
                time,
                &mut lines,
            )
        };
        write();
        assert_eq!(allocation_counter::measure(write).count_total, 0);
        assert!(String::from_utf8_lossy(&lines).contains(r#""service":"web""#));
    }
}
