//! Queries that must never reach a backend.

use std::io::ErrorKind;

use hickory_proto::op::{MessageType, OpCode};
use hickory_proto::rr::DNSClass;
use hickory_proto::rr::rdata::opt::EdnsCode;

use crate::support::*;

const WEB: &str = "web.service.consul";

fn web_query(edit: impl FnOnce(&mut Message)) -> Message {
    let mut message = query(WEB, RecordType::A);
    edit(&mut message);
    message
}

fn web_bytes(edit: impl FnOnce(&mut Message)) -> Vec<u8> {
    web_query(edit).to_vec().unwrap()
}

/// Sends each packet over each transport, and checks that the gateway itself answers with `rcode`.
fn assert_rejected(rcode: ResponseCode, packets: &[(&str, Vec<u8>)]) -> Vec<Reply> {
    let (gateway, [backend]) = Gateway::with_backends("");
    let mut replies = Vec::new();
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        for (what, packet) in packets {
            let reply = client
                .send_bytes(packet)
                .unwrap_or_else(|error| panic!("{what}, {client:?}: {error}"));
            // BADVERS shares its number with BADSIG, so compare numbers.
            assert_eq!(
                u16::from(reply.rcode()),
                u16::from(rcode),
                "{what}: {reply:?}"
            );
            assert_eq!(reply.bytes[..2], packet[..2], "the id, for {what}");
            assert_eq!(
                reply.bytes[2] & 0x78,
                packet[2] & 0x78,
                "the opcode, for {what}"
            );
            assert_eq!(reply.message_type, MessageType::Response, "{what}");
            assert!(reply.answers.is_empty(), "{what}: {reply:?}");
            replies.push(reply);
        }
    }
    assert_eq!(backend.queries(), 0);
    gateway.udp().assert_resolves(WEB);
    replies
}

#[test]
fn runts_and_replies_get_silence() {
    let (gateway, [backend]) = Gateway::with_backends("");
    let whole = web_bytes(|_| {});
    let reply = web_bytes(|message| message.metadata.message_type = MessageType::Response);
    let broken_reply = reply[..14].to_vec();
    for transport in TRANSPORTS {
        for packet in [
            &whole[..0],
            &whole[..1],
            &whole[..11],
            &reply,
            &broken_reply,
        ] {
            // A forwarded query takes longer than any rejection, so its answer must come first.
            let mut connection = gateway.client(transport).connect().unwrap();
            connection.send_bytes(packet).unwrap();
            let sent = connection.send(&query("after.service.consul", RecordType::A));
            match sent.and_then(|()| connection.receive()) {
                Ok(first) => assert_eq!(
                    first.addresses(),
                    [address_of("after.service.consul")],
                    "{first:?}"
                ),
                Err(error) => {
                    let closed = [
                        ErrorKind::UnexpectedEof,
                        ErrorKind::ConnectionReset,
                        ErrorKind::BrokenPipe,
                    ];
                    assert!(
                        transport == Transport::Tcp && closed.contains(&error.kind()),
                        "{error}"
                    );
                }
            }
        }
    }
    assert!(backend.requests().iter().all(|request| request.name != WEB));
}

#[test]
fn malformed_queries_get_a_well_formed_formerr() {
    let plain = web_bytes(|message| message.edns = None);
    let with_opt = web_bytes(|_| {});
    let opt = &with_opt[plain.len()..];
    let mut two_opts = [&with_opt, opt].concat();
    two_opts[11] = 2;
    let question = |name: &[u8]| [&plain[..12], name, &[0, 1, 0, 1]].concat();
    let long_name = [
        [&[63][..], &[b'a'; 63]].concat().repeat(4),
        b"\x06consul\0".to_vec(),
    ]
    .concat();

    assert_rejected(
        ResponseCode::FormErr,
        &[
            ("no question", web_bytes(|message| message.queries.clear())),
            (
                "two questions",
                web_bytes(|message| message.queries.push(message.queries[0].clone())),
            ),
            ("a pointer to itself", question(&[0xc0, 12])),
            ("a loop through a label", question(&[1, b'a', 0xc0, 12])),
            ("two OPT records", two_opts),
            ("a name over 255 bytes", question(&long_name)),
            ("half a question", plain[..20].to_vec()),
            (
                "half an OPT record",
                with_opt[..with_opt.len() - 4].to_vec(),
            ),
        ],
    );
}

#[test]
fn other_opcodes_get_notimp() {
    let with = |opcode| web_bytes(|message| message.metadata.op_code = opcode);
    assert_rejected(
        ResponseCode::NotImp,
        &[
            ("UPDATE", with(OpCode::Update)),
            ("NOTIFY", with(OpCode::Notify)),
            ("opcode 9", with(OpCode::Unknown(9))),
        ],
    );
}

#[test]
fn edns_version_1_gets_badvers() {
    let packet = web_bytes(|message| _ = message.edns.as_mut().unwrap().set_version(1));
    for reply in assert_rejected(ResponseCode::BADVERS, &[("version 1", packet)]) {
        assert_eq!(reply.edns.as_ref().unwrap().version(), 0);
    }
}

#[test]
fn a_signed_query_is_told_that_its_key_is_unknown() {
    if !require(&["dig"]) {
        return;
    }
    let (gateway, [backend]) = Gateway::with_backends("");
    for option in ["+notcp", "+tcp", "+noedns"] {
        let printed = dig(
            &[],
            gateway.addr,
            &[option, "-y", "hmac-sha256:key.consul:c2VjcmV0", WEB],
        );
        assert!(
            printed.contains("status: NOTAUTH") && printed.contains("BADKEY"),
            "{printed}"
        );
        assert_eq!(
            printed.contains("TSIG and SIG(0) are not supported"),
            option != "+noedns",
            "{printed}"
        );
    }
    assert_eq!(backend.queries(), 0);
}

#[test]
fn the_hosts_own_link_local_addresses_are_allowed() {
    in_own_network(|| {
        for address in ["169.254.1.1/32", "fe80::53/64"] {
            run_ok(command(&[], "ip").args(["address", "add", address, "dev", "lo"]));
        }
        // With and without a stand-in for systemd-resolved, which keeps the gateway from the wildcard address.
        for _stub in [false, true]
            .into_iter()
            .map(|held| held.then(|| Backend::start_at(([127, 0, 0, 53], 53).into())))
        {
            let (_gateway, [_backend]) =
                Gateway::with_backends("[server]\nlisten = ['0.0.0.0:53', '[::]:53']");
            for server in ["169.254.1.1:53", "[fe80::53%1]:53"] {
                on_each_transport(|transport| {
                    Client::new(transport, server.parse().unwrap()).assert_resolves(WEB)
                });
            }
        }
    });
}

/// A refusal must be useless for amplifying a forged query.
fn assert_refused_briefly(client: Client, mut query: Message) {
    for edns in [query.edns.take(), None] {
        query.edns = edns;
        let reply = client.send(&query);
        assert_eq!(reply.rcode(), ResponseCode::Refused, "{reply:?}");
        assert_eq!(
            reply.extended_error().is_some(),
            query.edns.is_some(),
            "{reply:?}"
        );
        let extended_error = reply
            .edns
            .as_ref()
            .and_then(|edns| edns.option(EdnsCode::from(15)));
        let allowance = extended_error.map_or(0, |option| 4 + usize::from(option.len()));
        assert!(
            reply.bytes.len() <= query.to_vec().unwrap().len() + allowance,
            "{reply:?}"
        );
    }
}

#[test]
fn transfers_other_classes_and_foreign_names_are_refused() {
    let (gateway, [backend]) = Gateway::with_backends("");
    for transport in TRANSPORTS {
        for query in [
            query("consul", RecordType::AXFR),
            query("consul", RecordType::IXFR),
            web_query(|message| message.queries[0].query_class = DNSClass::CH),
            web_query(|message| message.queries[0].query_class = DNSClass::HS),
            query("example.test", RecordType::A),
            query("web.notconsul", RecordType::A),
            query("consul.example.test", RecordType::A),
            query(".", RecordType::NS),
        ] {
            assert_refused_briefly(gateway.client(transport), query);
        }
    }
    assert_eq!(backend.queries(), 0);
}

#[test]
fn a_client_outside_the_allow_list_is_refused_even_a_stored_answer() {
    let (inside, outside) = (Loopback::reserve(), Loopback::reserve());
    let (gateway, [backend]) =
        Gateway::with_backends(&format!("[server]\nallow = ['{}/32']", inside.ip));
    backend.script(|request| request.addresses(300, [address_of(&request.name)]));
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        client.source(inside.ip).assert_resolves(WEB);
        assert_refused_briefly(client.source(outside.ip), query(WEB, RecordType::A));
        assert_refused_briefly(
            client.source(outside.ip),
            query("new.service.consul", RecordType::A),
        );
    }
    assert!(backend.requests().iter().all(|request| request.name == WEB));
}
