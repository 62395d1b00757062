//! The read-only HTTP listener: its routes, its allow list and its limits.

mod support;

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};
use support::*;

/// One HTTP/1.1 connection, kept alive.
struct KeepAlive(BufReader<TcpStream>);

impl KeepAlive {
    fn open(server: SocketAddr) -> Self {
        Self::open_from([127, 0, 0, 1].into(), server)
    }

    fn open_from(source: IpAddr, server: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
        socket.connect(&server.into()).unwrap();
        socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        Self(BufReader::new(socket.into()))
    }

    fn write(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    fn get(&mut self, path: &str) -> (u16, String) {
        self.write(&format!("GET {path} HTTP/1.1\r\nHost: gateway\r\n\r\n"));
        self.response()
    }

    fn response(&mut self) -> (u16, String) {
        let head: Vec<_> = (&mut self.0)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: "))
            .expect("a response");
        let mut body = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (
            head[0].split(' ').nth(1).unwrap().parse().unwrap(),
            String::from_utf8(body).unwrap(),
        )
    }

    fn wait_closed(&mut self) {
        let end = self
            .0
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)),
            "still open: {end:?}"
        );
    }
}

fn start(settings: &str) -> (Backend, Gateway) {
    let backend = Backend::start();
    let gateway = Gateway::start(&format!("{settings}\n{}", zone("consul", &[backend.addr])));
    (backend, gateway)
}

/// Holds one thread at its next system call, until the result is dropped.
fn hold_thread(gateway: &Gateway, name: &str) -> Process {
    let has_name = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.trim() == name)
    };
    let threads = || {
        fs::read_dir(format!("/proc/{}/task", gateway.process().pid()))
            .unwrap()
            .flatten()
    };
    let thread = wait_for("the thread", || threads().find(has_name));
    let (mut strace, log) = (command(&[], "strace"), gateway.dir().join("strace.log"));
    let hold = Process::spawn(
        strace
            .args(["-e", "inject=all:delay_enter=60s", "-p"])
            .arg(thread.file_name()),
        &log,
    );
    wait_until("strace to attach", || {
        fs::read_to_string(&log).unwrap().contains("attached")
    });
    hold
}

#[test]
fn readiness_follows_the_backends_and_liveness_does_not() {
    let (backend, gateway) = start("");
    backend.kill();
    gateway.wait_http("/ready", 503);
    assert_eq!(gateway.get("/live").status, 200);
    assert_eq!(gateway.get("/serving").status, 200);
    let status = gateway.status();
    assert_eq!(
        (&status["ready"], &status["live"]),
        (&false.into(), &true.into())
    );
    assert!(
        gateway
            .get("/ready")
            .body
            .contains(status["reason"].as_str().unwrap())
    );
    assert_eq!(
        gateway.metric("dnsgate_zone_backends", &[("state", "down")]),
        1.0
    );
    backend.heal();
    gateway.wait_ready();
    assert_eq!(gateway.metric("dnsgate_ready", &[]), 1.0);
}

#[test]
fn a_stuck_worker_fails_liveness_and_withholds_its_counts() {
    if !require(&["root", "strace"]) {
        return;
    }
    let (_backend, gateway) = start("");
    gateway.udp().ask("web.service.consul", RecordType::A);
    let hold = hold_thread(&gateway, "worker-1");

    gateway.wait_http("/live", 503);
    assert_eq!(gateway.status()["live"], false);
    let page = gateway.get("/metrics").body;
    assert!(
        page.contains("\ndnsgate_live 0\n") && !page.contains("dnsgate_queries_total"),
        "{page}"
    );
    drop(hold);
    gateway.wait_live();
    assert_eq!(gateway.metric("dnsgate_queries_total", &[]), 1.0);
}

#[test]
fn a_keep_alive_connection_sees_a_drain_while_dns_still_answers() {
    let (_backend, gateway) = start("[server]\ndrain = \"60s\"");
    let mut checker = KeepAlive::open(gateway.admin);
    assert_eq!(checker.get("/ready").0, 200);
    assert_eq!(checker.get("/serving").0, 200);
    gateway.signal("TERM");
    wait_until("503 on the same connection", || {
        checker.get("/ready").0 == 503
    });
    assert_eq!(checker.get("/serving").0, 503);
    assert_eq!(checker.get("/live").0, 200);
    assert_eq!(
        gateway
            .udp()
            .ask("web.service.consul", RecordType::A)
            .addresses()
            .len(),
        1
    );
    assert_eq!(gateway.metric("dnsgate_draining", &[]), 1.0);
}

#[test]
fn status_counts_queries_and_shows_no_name_or_client() {
    let [good, dead] = Backend::several();
    dead.kill();
    let gateway = Gateway::start(&zone("consul", &[good.addr, dead.addr]));
    let source = Loopback::reserve();
    for name in [
        "secret.service.consul",
        "missing-secret.service.consul",
        "secret.example",
    ] {
        gateway.udp().source(source.ip).ask(name, RecordType::A);
    }
    let status = gateway.status();
    assert_eq!(status["traffic"]["queries"], 3);
    assert_eq!(
        status["traffic"]["rcodes"],
        serde_json::json!({"NOERROR": 1, "NXDOMAIN": 1, "REFUSED": 1})
    );
    assert_eq!(
        status["zones"][0]["traffic"]["outcomes"],
        serde_json::json!({"forwarded": 2})
    );
    let (good, dead) = (
        gateway.wait_state(good.addr, "good"),
        gateway.wait_state(dead.addr, "down"),
    );
    assert_eq!(
        (good["share"].as_f64(), dead["share"].as_f64()),
        (Some(1.0), Some(0.0))
    );
    assert!(good["latency_seconds"].as_f64().unwrap() > 0.0);
    assert!(!dead["reason"].as_str().unwrap().is_empty());

    let reference = include_str!("../docs/monitoring.md");
    for field in [&status, &status["zones"][0], &good]
        .iter()
        .flat_map(|object| object.as_object().unwrap().keys())
    {
        assert!(
            reference.contains(&format!("`{field}`")),
            "docs/monitoring.md does not describe {field}"
        );
    }
    for page in [gateway.get("/status").body, gateway.get("/metrics").body] {
        assert!(
            !page.contains("secret") && !page.contains(&format!("{}:", source.ip)),
            "{page}"
        );
    }
}

#[test]
fn only_reading_is_offered() {
    let (_backend, gateway) = start("");
    for path in ["/ready", "/serving", "/live", "/status", "/metrics"] {
        let head = http(gateway.admin, "HEAD", path, "").unwrap();
        assert_eq!((head.status, head.body.as_str()), (200, ""));
        for method in ["POST", "PUT", "DELETE"] {
            assert_eq!(
                http(gateway.admin, method, path, "").unwrap().status,
                405,
                "{method} {path}"
            );
        }
    }
    let lost = gateway.get("/healthz");
    assert!(
        lost.status == 404 && lost.body.contains("/ready"),
        "{lost:?}"
    );

    let mut garbled = KeepAlive::open(gateway.admin);
    garbled.write("\x16\x03\x01 not HTTP\r\n\r\n");
    assert_eq!(garbled.response().0, 400);
    let mut endless = KeepAlive::open(gateway.admin);
    endless.write(&format!("{:x<16384}", "GET /ready HTTP/1.1\r\nCookie: "));
    assert_eq!(endless.response().0, 431);
}

#[test]
fn the_allow_list_is_its_own_and_a_reload_applies_it_to_open_connections() {
    let (backend, gateway) = start("");
    let stranger = Loopback::reserve();
    let mut connection = KeepAlive::open_from(stranger.ip, gateway.admin);
    assert_eq!(connection.get("/status").0, 200);

    gateway.write_config(&format!(
        "[admin]\nallow = [\"127.0.0.1/32\"]\n{}",
        zone("consul", &[backend.addr])
    ));
    gateway.signal("HUP");
    let refusal = wait_for("a refusal", || {
        Some(connection.get("/status")).filter(|(status, _)| *status != 200)
    });
    assert_eq!(
        refusal,
        (403, format!("{} is not in admin.allow\n", stranger.ip))
    );
    connection.wait_closed();
    assert_eq!(
        gateway
            .udp()
            .source(stranger.ip)
            .ask("web.service.consul", RecordType::A)
            .addresses()
            .len(),
        1
    );

    let mut checker = KeepAlive::open(gateway.admin);
    let mut strangers = Vec::new();
    for _ in 0..10 {
        strangers.extend((0..40).map(|_| KeepAlive::open_from(stranger.ip, gateway.admin)));
        assert_eq!(checker.get("/ready").0, 200);
    }
    assert!(
        !gateway.log().contains("at the cap"),
        "strangers took the place of listed clients"
    );
}

#[test]
fn hoarded_connections_make_room_for_a_health_check() {
    let (_backend, gateway) = start("");
    let descriptors = || gateway.metric("dnsgate_process_open_fds", &[]);
    let before = descriptors();
    let mut checker = KeepAlive::open(gateway.admin);
    let mut hoard = Vec::new();
    for _ in 0..10 {
        hoard.extend((0..50).map(|_| KeepAlive::open(gateway.admin)));
        // A new connection is accepted only after the hoard, so this also waits for that.
        assert_eq!(gateway.get("/ready").status, 200);
        assert_eq!(checker.get("/ready").0, 200);
    }
    assert!(descriptors() < before + 300.0);
    assert_eq!(
        gateway
            .log()
            .matches("at the cap of 256 connections")
            .count(),
        1
    );
}

#[test]
fn a_health_check_passes_scrapes_that_cannot_be_answered_yet() {
    if !require(&["root", "strace"]) {
        return;
    }
    let (_backend, gateway) = start("");
    let hold = hold_thread(&gateway, "pages");
    let mut scrapes: Vec<_> = (0..250).map(|_| KeepAlive::open(gateway.admin)).collect();
    scrapes
        .iter_mut()
        .for_each(|scrape| scrape.write("GET /metrics HTTP/1.1\r\nHost: gateway\r\n\r\n"));
    assert_eq!(
        ["/ready", "/serving", "/live"].map(|path| gateway.get(path).status),
        [200; 3]
    );
    drop(hold);
    assert!(
        scrapes
            .iter_mut()
            .all(|scrape| scrape.response().1.contains("\ndnsgate_live 1\n"))
    );
}

#[test]
fn idle_and_trickling_connections_are_closed() {
    let (_backend, gateway) = start("");
    let [mut silent, mut finished, mut trickling, mut checker] =
        [(); 4].map(|()| KeepAlive::open(gateway.admin));
    assert_eq!(finished.get("/live").0, 200);
    trickling.write("GET /ready HTTP/1.1\r\nCookie: ");
    wait_until("the trickle to be cut off", || {
        assert_eq!(checker.get("/ready").0, 200);
        trickling.0.get_mut().write_all(b"x").is_err()
    });
    silent.wait_closed();
    finished.wait_closed();
    assert_eq!(checker.get("/ready").0, 200);
}
