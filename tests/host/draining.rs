//! Taking one VM out from behind the load balancer.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
};

use crate::{lab::*, support::*};

/// Asks `/ready` on a connection that stays open.
fn probe(connection: &mut BufReader<TcpStream>) -> String {
    connection
        .get_mut()
        .write_all(b"HEAD /ready HTTP/1.1\r\nHost: vip\r\n\r\n")
        .unwrap();
    let head: Vec<_> = connection
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    head.first()
        .expect("the connection to stay open")
        .split(' ')
        .nth(1)
        .unwrap()
        .to_owned()
}

#[test]
fn no_query_is_lost_when_one_vm_drains_and_traffic_follows_ready() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vms = [Vm::behind_balancer(10), Vm::behind_balancer(11)];
        let [leaving, staying] = vms
            .each_ref()
            .map(|vm| vm.start(&format!("drain = '5s'\n{ENABLED}{zone}")));
        vms[0].attract_traffic();
        // Google's probes go to the VIP, from their own range.
        run_ok(command(&[], "ip").args(["address", "add", "35.191.0.7", "dev", "lo"]));
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket
            .bind(&"35.191.0.7:0".parse::<SocketAddr>().unwrap().into())
            .unwrap();
        socket.connect(&SocketAddr::new(VIP, 9153).into()).unwrap();
        socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let mut health = BufReader::new(TcpStream::from(socket));
        // A route moves established TCP connections too, which a load balancer does not, so the load is UDP.
        let traffic = Traffic::start(&[Transport::Udp]);
        assert_eq!(probe(&mut health), "200");

        leaving.signal("TERM");
        wait_until("503 on the open connection", || probe(&mut health) == "503");
        // The load balancer takes a few probes to react.
        assert_resolves(FORWARDER, VIP);
        traffic.flow();
        assert_eq!(staying.metric("dnsgate_queries_total", &[]), 0.0);
        assert_eq!(staying.get("/ready").status, 200);
        vms[1].attract_traffic();

        assert!(leaving.wait_exit().success());
        assert_eq!(vms[0].table(), "");
        traffic.assert_nothing_lost();
        assert!(staying.metric("dnsgate_queries_total", &[]) >= 40.0);
    });
}

#[test]
fn an_unready_gateway_still_answers() {
    in_lab(|| {
        let (mut consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.start(&zone);
        assert_resolves(FORWARDER, VIP);
        consul.kill();
        gateway.wait_http("/ready", 503);
        assert_resolves(FORWARDER, VIP);
        let unknown =
            client(Transport::Udp, FORWARDER, VIP).ask("new.service.consul", RecordType::A);
        assert_eq!(unknown.rcode(), ResponseCode::ServFail);
    });
}
