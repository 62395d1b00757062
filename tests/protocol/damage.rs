//! Damaged packets, from clients and from a backend, never stop the gateway or make it say something damaged.

use hickory_proto::rr::rdata::opt::{ClientSubnet, EdnsOption};
use hickory_proto::rr::rdata::{CNAME, SRV};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// Changes a few bytes after the first `kept`, favouring values that mean something to a parser.
fn damaged(message: &Message, kept: usize, random: &mut StdRng) -> Vec<u8> {
    let mut bytes = message.to_vec().unwrap();
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(kept..bytes.len());
        bytes[at] =
            [0, 1, 0x0c, 0x29, 0x3f, 0x40, 0xc0, 0xff, random.random()][random.random_range(0..9)];
    }
    if random.random_bool(0.1) {
        bytes.truncate(random.random_range(kept..bytes.len()));
    }
    bytes
}

#[test]
fn each_damaged_query_gets_one_well_formed_reply() {
    on_each_transport(|transport| {
        let (gateway, [backend]) =
            Gateway::with_backends("client_subnet = true\ndeadline = '500ms'");
        backend.script(|request| request.reply(ResponseCode::NoError));
        let mut original = query("near.query.consul", RecordType::A);
        let subnet = ClientSubnet::new([10, 1, 0, 0].into(), 24, 0);
        original
            .edns
            .as_mut()
            .unwrap()
            .options_mut()
            .insert(EdnsOption::Subnet(subnet));

        let mut random = StdRng::seed_from_u64(transport as u64);
        let mut connection = gateway.client(transport).connect().unwrap();
        for id in 0..2000 {
            original.metadata.id = id;
            let packet = damaged(&original, 3, &mut random);
            if packet.len() >= 12 {
                connection.send_bytes(&packet).unwrap();
                let reply = connection
                    .receive()
                    .unwrap_or_else(|error| panic!("{error}, for {packet:02x?}"));
                assert_eq!(reply.id, id, "{packet:02x?}");
            }
        }
    });
}

#[test]
fn damaged_replies_never_leave_a_client_without_one() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("min_ttl = '60s'");
        let mut random = StdRng::seed_from_u64(transport as u64);
        backend.script(move |request| {
            let mut reply = request.answer([
                record(
                    &request.name,
                    30,
                    RData::CNAME(CNAME(name("n.node.consul"))),
                ),
                a_record("n.node.consul", 30, address_of("one")),
                a_record("n.node.consul", 30, address_of("two")),
            ]);
            reply.add_authority(soa_record("consul", 30));
            reply.add_additional(record(
                &request.name,
                30,
                RData::SRV(SRV::new(1, 1, 80, name("n.node.consul"))),
            ));
            Response::packets([damaged(&reply, 2, &mut random), reply.to_vec().unwrap()])
        });
        // The second time, the answer comes from the cache and is edited in place.
        for qname in (0..1000).map(|index| format!("n{}.service.consul", index / 2)) {
            let query = query(&qname, RecordType::A);
            let mut connection = gateway.client(transport).connect().unwrap();
            connection.send(&query).unwrap();
            // The data of a record is relayed unread, so only the header is sure to decode.
            assert_eq!(
                connection.receive_bytes().unwrap()[..2],
                query.id.to_be_bytes()
            );
        }
    });
}
