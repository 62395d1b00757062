//! Holds the in-place message editor to hickory-proto, and shows that no bytes can make it panic.

mod cases;
mod exercise;
mod messages;

use std::collections::BTreeSet;

use dnsgate::wire::{self, Edits, Opt, Query, Question, Subset, Trail, Ttl};
use hickory_proto::{
    op::{Message, MessageType},
    rr::{RData, Record},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

fn edits(limit: usize) -> Edits<'static> {
    Edits {
        limit,
        ttl: Ttl::Aged(0),
        rotation: 0,
        subset: None,
        opt: Opt::plain(1232),
    }
}

/// What the client gets when the backend answers `query` with `reply`.
fn relay(query: &Message, reply: &[u8], edits: &Edits<'_>) -> Message {
    let packet = query.to_vec().unwrap();
    let parsed = Query::parse(&packet).unwrap();
    assert_eq!(parsed.fault, None);
    assert!(wire::answers_question(reply, &Question::of(&parsed)));
    let (mut scratch, mut out) = (None, Vec::new());
    let answer = wire::scan(reply, &mut scratch).expect("hickory's encoding walks cleanly");
    wire::write_answer(&mut out, &parsed.request, parsed.question, answer, edits);
    assert!(out.len() <= edits.limit);
    let relayed = Message::from_vec(&out).expect("hickory can read the edited reply");
    assert_eq!(
        (relayed.metadata.id, relayed.metadata.message_type),
        (query.metadata.id, MessageType::Response)
    );
    assert!(relayed.queries[0].name().eq_case(query.queries[0].name()));
    assert_eq!(relayed.edns.is_some(), query.edns.is_some());
    relayed
}

/// Each record with its section and TTL, which `Record`'s own equality leaves out.
fn records(message: &Message) -> Vec<(usize, Record, u32)> {
    let sections = [&message.answers, &message.authorities, &message.additionals]
        .into_iter()
        .enumerate();
    sections
        .flat_map(|(section, records)| {
            records
                .iter()
                .map(move |record| (section, record.clone(), record.ttl))
        })
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_upstream_query_asks_what_the_client_asked(query in messages::query(), id: u16) {
        let packet = query.to_vec().unwrap();
        let mut out = Vec::new();
        Question::of(&Query::parse(&packet).unwrap()).write(&mut out, id, 4096, &Trail::default());
        let upstream = Message::from_vec(&out).unwrap();
        prop_assert_eq!(&upstream.queries, &query.queries);
        prop_assert!(upstream.queries[0].name().eq_case(&query.queries[0].name().to_lowercase()));
        prop_assert_eq!((upstream.metadata.id, upstream.max_payload()), (id, 4096));
        prop_assert_eq!(upstream.metadata.recursion_desired, query.metadata.recursion_desired);
        prop_assert_eq!(upstream.metadata.checking_disabled, query.metadata.checking_disabled);
        let dnssec_ok = |message: &Message| message.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok);
        prop_assert_eq!(dnssec_ok(&upstream), dnssec_ok(&query));
    }

    #[test]
    fn a_reply_is_whole_or_a_prefix_with_tc((query, reply) in messages::exchange(), limit in prop_oneof![512..1500usize, Just(65_535)]) {
        let relayed = relay(&query, &reply.to_vec().unwrap(), &edits(limit));
        let (got, sent) = (records(&relayed), records(&reply));
        prop_assert_eq!(&got[..], &sent[..got.len()]);
        prop_assert_eq!(relayed.metadata.truncation, got.len() < sent.len());
        prop_assert!(limit < 65_535 || got.len() == sent.len());
        prop_assert_eq!(relayed.metadata.response_code, reply.metadata.response_code);
    }

    #[test]
    fn ttls_count_down_or_are_replaced((query, reply) in messages::exchange(), seconds in 0..400u32, fixed: bool) {
        let ttl = if fixed { Ttl::Fixed(seconds) } else { Ttl::Aged(seconds) };
        let relayed = relay(&query, &reply.to_vec().unwrap(), &Edits { ttl, ..edits(65_535) });
        let mut expected = records(&reply);
        for (_, _, ttl) in &mut expected {
            *ttl = if fixed { seconds } else { ttl.saturating_sub(seconds) };
        }
        prop_assert_eq!(records(&relayed), expected);
    }

    #[test]
    fn rotation_only_reorders_records((query, reply) in prop_oneof![messages::exchange(), messages::service()], rotation: usize) {
        let relayed = relay(&query, &reply.to_vec().unwrap(), &Edits { rotation, ..edits(65_535) });
        let sorted = |message: &Message| {
            let mut lines: Vec<_> = records(message).iter().map(|(section, record, _)| format!("{section} {record}").to_lowercase()).collect();
            lines.sort();
            lines
        };
        prop_assert_eq!(sorted(&relayed), sorted(&reply));
        for (got, sent) in relayed.answers.iter().zip(&reply.answers) {
            prop_assert!(got == sent || matches!(sent.data, RData::A(_) | RData::AAAA(_) | RData::SRV(_)));
        }
    }

    #[test]
    fn service_records_rotate_with_their_addresses((query, reply) in messages::service(), rotation in 0..100usize, limit in prop_oneof![512..1500usize, Just(65_535)]) {
        let relayed = relay(&query, &reply.to_vec().unwrap(), &Edits { rotation, ..edits(limit) });
        let mut expected = reply.clone();
        let places = rotation % reply.answers.len();
        expected.answers.rotate_left(places);
        expected.additionals.rotate_left(2 * places);
        let (got, expected) = (records(&relayed), records(&expected));
        prop_assert_eq!(&got[..], &expected[..got.len()]);
        prop_assert_eq!(relayed.metadata.truncation, got.len() < expected.len());
    }

    #[test]
    fn a_subset_has_only_true_records_and_no_tc((query, reply) in messages::exchange(), rotation: usize) {
        prop_assume!(!reply.answers.is_empty());
        let relayed = relay(&query, &reply.to_vec().unwrap(), &Edits { rotation, subset: Some(Subset::For([10, 0, 0, 1].into())), ..edits(512) });
        prop_assert!(!relayed.metadata.truncation && !relayed.answers.is_empty());
        prop_assert!(relayed.all_sections().all(|record| reply.all_sections().any(|sent| sent == record)));
    }

    #[test]
    fn a_subset_does_not_depend_on_the_backends_order((query, reply) in messages::service(), client: [u8; 4], rotation: usize) {
        let mut reordered = reply.clone();
        reordered.answers.reverse();
        reordered.additionals.rotate_left(2);
        let [first, second] = [(reply, 0), (reordered, rotation)].map(|(reply, rotation)| {
            let edits = Edits { rotation, subset: Some(Subset::For(client.into())), ..edits(512) };
            relay(&query, &reply.to_vec().unwrap(), &edits).answers.iter().map(Record::to_string).collect::<BTreeSet<_>>()
        });
        prop_assert_eq!(first, second);
    }

    #[test]
    fn an_opt_before_other_records_is_removed((query, mut reply) in messages::exchange()) {
        reply.edns = None;
        let expected = records(&reply);
        reply.additionals.insert(0, Record::from(&hickory_proto::op::Edns::new()));
        prop_assert_eq!(records(&relay(&query, &reply.to_vec().unwrap(), &edits(65_535))), expected);
    }

    #[test]
    fn the_reuse_time_follows_the_lowest_ttl((_, reply) in messages::exchange()) {
        let (bytes, mut scratch) = (reply.to_vec().unwrap(), None);
        let minimums: Vec<u32> = reply.authorities.iter().filter_map(|record| match &record.data {
            RData::SOA(soa) => Some(soa.minimum),
            _ => None,
        }).collect();
        let negative = reply.answers.is_empty() || reply.metadata.response_code.low() != 0;
        let lowest = reply.all_sections().map(|record| record.ttl).chain(minimums.iter().copied()).min();
        let expected = if negative && minimums.is_empty() { 0 } else { lowest.unwrap() };
        prop_assert_eq!(wire::scan(&bytes, &mut scratch).unwrap().shape.ttl, expected);
    }

    #[test]
    fn a_joined_chain_has_both_answers((_, chain) in messages::exchange(), (_, target) in messages::exchange()) {
        let (first, second, mut a, mut b) = (chain.to_vec().unwrap(), target.to_vec().unwrap(), None, None);
        let first = wire::scan(&first, &mut a).unwrap();
        let parts = [first, wire::scan(&second, &mut b).unwrap()];
        let [cname, last] = parts.map(|answer| wire::Part { answer, ttl: Ttl::Aged(0), renaming: None });
        let joined = wire::Rewriter::default().join(first.question(), [cname].into_iter(), last).unwrap().to_message();
        let joined = Message::from_vec(&joined).unwrap();
        prop_assert_eq!(joined.answers, [chain.answers, target.answers].concat());
        prop_assert_eq!((joined.authorities, joined.additionals), (target.authorities, target.additionals));
        prop_assert_eq!(joined.metadata.response_code, target.metadata.response_code);
    }

    #[test]
    fn random_bytes_cause_no_panic(bytes in vec(any::<u8>(), 0..200)) {
        exercise::query(&bytes);
        exercise::reply(&bytes);
    }

    #[test]
    fn damaged_messages_cause_no_panic((query, reply) in prop_oneof![messages::exchange(), messages::service()], damage in vec(any::<(prop::sample::Index, u8)>(), 1..6), cut: prop::sample::Index) {
        for (message, exercise) in [(query, exercise::query as fn(&[u8])), (reply, exercise::reply)] {
            let mut bytes = message.to_vec().unwrap();
            for (position, byte) in &damage {
                *position.get_mut(&mut bytes) = *byte;
                exercise(&bytes);
            }
            exercise(&bytes[..cut.index(bytes.len())]);
        }
    }
}
