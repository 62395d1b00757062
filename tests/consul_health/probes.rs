//! DNS alone as the judge, with scripted faults.

use super::*;

#[test]
fn only_a_real_address_passes() {
    let [empty, unspecified, v6_only, garbage, refusing, closed] = Backend::several();
    empty.fault(Fault::Rcode(ResponseCode::NoError));
    unspecified.script_all(|request| request.addresses(0, [ip("0.0.0.0")]));
    v6_only.script_all(|request| {
        request.addresses(
            0,
            (request.qtype == RecordType::AAAA).then(|| ip("fd00::1")),
        )
    });
    garbage.fault(Fault::OtherQuestion);
    refusing.fault(Fault::Rcode(ResponseCode::Refused));
    closed.kill();
    let expected = [
        (empty.addr, ("down", "no_address")),
        (unspecified.addr, ("down", "no_address")),
        (v6_only.addr, ("good", "healthy")),
        (garbage.addr, ("down", "bad_reply")),
        (refusing.addr, ("down", "refused")),
        (closed.addr, ("down", "port_closed")),
    ];
    let gateway = started(&zone("consul", &expected.map(|(address, _)| address)));
    for (address, verdict) in expected {
        wait_reason(&gateway, address, verdict, "");
    }
}

#[test]
fn a_truncated_probe_is_asked_again_over_tcp() {
    let backend = Backend::start();
    backend.script_all(|request| match request.transport {
        Transport::Udp => request.healthy().truncate(),
        Transport::Tcp => request.healthy(),
    });
    wait_healthy(&started(&zone("consul", &[backend.addr])), backend.addr);
}

#[test]
fn an_ordinary_resolver_need_only_have_a_word_on_the_zone() {
    let [unaware, failing] = Backend::several();
    unaware.fault(Fault::Rcode(ResponseCode::NXDomain));
    failing.fault(Fault::Rcode(ResponseCode::ServFail));
    let gateway = started(&(zone("corp.test", &[unaware.addr, failing.addr]) + "kind = \"dns\""));
    wait_healthy(&gateway, unaware.addr);
    wait_reason(&gateway, failing.addr, ("down", "servfail"), "corp.test");
}

#[test]
fn a_backend_falls_and_rises_by_the_counts_and_each_change_is_logged_once() {
    let backend = Backend::start();
    // Runs that are one short of the counts, each followed by one that is long enough.
    let mut script = "+--+--+---+-+-++".chars();
    backend.script_all(move |request| match script.next() {
        Some('-') => request.reply(ResponseCode::ServFail),
        _ => request.healthy(),
    });
    let gateway = started(&format!(
        "[health]\ninterval = \"100ms\"\ntimeout = \"5s\"\nfall = 3\nrise = 2\n{}",
        zone("consul", &[backend.addr])
    ));
    wait_until("the script to end", || backend.probes() > 20);
    let log = gateway.log();
    let prefix = format!("backend {} is ", backend.addr);
    let states: Vec<_> = log.split(&prefix).skip(1).map(|line| &line[..4]).collect();
    assert_eq!(states, ["good", "down", "good"], "{log}");
}

#[test]
fn a_reload_keeps_the_verdict() {
    let [failing, added] = Backend::several();
    let config =
        |backends: &[SocketAddr]| format!("[health]\nrise = 100\n{}", zone("consul", backends));
    failing.fault(Fault::Rcode(ResponseCode::ServFail));
    let gateway = started(&config(&[failing.addr]));
    let before = wait_reason(&gateway, failing.addr, ("down", "servfail"), "");

    // A first probe would now let it in at once.
    failing.heal();
    gateway.write_config(&config(&[added.addr, failing.addr]));
    gateway.signal("HUP");
    wait_healthy(&gateway, added.addr);
    let probes = failing.probes();
    wait_until("two more probes", || failing.probes() >= probes + 2);
    let after = gateway.backend(failing.addr).unwrap();
    assert_eq!(
        (&after["state"], &after["since"]),
        (&before["state"], &before["since"])
    );
}
