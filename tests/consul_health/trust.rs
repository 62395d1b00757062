//! Faults that hit every agent at once, so that no second opinion helps.

use std::{
    net::UdpSocket,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};

use super::*;

/// How long a query waits before it is given the last good answer.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(400);

/// Two gateways that keep last good answers, of which the second has a watch.
fn storing_gateways(servers: &[Consul], http: SocketAddr) -> [Gateway; 2] {
    let zone = zone(
        "consul",
        &servers.iter().map(Consul::dns).collect::<Vec<_>>(),
    );
    let config = |watch| {
        format!("{zone}[zones.consul]\nhttp = \"http://{http}\"\ndiscover = false\nwatch = {watch}")
    };
    let gateways = [false, true].map(|watch| started(&config(watch)));
    gateways.iter().for_each(Gateway::wait_all_good);
    wait_watching(&gateways[1]);
    gateways
}

#[test]
fn a_restart_of_the_whole_cluster_never_brings_an_old_address_back() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster_with_long_log();
    let gateways = storing_gateways(&servers, servers[0].http());
    gateways
        .iter()
        .for_each(|gateway| wait_answer(gateway.udp(), WEB, MOVED));
    let loads = gateways
        .each_ref()
        .map(|gateway| steady_queries(gateway, WEB));

    servers.iter_mut().for_each(Consul::kill);
    servers.iter_mut().for_each(Consul::spawn);
    servers
        .iter()
        .for_each(|server| wait_answer(server.client(Transport::Udp), WEB, MOVED));
    gateways.iter().for_each(Gateway::wait_all_good);
    wait_watching(&gateways[1]);

    // What is left is the last good answer.
    servers.iter_mut().for_each(Consul::kill);
    loads
        .into_iter()
        .for_each(|load| assert_all_answered(load, MOVED));
}

#[test]
fn an_acl_mistake_that_blinds_every_agent_leaves_the_last_good_answer() {
    if !require(&["consul"]) {
        return;
    }
    let tokens = json!({ "master": MASTER_TOKEN, "agent": MASTER_TOKEN });
    let servers = cluster_with(
        json!({ "acl": { "enabled": true, "default_policy": "allow", "tokens": tokens } }),
    );
    let put = |path: &str, body: Value| {
        let request = || {
            servers[0].request(
                "PUT",
                &format!("/v1/acl/{path}?token={MASTER_TOKEN}"),
                &body.to_string(),
            )
        };
        wait_until(path, || {
            request().is_ok_and(|response| response.status == 200)
        });
    };
    put(
        "policy",
        json!({ "Name": "mistake", "Rules": "service_prefix \"\" { policy = \"deny\" }" }),
    );
    let gateways = storing_gateways(&servers, servers[0].http());
    gateways
        .iter()
        .for_each(|gateway| wait_answer(gateway.udp(), WEB, WEB_ADDRESS));
    let loads = gateways
        .each_ref()
        .map(|gateway| steady_queries(gateway, WEB));

    put(
        "token/00000000-0000-0000-0000-000000000002",
        json!({ "Policies": [{ "Name": "mistake" }] }),
    );
    for gateway in &gateways {
        servers.iter().for_each(|server| {
            drop(wait_reason(
                gateway,
                server.dns(),
                ("down", "acl_denied"),
                "",
            ))
        });
    }
    loads
        .into_iter()
        .for_each(|load| assert_all_answered(load, WEB_ADDRESS));
}

#[test]
fn removed_services_are_gone_at_once_and_for_good_and_share_their_probes() {
    if !require(&["consul"]) {
        return;
    }
    const SERVICES: usize = 1000;
    let service = |number| format!("app-{number}.service.consul");
    let mut server = lone_server();
    for number in 0..SERVICES {
        server.register(&format!("app-{number}"), "shared", "10.9.1.1", &[]);
    }
    let proxy = ApiProxy::start(server.ip, server.http());
    let api = format!(
        "[zones.consul]\nhttp = \"http://{}\"\ndiscover = false\nwatch = false",
        proxy.addr
    );
    let gateway = Gateway::start(&(zone("consul", &[server.dns()]) + &api));
    (0..SERVICES).for_each(|number| wait_answer(gateway.udp(), &service(number), "10.9.1.1"));
    wait_answer(gateway.udp(), WEB, WEB_ADDRESS);
    let is_gone = |outcome: &Outcome| {
        outcome.rcode() == Some(ResponseCode::NXDomain)
            || outcome.latency >= RESPONSE_TIMEOUT && outcome.resolved()
    };

    server.deregister("web-1");
    Load::of(1, gateway.udp(), 1, |_| WEB.into())
        .finish()
        .assert_all(is_gone);

    // Each round that a query waits for reads the leader's position once.
    let rounds = || {
        proxy
            .requests_with("services?node-meta=dnsgate:none&consistent")
            .len()
    };
    let before = rounds();
    server.deregister("shared");
    wait_until("NXDOMAIN for all", || {
        let outcomes = Load::of(SERVICES, gateway.udp(), 500, service).finish();
        outcomes.assert_all(is_gone);
        println!(
            "{} last good answers",
            outcomes.iter().filter(|outcome| outcome.resolved()).count()
        );
        outcomes.iter().all(|outcome| !outcome.resolved())
    });
    let spent = rounds() - before;
    println!("{SERVICES} removals took {spent} rounds");
    assert!((1..SERVICES / 10).contains(&spent), "{spent} rounds");

    let rcode = |name: &str| gateway.udp().ask(name, RecordType::A).rcode();
    wait_until("NXDOMAIN", || rcode(WEB) == ResponseCode::NXDomain);
    server.kill();
    let names = (0..SERVICES).step_by(100).map(service).chain([WEB.into()]);
    names.for_each(|name| assert_eq!(rcode(&name), ResponseCode::ServFail, "{name}"));
}

#[test]
fn queries_that_waited_through_a_restart_are_not_given_to_a_backend_that_fails_its_probe() {
    const QUERIES: usize = 100;
    let [wrong, right] = Backend::several();
    wrong.script_all(|request| match request.is_probe() {
        true => request.negative(ResponseCode::NXDomain, 0),
        false => request.addresses(0, [ip("10.6.6.6")]),
    });
    // The wrong one is quicker, with its verdict too.
    right.fault(Fault::Slow(Duration::from_millis(20)));
    let gateway = Gateway::new(&zone("consul", &[wrong.addr, right.addr]));

    // As systemd keeps it, and hands it over.
    let kept = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    kept.set_reuse_port(true).unwrap();
    kept.bind(&gateway.addr.into()).unwrap();
    kept.set_cloexec(false).unwrap();
    let hand_over = format!(
        "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$@\" 3<&{}",
        kept.as_raw_fd()
    );

    let client = UdpSocket::bind((gateway.addr.ip(), 0)).unwrap();
    client.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    for number in 0..QUERIES {
        let query = query(&format!("app-{number}.service.consul"), RecordType::A);
        client
            .send_to(&query.to_vec().unwrap(), gateway.addr)
            .unwrap();
    }
    let start = Instant::now();
    let _gateway = gateway
        .prefix(&["bash", "-c", &hand_over, "bash"])
        .spawned();
    for _ in 0..QUERIES {
        let mut bytes = [0; 512];
        let length = client.recv(&mut bytes).unwrap();
        let reply = Reply::decode(bytes[..length].into()).unwrap();
        let is_right = reply.addresses() == [address_of(&reply.queries[0].name.to_ascii())];
        // On a stalled machine the verdicts can take longer than a query may wait.
        assert!(is_right || start.elapsed() >= RESPONSE_TIMEOUT, "{reply:?}");
    }
}
