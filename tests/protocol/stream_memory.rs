//! What TCP clients can make the gateway hold.

use std::io::{Read, Write};
use std::time::Duration;

use crate::support::*;
use crate::tcp::open;

const BIG: &str = "big.service.consul";
const ANSWER_BYTES: usize = 58_000;

fn start(limits: &str, ttl: u32) -> (Gateway, Backend) {
    let settings = format!(
        "deadline = '20s'\n[limits]\ntcp_idle_timeout = '2m'\ntcp_frame_timeout = '2m'\n{limits}"
    );
    let (gateway, [backend]) = Gateway::with_backends(&settings);
    backend.script(move |request| match (request.qtype, request.transport) {
        (RecordType::A, _) => request.healthy().into(),
        (_, Transport::Udp) => request.truncated().into(),
        _ => Response::after(Duration::from_millis(50), request.opaque(ttl, ANSWER_BYTES)),
    });
    (gateway, backend)
}

fn big_queries(count: usize) -> Vec<u8> {
    frame(&query(BIG, OPAQUE).to_vec().unwrap()).repeat(count)
}

fn held(gateway: &Gateway) -> f64 {
    gateway.metric("dnsgate_stream_memory_bytes", &[])
}

#[test]
fn clients_that_never_read_are_cut_down_to_the_budget() {
    for ttl in [0, 300] {
        let (gateway, _backend) = start("stream_memory = '2MiB'", ttl);
        let deaf: Vec<_> = (0..100).map(|_| open(gateway.tcp())).collect();
        deaf.iter()
            .for_each(|mut stream| stream.write_all(&big_queries(100)).unwrap());
        // Each that stays is charged at least the 80 KiB that the kernel holds for it.
        wait_until("most to be closed", || {
            gateway.metric("dnsgate_tcp_evictions_total", &[]) >= 75.0
        });
        wait_until("the rest to fit", || {
            (80_000.0..=2_097_152.0).contains(&held(&gateway))
        });

        assert!(gateway.tcp().ask(BIG, OPAQUE).bytes.len() > ANSWER_BYTES);
        assert!(
            gateway
                .cli(&["status"])
                .stdout
                .contains("limits.stream_memory")
        );
        assert_eq!(
            gateway
                .log()
                .matches("ran out of memory for TCP, DoT and DoH clients")
                .count(),
            1
        );
        drop(deaf);
        wait_until("all of it to be given back", || held(&gateway) == 0.0);
    }
}

#[test]
fn clients_that_read_share_one_large_answer_far_beyond_the_budget() {
    let (gateway, _backend) = start("stream_memory = '2MiB'", 300);
    let mut connections: Vec<_> = (0..200).map(|_| gateway.tcp().connect().unwrap()).collect();
    for (connection, id) in connections.iter_mut().zip(0..) {
        let mut query = query(
            if id % 2 == 0 {
                BIG
            } else {
                "BIG.service.consul"
            },
            OPAQUE,
        );
        query.metadata.id = id;
        connection.send(&query).unwrap();
    }
    for (connection, id) in connections.iter_mut().zip(0..) {
        let reply = connection.receive().unwrap();
        assert!(reply.id == id && reply.bytes.len() > ANSWER_BYTES);
        assert_eq!(
            reply.queries[0].name.to_ascii().starts_with("big"),
            id % 2 == 0
        );
    }
}

#[test]
fn a_pipeline_of_large_answers_is_answered_after_a_half_close() {
    let (gateway, _backend) = start("", 0);
    let mut stream = open(gateway.tcp());
    stream.write_all(&big_queries(200)).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let mut connection = Connection::Tcp(stream);
    assert!((0..200).all(|_| connection.receive_bytes().unwrap().len() > ANSWER_BYTES));
}

#[test]
fn half_a_query_costs_the_bytes_that_came() {
    let (gateway, _backend) = start("", 0);
    let streams: Vec<_> = (0..20).map(|_| open(gateway.tcp())).collect();
    streams
        .iter()
        .for_each(|mut stream| stream.write_all(&frame(&[0; 8000])[..3000]).unwrap());
    wait_until("the bytes to be counted", || {
        held(&gateway) == 20.0 * 3000.0
    });
}

#[test]
fn an_absurd_query_size_is_refused_without_waiting_for_the_rest() {
    let (gateway, _backend) = start("", 0);
    let (mut stream, query) = (open(gateway.tcp()), query(BIG, RecordType::A));
    stream
        .write_all(&[&[0xff, 0xff][..], &query.to_vec().unwrap()].concat())
        .unwrap();
    let reply = Connection::Tcp(stream.try_clone().unwrap())
        .receive()
        .unwrap();
    assert_eq!((reply.id, reply.rcode()), (query.id, ResponseCode::FormErr));
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}
