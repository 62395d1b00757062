//! Valid messages, built with hickory-proto.

use hickory_proto::{
    op::{Edns, Message, OpCode, Query, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{A, AAAA, CNAME, MX, NS, NULL, SOA, SRV, TXT},
    },
};
use proptest::{collection::vec, prelude::*, sample::select};

/// Few labels, so that names often share a suffix and get compressed.
fn name() -> impl Strategy<Value = Name> {
    let labels: [&[u8]; 8] = [
        b"web",
        b"Web",
        b"service",
        b"DC1",
        b"consul",
        b"_tcp",
        b"a.b\0\xff\"",
        b"x",
    ];
    vec(select(labels.to_vec()), 1..5).prop_map(|labels| Name::from_labels(labels).unwrap())
}

fn data() -> impl Strategy<Value = RData> {
    prop_oneof![
        6 => any::<u32>().prop_map(|bits| RData::A(A(bits.into()))),
        2 => any::<u128>().prop_map(|bits| RData::AAAA(AAAA(bits.into()))),
        2 => (any::<u16>(), name()).prop_map(|(port, target)| RData::SRV(SRV::new(1, 1, port, target))),
        1 => name().prop_map(|target| RData::CNAME(CNAME(target))),
        1 => name().prop_map(|target| RData::NS(NS(target))),
        1 => name().prop_map(|target| RData::MX(MX::new(10, target))),
        1 => "[a-z]{1,40}".prop_map(|text| RData::TXT(TXT::try_new([text.into_bytes()].into_iter()).unwrap())),
        1 => (name(), name(), 0..300u32).prop_map(|(a, b, minimum)| RData::SOA(SOA::new(a, b, 1, 2, 3, 4, minimum))),
        1 => vec(any::<u8>(), 1..20).prop_map(|bytes| RData::Unknown { code: RecordType::Unknown(65_280), rdata: NULL::with(bytes) }),
    ]
}

pub fn query() -> impl Strategy<Value = Message> {
    let qtype = select(vec![
        RecordType::A,
        RecordType::SRV,
        RecordType::HTTPS,
        RecordType::Unknown(0x4141),
    ]);
    (
        name(),
        qtype,
        any::<(u16, bool, bool, Option<(u16, bool)>)>(),
    )
        .prop_map(|(name, qtype, (id, rd, cd, edns))| {
            let mut message = Message::query();
            message.metadata.id = id;
            message.metadata.recursion_desired = rd;
            message.metadata.checking_disabled = cd;
            message.add_query(Query::query(name, qtype));
            if let Some((size, dnssec_ok)) = edns {
                message
                    .edns
                    .insert(Edns::new())
                    .set_max_payload(size)
                    .set_dnssec_ok(dnssec_ok);
            }
            message
        })
}

/// A query, and a backend's reply to its lower-case form.
pub fn exchange() -> impl Strategy<Value = (Message, Message)> {
    let section = |most| {
        vec(
            (prop::option::weighted(0.2, name()), 0..300u32, data()),
            0..most,
        )
    };
    let rcode = select(vec![
        ResponseCode::NoError,
        ResponseCode::NoError,
        ResponseCode::NXDomain,
    ]);
    (
        query(),
        [section(50), section(3), section(8)],
        rcode,
        any::<bool>(),
    )
        .prop_map(|(query, sections, rcode, edns)| {
            let asked = query.queries[0].name().to_lowercase();
            let mut reply = Message::error_msg(7, OpCode::Query, rcode);
            reply.add_query(Query::query(asked.clone(), query.queries[0].query_type()));
            [reply.answers, reply.authorities, reply.additionals] = sections.map(|records| {
                let record = |(owner, ttl, data): (Option<Name>, _, _)| {
                    Record::from_rdata(owner.unwrap_or(asked.clone()), ttl, data)
                };
                records.into_iter().map(record).collect()
            });
            reply.edns = edns.then(Edns::new);
            (query, reply)
        })
}

/// An SRV query, and a reply shaped like Consul's: an address and a TXT record for each target, in the same order.
pub fn service() -> impl Strategy<Value = (Message, Message)> {
    (query(), vec(("[a-z]{0,12}", any::<u16>()), 1..30)).prop_map(|(mut query, instances)| {
        query.queries[0].set_query_type(RecordType::SRV);
        let asked = query.queries[0].name().to_lowercase();
        let mut reply = Message::response(7, OpCode::Query);
        reply.add_query(Query::query(asked.clone(), RecordType::SRV));
        for (number, (node, port)) in (0u32..).zip(instances) {
            let target = Name::from_ascii(format!("{node}{number}.node.dc1.consul.")).unwrap();
            let meta = TXT::try_new([b"rack=1".to_vec()].into_iter()).unwrap();
            reply.add_answer(Record::from_rdata(
                asked.clone(),
                5,
                RData::SRV(SRV::new(1, 1, port, target.clone())),
            ));
            reply.add_additional(Record::from_rdata(
                target.clone(),
                5,
                RData::A(A(number.into())),
            ));
            reply.add_additional(Record::from_rdata(target, 5, RData::TXT(meta)));
        }
        (query, reply)
    })
}
