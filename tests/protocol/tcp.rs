//! TCP clients: pipelining, timeouts and caps.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use crate::support::*;

fn framed(qname: &str) -> Vec<u8> {
    frame(&query(qname, RecordType::A).to_vec().unwrap())
}

pub fn open(client: Client) -> TcpStream {
    let Connection::Tcp(stream) = client.connect().unwrap() else {
        panic!("not a TCP client")
    };
    stream
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream
        .read(&mut [0])
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn count_open(streams: &[TcpStream]) -> usize {
    streams.iter().filter(|stream| is_open(stream)).count()
}

#[test]
fn a_fast_query_overtakes_a_slow_one_in_the_same_segment() {
    let (gateway, [backend]) = Gateway::with_backends("deadline = '8s'");
    backend.script(|request| {
        let delay = if request.name.starts_with("slow") {
            Duration::from_secs(1)
        } else {
            Duration::ZERO
        };
        Response::after(delay, request.healthy())
    });
    let mut stream = open(gateway.tcp());
    stream
        .write_all(&[framed("slow.service.consul"), framed("fast.service.consul")].concat())
        .unwrap();
    // A client that has no more to say still gets its answers.
    stream.shutdown(Shutdown::Write).unwrap();

    let mut connection = Connection::Tcp(stream);
    for qname in ["fast.service.consul", "slow.service.consul"] {
        assert_eq!(
            connection.receive().unwrap().addresses(),
            [address_of(qname)],
            "{qname}"
        );
    }
}

#[test]
fn a_long_pipeline_is_answered_in_full() {
    let (gateway, _backends) = Gateway::with_backends::<1>("deadline = '8s'");
    let names: Vec<_> = (0..1000).map(Load::new_names()).collect();
    let mut stream = open(gateway.tcp());
    let mut connection = Connection::Tcp(stream.try_clone().unwrap());
    let bytes: Vec<_> = names.iter().flat_map(|qname| framed(qname)).collect();
    let writer = std::thread::spawn(move || stream.write_all(&bytes).unwrap());

    let mut answered: Vec<_> = names
        .iter()
        .flat_map(|_| connection.receive().unwrap().addresses())
        .collect();
    let mut expected: Vec<_> = names.iter().map(|qname| address_of(qname)).collect();
    answered.sort();
    expected.sort();
    assert!(
        answered == expected,
        "{} addresses came back, or the wrong ones",
        answered.len()
    );
    writer.join().unwrap();
}

#[test]
fn a_query_may_arrive_a_byte_at_a_time() {
    let (gateway, _backends) = Gateway::with_backends::<1>("");
    let mut stream = open(gateway.tcp());
    for byte in framed("web.service.consul") {
        stream.write_all(&[byte]).unwrap();
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(
        Connection::Tcp(stream).receive().unwrap().addresses(),
        [address_of("web.service.consul")]
    );
}

#[test]
fn idle_and_half_written_connections_delay_nobody_and_time_out() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let (gateway, _backends) = Gateway::with_backends::<1>("");
    let half = &framed("web.service.consul")[..20];
    let streams: Vec<_> = (0..2000)
        .map(|index| {
            let mut stream = open(gateway.tcp());
            stream
                .write_all(if index % 2 == 0 { &[] } else { half })
                .unwrap();
            stream
        })
        .collect();

    gateway.udp().assert_resolves("web.service.consul");
    gateway.tcp().assert_resolves("web.service.consul");
    assert!(
        count_open(&streams) >= 1000,
        "the answers waited for the idle connections to go"
    );
    wait_until("every connection to time out", || {
        !streams.iter().any(is_open)
    });
}

#[test]
fn a_trickle_of_bytes_does_not_keep_a_connection() {
    let (gateway, _backends) =
        Gateway::with_backends::<1>("[limits]\ntcp_idle_timeout = '60s'\ntcp_frame_timeout = '1s'");
    let (idle, mut trickling) = (open(gateway.tcp()), open(gateway.tcp()));
    trickling.write_all(&4000u16.to_be_bytes()).unwrap();
    wait_until("the unfinished query to time out", || {
        trickling.write_all(&[0]).is_err() || !is_open(&trickling)
    });
    assert!(is_open(&idle));
}

#[test]
fn a_slow_but_steady_client_gets_every_answer() {
    const QUERIES: usize = 8000;
    let (gateway, [backend]) = Gateway::with_backends("[limits]\ntcp_frame_timeout = '2s'");
    backend.script(|request| request.opaque(300, 1000));
    let mut stream = open(gateway.tcp());
    socket2::SockRef::from(&stream)
        .set_recv_buffer_size(32 << 10)
        .unwrap();
    let mut connection = Connection::Tcp(stream.try_clone().unwrap());
    let queries = frame(&query("big.service.consul", OPAQUE).to_vec().unwrap()).repeat(QUERIES);
    std::thread::spawn(move || stream.write_all(&queries));
    // The gateway always has more to send, for twice its time limit.
    for count in 0..QUERIES {
        assert!(connection.receive_bytes().unwrap().len() > 1000);
        if count % 20 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}

#[test]
fn a_client_that_never_reads_is_dropped_and_delays_nobody() {
    let (gateway, [backend]) =
        Gateway::with_backends("[limits]\ntcp_idle_timeout = '60s'\ntcp_frame_timeout = '1s'");
    backend.script(|request| match (request.qtype, request.transport) {
        (RecordType::A, _) => request.healthy(),
        (_, Transport::Udp) => request.truncated(),
        _ => request.opaque(300, 60_000),
    });
    // 60 MB of answers is more than the kernel will buffer.
    let mut deaf = open(gateway.tcp());
    deaf.write_all(&frame(&query("big.service.consul", OPAQUE).to_vec().unwrap()).repeat(1000))
        .unwrap();
    wait_until("the connection to be dropped", || {
        gateway.udp().assert_resolves("web.service.consul");
        gateway.metric("dnsgate_tcp_timeouts_total", &[]) == 1.0
    });
    // 128 may be pending, beside what the kernel's buffers took. The rest were never read, so cost no memory.
    let taken = gateway.metric("dnsgate_queries_total", &[("transport", "tcp")]);
    assert!(
        (1.0..700.0).contains(&taken),
        "{taken} queries were taken from a client that read nothing"
    );
}

#[test]
fn at_the_total_cap_idle_connections_make_room() {
    let (gateway, _backends) = Gateway::with_backends::<1>(
        "[limits]\ntcp_connections = 8\ntcp_connections_per_client = 8\ntcp_idle_timeout = '60s'",
    );
    let clients: Vec<_> = (0..30).map(|_| Loopback::reserve()).collect();
    let streams: Vec<_> = clients
        .iter()
        .map(|client| open(gateway.tcp().source(client.ip)))
        .collect();
    wait_until("the excess to be closed", || count_open(&streams) <= 8);
    assert_ne!(count_open(&streams), 0);
    gateway.tcp().assert_resolves("web.service.consul");
}

#[test]
fn a_client_at_its_own_cap_does_not_displace_another() {
    let (gateway, _backends) = Gateway::with_backends::<1>(
        "[limits]\ntcp_connections_per_client = 4\ntcp_idle_timeout = '60s'",
    );
    let (modest, greedy) = (Loopback::reserve(), Loopback::reserve());
    let oldest = open(gateway.tcp().source(modest.ip));
    let streams: Vec<_> = (0..30)
        .map(|_| open(gateway.tcp().source(greedy.ip)))
        .collect();
    wait_until("the excess to be closed", || count_open(&streams) <= 4);
    assert!(is_open(&oldest));
    gateway
        .tcp()
        .source(greedy.ip)
        .assert_resolves("web.service.consul");
}
