//! `[metrics] services`.

use super::*;

fn label_values(gateway: &Gateway, metric: &str) -> Vec<String> {
    let page = gateway.get("/metrics").body;
    let series = page.lines().filter(|line| line.starts_with(metric));
    series
        .map(|line| line.split('"').nth(1).unwrap().to_owned())
        .collect()
}

#[test]
fn busy_services_and_real_datacenters_are_counted_and_junk_adds_no_series() {
    let (gateway, [backend]) = Gateway::with_backends("[metrics]\nservices = 2");
    backend.script(
        |request| match request.name.contains("junk") || request.name.contains('\\') {
            true => request.negative(ResponseCode::NXDomain, 0),
            false => request.healthy(),
        },
    );
    let ask =
        |name: &str, times| (0..times).for_each(|_| drop(gateway.udp().ask(name, RecordType::A)));
    ask("WEB.service.consul", 4);
    ask("_web._tcp.service.consul", 1);
    ask("junk.web.service.consul", 1);
    ask("v2.db.service.dc2.consul", 3);
    ask("rare.service.consul", 1);
    ask("junk.service.consul", 30);
    (0..100).for_each(|index| ask(&format!("junk{index}.service.junk{index}.consul"), 1));
    gateway.udp().send(&hostile_query());
    output(&gateway, &["reload"]);

    let counts = |label, value| {
        ["queries", "failures"]
            .map(|what| gateway.metric(&format!("dnsgate_{label}_{what}_total"), &[(label, value)]))
    };
    assert_eq!(
        label_values(&gateway, "dnsgate_service_queries_total"),
        ["db", "web", "(other)"]
    );
    assert_eq!(
        ["web", "db", "(other)"].map(|it| counts("service", it)),
        [[6.0, 1.0], [3.0, 0.0], [132.0, 131.0]]
    );
    assert_eq!(
        label_values(&gateway, "dnsgate_datacenter_queries_total"),
        ["dc2", "(other)", "(local)"]
    );
    assert_eq!(
        ["dc2", "(other)", "(local)"].map(|it| counts("datacenter", it)),
        [[3.0, 0.0], [100.0; 2], [38.0, 32.0]]
    );

    gateway.write_config(&zone("consul", &[backend.addr]));
    output(&gateway, &["reload"]);
    wait_until("the series to go", || {
        label_values(&gateway, "dnsgate_service_queries_total").is_empty()
    });
}
