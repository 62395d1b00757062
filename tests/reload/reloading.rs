//! A reload loses no query, and a failed one changes nothing.

use std::net::{TcpListener, UdpSocket};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::support::*;

const WEB: &str = "web.service.consul";

/// Runs `steps` under UDP and TCP load, and fails if a query is lost, `/ready` dips, or an open connection breaks.
fn undisturbed(gateway: &Gateway, steps: impl FnOnce()) {
    let loads =
        TRANSPORTS.map(|transport| Load::start(gateway.client(transport), 100, Load::new_names()));
    let mut kept_open = gateway.tcp().connect().unwrap();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                assert_eq!(gateway.get("/ready").status, 200, "readiness dipped");
                kept_open.send(&query(WEB, RecordType::A)).unwrap();
                assert_eq!(kept_open.receive().unwrap().addresses(), [address_of(WEB)]);
                thread::sleep(Duration::from_millis(2));
            }
        });
        let result = catch_unwind(AssertUnwindSafe(|| {
            loads[0].wait_for_more(20);
            steps();
            loads[0].wait_for_more(50);
        }));
        done.store(true, SeqCst);
        result.unwrap_or_else(|panic| resume_unwind(panic));
    });
    for load in loads {
        load.stop().assert_all(Outcome::is_right);
    }
}

/// Some queries are then always in flight. Probes take a while too, so a new backend is not known good at once.
fn unhurried_backends<const N: usize>() -> [Backend; N] {
    let backends = Backend::several();
    backends
        .iter()
        .for_each(|backend| backend.fault(Fault::Slow(Duration::from_millis(30))));
    backends
}

#[track_caller]
fn reload(gateway: &Gateway, config: &str) {
    gateway.write_config(config);
    let reload = gateway.cli(&["reload"]);
    assert!(reload.success(), "{reload}");
}

#[test]
fn sighup_moves_a_zone_to_new_backends() {
    let [old, new] = unhurried_backends();
    let gateway = Gateway::start(&zone("consul", &[old.addr]));
    undisturbed(&gateway, || {
        gateway.write_config(&zone("consul", &[new.addr]));
        gateway.signal("HUP");
        wait_until("the new backend to take queries", || new.queries() >= 50);
    });
    assert_eq!(gateway.backend(old.addr), None);

    let asked = old.queries();
    Load::of(50, gateway.udp(), 500, Load::new_names())
        .finish()
        .assert_all(Outcome::is_right);
    assert_eq!(old.queries(), asked);
}

#[test]
fn many_reloads_in_a_row() {
    let [a, b, c] = unhurried_backends();
    let gateway = Gateway::start(&zone("consul", &[a.addr]));
    undisturbed(&gateway, || {
        for backends in [
            &[a.addr, b.addr][..],
            &[c.addr],
            &[b.addr, a.addr],
            &[a.addr],
        ]
        .repeat(4)
        {
            reload(&gateway, &zone("consul", backends));
            let asked = a.queries() + b.queries() + c.queries();
            wait_until("more queries", || {
                a.queries() + b.queries() + c.queries() > asked + 10
            });
        }
    });
}

#[test]
fn zones_access_and_limits_change_by_the_time_the_command_returns() {
    let [backend] = unhurried_backends();
    let (guest, consul) = (Loopback::reserve(), zone("consul", &[backend.addr]));
    let gateway = Gateway::start(&consul);
    let rcode = |qname| {
        gateway
            .udp()
            .source(guest.ip)
            .ask(qname, RecordType::A)
            .rcode()
    };
    undisturbed(&gateway, || {
        assert_eq!(rcode("web.service.other"), ResponseCode::Refused);
        reload(&gateway, &(zone("other", &[backend.addr]) + &consul));
        assert_eq!(rcode("web.service.other"), ResponseCode::NoError);

        reload(
            &gateway,
            &format!("{consul}[server]\nallow = ['127.0.0.1/32']"),
        );
        assert_eq!(rcode(WEB), ResponseCode::Refused);

        reload(
            &gateway,
            &format!("{consul}[rate_limit]\nqueries_per_second = 1\nexempt = ['127.0.0.1/32']"),
        );
        assert_eq!(rcode(WEB), ResponseCode::NoError);
        wait_until("the rate limit to bite", || {
            rcode(WEB) == ResponseCode::Refused
        });

        reload(&gateway, &consul);
        assert_eq!(
            (rcode(WEB), rcode("web.service.other")),
            (ResponseCode::NoError, ResponseCode::Refused)
        );
    });
}

#[test]
fn a_listener_comes_and_goes() {
    let [backend] = unhurried_backends();
    let (extra, consul) = (Loopback::reserve(), zone("consul", &[backend.addr]));
    let gateway = Gateway::start(&consul);
    let clients = TRANSPORTS.map(|transport| Client::new(transport, extra.port(15_353)));
    undisturbed(&gateway, || {
        reload(
            &gateway,
            &format!(
                "{consul}[server]\nlisten = ['{}', '{}']",
                extra.port(15_353),
                gateway.addr
            ),
        );
        for client in clients.repeat(5) {
            client.assert_resolves(WEB);
        }
        reload(&gateway, &consul);
        wait_until("the port to be free", || {
            UdpSocket::bind(extra.port(15_353)).is_ok()
                && TcpListener::bind(extra.port(15_353)).is_ok()
        });
    });
}

#[test]
fn a_listener_that_was_just_removed_swallows_nothing() {
    let (extra, backend) = (Loopback::reserve(), Backend::start());
    let consul = zone("consul", &[backend.addr]) + "deadline = '20s'\n";
    let gateway = Gateway::start(&consul);
    let both = format!(
        "{consul}[server]\nlisten = ['{}', '{}']",
        extra.port(15_353),
        gateway.addr
    );
    reload(&gateway, &both);
    // Queries that hang keep the old socket open for their replies.
    backend.script(|request| {
        if request.name.starts_with("hang") {
            Response::silence()
        } else {
            request.healthy().into()
        }
    });
    let asker = UdpSocket::bind((extra.port(0).ip(), 0)).unwrap();
    asker
        .send_to(
            &query("hang.service.consul", RecordType::A)
                .to_vec()
                .unwrap(),
            extra.port(15_353),
        )
        .unwrap();
    wait_until("the hanging query", || backend.queries() > 0);
    reload(&gateway, &consul);
    reload(&gateway, &both);
    for client in [Client::new(Transport::Udp, extra.port(15_353)); 40] {
        client.assert_resolves(WEB);
    }
}

#[test]
fn a_change_to_a_host_name_loses_nothing() {
    let port = Port::reserve();
    let backend = Backend::start_at(([127, 0, 0, 1], port.number).into());
    // No other port of 127.0.0.1 is this test's.
    let by_address = zone("consul", &[backend.addr]) + "consul.enabled = false";
    let gateway = Gateway::start(&by_address);
    undisturbed(&gateway, || {
        for _ in 0..5 {
            reload(&gateway, &by_address.replace("127.0.0.1", "localhost"));
            reload(&gateway, &by_address);
        }
    });
}

#[test]
fn last_good_answers_outlive_a_reload() {
    let (gateway, [backend]) = Gateway::with_backends("");
    gateway.udp().assert_resolves(WEB);
    backend.kill();
    reload(
        &gateway,
        &(zone("consul", &[backend.addr]) + "deadline = '3s'"),
    );
    gateway.udp().assert_resolves(WEB);
}

/// Tries a file that also has a valid change, by command and by signal. `bad` gets the gateway's own listener.
fn assert_rejected(bad: impl Fn(&str) -> String, mentions: &[&str]) -> Gateway {
    let [backend, unused] = unhurried_backends();
    let good = zone("consul", &[backend.addr]);
    let gateway = Gateway::start(&good);
    undisturbed(&gateway, || {
        gateway.write_config(&format!(
            "{good}{}{}",
            zone("other", &[unused.addr]),
            bad(&gateway.addr.to_string())
        ));
        let logged = gateway.log().len();
        gateway.signal("HUP");
        wait_until("the reason in the log", || {
            let log = gateway.log();
            mentions.iter().all(|word| log[logged..].contains(word))
        });

        // The command cannot learn where the socket is from a file that is not TOML.
        let reload = gateway.cli(&["reload", "--socket", "control.sock"]);
        assert!(
            !reload.success() && mentions.iter().all(|word| reload.stderr.contains(word)),
            "{reload}"
        );
        assert_eq!(
            gateway
                .udp()
                .ask("web.service.other", RecordType::A)
                .rcode(),
            ResponseCode::Refused
        );
    });
    assert_eq!(unused.probes(), 0);
    gateway
}

#[test]
fn a_file_that_is_not_toml_changes_nothing() {
    assert_rejected(|_| "[cache\n".into(), &["dnsgate.toml, line 7"]);
}

#[test]
fn an_unknown_key_changes_nothing() {
    assert_rejected(
        |_| "[cache]\nmax_stail = '1h'".into(),
        &["max_stail", "max_stale"],
    );
}

#[test]
fn an_occupied_port_changes_nothing() {
    let elsewhere = Loopback::reserve();
    let (free, taken) = (elsewhere.port(15_353), elsewhere.port(15_354));
    let holder = TcpListener::bind(taken).unwrap();
    let listen = |own: &str| format!("[server]\nlisten = ['{own}', '{free}', '{taken}']");
    let gateway = assert_rejected(listen, &[&taken.to_string()]);
    assert!(
        UdpSocket::bind(free).is_ok() && TcpListener::bind(free).is_ok(),
        "{free} was kept"
    );

    drop(holder);
    let reload = gateway.cli(&["reload"]);
    assert!(reload.success(), "{reload}");
    assert_eq!(
        Client::new(Transport::Tcp, taken)
            .ask("example.test", RecordType::A)
            .rcode(),
        ResponseCode::Refused
    );
}

#[test]
fn a_key_that_needs_a_restart_is_named() {
    assert_rejected(
        |_| "[server]\nworkers = 3".into(),
        &["server.workers", "restart"],
    );
}

#[test]
fn a_file_that_has_gone_changes_nothing() {
    let (gateway, _backends) = Gateway::with_backends::<1>("");
    undisturbed(&gateway, || {
        std::fs::remove_file(gateway.config_path()).unwrap();
        let logged = gateway.log().len();
        gateway.signal("HUP");
        wait_until("the file's name in the log", || {
            gateway.log()[logged..].contains("dnsgate.toml")
        });
    });
}

/// Makes the next read of the gateway's file wait until the result is called. That stands for a very large file.
fn hold_configuration(gateway: &Gateway) -> impl FnOnce() + use<> {
    let path = gateway.config_path();
    let (pipe, text) = (path.with_extension("pipe"), std::fs::read(&path).unwrap());
    run_ok(command(&[], "mkfifo").arg(&pipe));
    std::fs::rename(&pipe, &path).unwrap();
    move || std::fs::write(path, text).unwrap()
}

#[test]
fn nothing_waits_for_a_reload() {
    let (gateway, [backend]) = Gateway::with_backends("");
    let release = hold_configuration(&gateway);
    gateway.signal("HUP");
    backend.kill();
    gateway.wait_http("/ready", 503);
    backend.heal();
    gateway.wait_ready();
    assert!(!gateway.log().contains("reloaded"));
    release();
    gateway.wait_log("reloaded the configuration");
}

#[test]
fn a_reload_that_is_asked_for_while_the_start_reads_its_file_ends_nothing() {
    let backend = Backend::start();
    let gateway = Gateway::new(&zone("consul", &[backend.addr]));
    let (path, copy) = (gateway.config_path(), gateway.dir().join("copy"));
    std::fs::copy(&path, &copy).unwrap();
    drop(hold_configuration(&gateway));
    let gateway = gateway.spawned();
    // This returns once the gateway has opened the other end.
    let mut pipe = std::fs::File::options().write(true).open(&path).unwrap();
    gateway.signal("HUP");
    std::fs::rename(&copy, &path).unwrap();
    std::io::copy(&mut std::fs::File::open(&path).unwrap(), &mut pipe).unwrap();
    drop(pipe);
    gateway.wait_log("reloaded the configuration");
}
