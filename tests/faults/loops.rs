//! Forwarding loops die out.

use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

/// Waits until `count` stands still for a whole deadline, and returns it.
fn settled(count: impl Fn() -> usize) -> usize {
    wait_for_within("the loop to die out", Duration::from_secs(10), || {
        let before = count();
        sleep(Duration::from_secs(2));
        (count() == before).then_some(before)
    })
}

#[test]
fn between_two_gateways() {
    on_each_transport(|transport| {
        // Probes ask below service.consul, so each gateway finds the other healthy.
        let backend = Backend::start();
        let mut gateways = [(); 2].map(|()| Gateway::new(""));
        let peers = [gateways[1].addr, gateways[0].addr];
        for (gateway, peer) in gateways.iter_mut().zip(peers) {
            let services =
                zone("service.consul", &[backend.addr]) + "probe = 'consul.service.consul'\n";
            gateway.write_config(&(services + &zone("consul", &[peer]) + "deadline = '1s'"));
            gateway.spawn();
        }
        for gateway in &gateways {
            gateway.wait_ready();
            gateway.wait_all_good();
        }

        let reply = gateways[0]
            .client(transport)
            .ask("web.node.consul", RecordType::A);
        assert_eq!(reply.rcode(), ResponseCode::ServFail);
        let in_zone = |gateway: &Gateway| {
            gateway.metric("dnsgate_queries_total", &[("zone", "consul")]) as usize
        };
        let queries = settled(|| gateways.iter().map(in_zone).sum());
        assert!((3..=30).contains(&queries), "one query became {queries}");
    });
}

#[test]
fn through_a_recursor_that_keeps_nothing_but_the_question() {
    on_each_transport(|transport| {
        let (gateway, [backend]) =
            Gateway::with_backends("[server]\nworkers = 4\nsteer_by_name = false");
        // Each query comes back from a new port, so it may land on a worker that has not seen it.
        let back_to_gateway = gateway.udp();
        backend.script(move |request| {
            back_to_gateway
                .connect()
                .unwrap()
                .send(&query(&request.name, request.qtype))
                .unwrap();
            Response::silence()
        });

        let reply = gateway
            .client(transport)
            .ask("web.service.consul", RecordType::A);
        assert_eq!(reply.rcode(), ResponseCode::ServFail);
        let queries = settled(|| backend.queries());
        assert!(queries <= 100, "one query became {queries}");
    });
}
