//! DNS over TLS and over HTTPS, against kdig, curl and a TLS client of our own.

mod support;

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_server::net::tls::default_provider;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::json;
use socket2::{Domain, Socket, Type};
use support::*;

const HOST: &str = "dns.test";
const WEB: &str = "web.service.consul";
const TLS_PORT: u16 = 18_853;
const HTTPS_PORT: u16 = 18_443;
const ECDSA: &[&str] = &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"];
const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

/// Writes a self-signed `cert.pem` and its `key.pem`.
fn certify(dir: &Path, key_kind: &[&str]) {
    run_ok(
        command(&[], "openssl")
            .args([
                "req", "-x509", "-nodes", "-days", "2", "-keyout", "key.pem", "-out", "cert.pem",
            ])
            .args([
                "-subj",
                &format!("/CN={HOST}"),
                "-addext",
                &format!("subjectAltName=DNS:{HOST}"),
            ])
            .args(["-addext", "basicConstraints=critical,CA:FALSE"])
            .args(key_kind)
            .current_dir(dir),
    );
}

/// Keys at the start of `settings` belong to `[encrypted]`.
fn config(backend: SocketAddr, settings: &str) -> String {
    format!(
        "{}deadline = \"20s\"\n[encrypted]\ntls_listen = [\"{{ip}}:{TLS_PORT}\"]\nhttps_listen = [\"{{ip}}:{HTTPS_PORT}\"]\n\
         cert_file = \"{{dir}}/cert.pem\"\nkey_file = \"{{dir}}/key.pem\"\n{settings}",
        zone("consul", &[backend])
    )
}

fn start(backend: SocketAddr, settings: &str) -> Gateway {
    let mut gateway = Gateway::new(&config(backend, settings));
    certify(gateway.dir(), ECDSA);
    gateway.spawn();
    gateway.wait_ready();
    gateway
}

fn certificate(gateway: &Gateway) -> PathBuf {
    gateway.dir().join("cert.pem")
}

fn connect(source: IpAddr, gateway: &Gateway, port: u16) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
    socket
        .connect(&SocketAddr::new(gateway.addr.ip(), port).into())
        .unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket.into()
}

fn wait_closed(stream: &mut TcpStream) {
    let end = io::copy(stream, &mut io::sink()).map_err(|error| error.kind());
    assert!(
        matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)),
        "still open: {end:?}"
    );
}

/// A DNS over TLS connection that trusts only what is now in the gateway's `cert.pem`.
struct Tls(StreamOwned<ClientConnection, TcpStream>);

impl Tls {
    fn open(gateway: &Gateway) -> Self {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(certificate(gateway)).unwrap())
            .unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let connection = ClientConnection::new(
            config.with_no_client_auth().into(),
            HOST.try_into().unwrap(),
        );
        Self(StreamOwned::new(
            connection.unwrap(),
            connect(LOOPBACK, gateway, TLS_PORT),
        ))
    }

    fn send(&mut self, names: &[impl AsRef<str>]) {
        let queries = names
            .iter()
            .map(|name| query(name.as_ref(), RecordType::A).to_vec().unwrap());
        self.0
            .write_all(&queries.flat_map(|query| frame(&query)).collect::<Vec<_>>())
            .unwrap();
    }

    fn receive(&mut self) -> Reply {
        let mut length = [0; 2];
        self.0.read_exact(&mut length).unwrap();
        let mut message = vec![0; u16::from_be_bytes(length).into()];
        self.0.read_exact(&mut message).unwrap();
        Reply::decode(message).unwrap()
    }

    #[track_caller]
    fn assert_resolves(&mut self) {
        self.send(&[WEB]);
        assert_eq!(self.receive().addresses(), [address_of(WEB)]);
    }
}

fn kdig(gateway: &Gateway, mode: &str, arguments: &[&str]) -> String {
    let port = if mode == "+tls" { TLS_PORT } else { HTTPS_PORT };
    run_ok(
        command(&[], "kdig")
            .args([
                &format!("@{}", gateway.addr.ip()),
                "-p",
                &port.to_string(),
                mode,
                "+timeout=20",
                "+retry=0",
            ])
            .args([
                format!("+tls-ca={}", certificate(gateway).display()),
                format!("+tls-hostname={HOST}"),
            ])
            .args(arguments),
    )
}

/// One line for each of `paths`, with the status, and then the last body. They share one connection.
fn curl(gateway: &Gateway, arguments: &[&str], paths: &[&str]) -> (String, Vec<u8>) {
    let mut curl = command(&[], "curl");
    curl.args([
        "-q",
        "-sS",
        "--http2",
        "--noproxy",
        "*",
        "--max-time",
        "30",
        "--cacert",
        "cert.pem",
    ])
    .args([
        "--resolve",
        &format!("{HOST}:{HTTPS_PORT}:{}", gateway.addr.ip()),
    ])
    .args([
        "--write-out",
        "%{http_code} %{content_type} %{num_connects}\n",
    ])
    .args(arguments)
    .current_dir(gateway.dir());
    for path in paths {
        curl.args([
            "--output",
            "body",
            &format!("https://{HOST}:{HTTPS_PORT}{path}"),
        ]);
    }
    (
        run_ok(&mut curl),
        fs::read(gateway.dir().join("body")).unwrap(),
    )
}

#[test]
fn kdig_gets_whole_answers_from_consul_over_both() {
    if !require(&["openssl", "kdig", "consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    for index in 1..=120 {
        consul.register(
            "web",
            &format!("node{index}"),
            &format!("10.1.0.{index}"),
            &[],
        );
    }
    let gateway = start(consul.dns(), "");
    for mode in ["+tls", "+https", "+https-get"] {
        for qtype in ["A", "SRV"] {
            assert_eq!(
                kdig(&gateway, mode, &["+short", WEB, qtype])
                    .trim()
                    .lines()
                    .count(),
                120,
                "{mode} {qtype}"
            );
        }
        assert!(kdig(&gateway, mode, &["nothing.service.consul"]).contains("status: NXDOMAIN"));
        assert!(kdig(&gateway, mode, &["example.com"]).contains("status: REFUSED"));
    }
    assert_eq!(
        gateway.metric("dnsgate_queries_total", &[("transport", "tls")]),
        4.0
    );
    assert_eq!(
        gateway.metric("dnsgate_queries_total", &[("transport", "https")]),
        8.0
    );
    assert!(
        !gateway.log().contains("web.service"),
        "queries were logged"
    );
}

#[test]
fn dnstap_names_the_listener_that_was_asked() {
    if !require(&["openssl", "kdig", "dnstap"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = start(
        backend.addr,
        "[query_log]\ndnstap = \"unix://{dir}/dnstap.sock\"",
    );
    let mut collector = command(&[], "dnstap");
    collector
        .args(["-u", "dnstap.sock", "-j", "-w", "collected"])
        .current_dir(gateway.dir());
    let _collector = Process::spawn(&mut collector, &gateway.dir().join("collector.log"));
    for (mode, port) in [("+tls", TLS_PORT), ("+https", HTTPS_PORT)] {
        let expected = format!(r#""response_address":"{}""#, gateway.addr.ip());
        let is_expected = |line: &str| {
            line.contains(&expected) && line.contains(&format!(r#""response_port":{port}"#))
        };
        wait_until("the collector to have the query", || {
            kdig(&gateway, mode, &[WEB]);
            let collected = fs::read_to_string(gateway.dir().join("collected")).unwrap_or_default();
            collected.lines().any(is_expected)
        });
    }
}

#[test]
fn the_allow_list_holds_and_strangers_displace_nobody() {
    if !require(&["openssl", "kdig"]) {
        return;
    }
    let (backend, stranger) = (Backend::start(), Loopback::reserve());
    let settings = "max_connections = 1\n[server]\nallow = [\"127.0.0.1/32\"]\n[limits]\ntcp_idle_timeout = \"2m\"";
    let gateway = start(backend.addr, settings);
    let mut listed = Tls::open(&gateway);
    listed.assert_resolves();
    let _crowd: Vec<_> = (0..40)
        .map(|_| connect(stranger.ip, &gateway, TLS_PORT))
        .collect();
    for mode in ["+tls", "+https"] {
        assert!(
            kdig(&gateway, mode, &["-b", &stranger.ip.to_string(), WEB])
                .contains("status: REFUSED"),
            "{mode}"
        );
    }
    assert_eq!(backend.queries(), 1);
    listed.assert_resolves();
}

#[test]
fn tls_queries_are_pipelined_and_answered_after_a_half_close() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| match request.name.split('.').next() {
        Some("hung") => Response::silence(),
        _ => Response::after(Duration::from_millis(20), request.healthy()),
    });
    let gateway = start(backend.addr, "");
    let mut tls = Tls::open(&gateway);
    let names: Vec<_> = (0..200)
        .map(|index| format!("n{index}.service.consul"))
        .collect();
    tls.send(&["hung.service.consul"]);
    tls.0.write_all(&frame(b"no query")).unwrap();
    tls.send(&names);
    tls.0.sock.shutdown(Shutdown::Write).unwrap();
    let mut answered: Vec<_> = names
        .iter()
        .flat_map(|_| tls.receive().addresses())
        .collect();
    let mut expected: Vec<_> = names.iter().map(|name| address_of(name)).collect();
    answered.sort();
    expected.sort();
    assert_eq!(answered, expected);
}

#[test]
fn https_answers_each_mistake_with_its_status() {
    if !require(&["openssl", "curl"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = start(backend.addr, "https_path = \"/resolve\"");
    let mut padded = query(WEB, RecordType::A);
    padded
        .edns
        .as_mut()
        .unwrap()
        .options_mut()
        .insert(EdnsOption::Unknown(12, vec![0; 2000]));
    fs::write(gateway.dir().join("query"), padded.to_vec().unwrap()).unwrap();
    fs::write(gateway.dir().join("huge"), [0; 65_536]).unwrap();
    fs::write(gateway.dir().join("past-the-window"), [0; 400_000]).unwrap();
    let post = |body| {
        [
            "--header",
            "content-type: application/dns-message",
            "--header",
            "accept:",
            "--data-binary",
            body,
        ]
    };

    // Together these exceed HTTP/2's first flow-control window.
    let (lines, body) = curl(&gateway, &post("@query"), &["/resolve"; 100]);
    assert_eq!(
        lines,
        format!(
            "200 application/dns-message 1\n{}",
            "200 application/dns-message 0\n".repeat(99)
        )
    );
    assert_eq!(Reply::decode(body).unwrap().addresses(), [address_of(WEB)]);

    let spelled = [
        "--header",
        "content-type: Application/DNS-Message; x=1",
        "--header",
        "accept: APPLICATION/*",
    ];
    assert!(
        curl(
            &gateway,
            &[&spelled[..], &["--data-binary", "@query"]].concat(),
            &["/resolve"]
        )
        .0
        .starts_with("200")
    );

    for (status, arguments, path) in [
        ("404", &post("@query")[..], "/dns-query"),
        ("405", &["--request", "DELETE"], "/resolve"),
        ("405", &["--head"], "/resolve"),
        ("415", &["--data-binary", "@query"], "/resolve"),
        ("413", &post("@huge"), "/resolve"),
        ("413", &post("@past-the-window"), "/resolve"),
        ("400", &post("short"), "/resolve"),
        ("400", &[], "/resolve"),
        ("400", &[], "/resolve?dns=not+base64"),
    ] {
        let (line, _) = curl(&gateway, arguments, &[path]);
        assert!(
            line.starts_with(&format!("{status} text/plain")),
            "{arguments:?} {path}: {line}"
        );
    }

    for version in [
        &["--http1.1"][..],
        &["--http1.1", "--no-alpn"],
        &["--http1.0"],
    ] {
        let (line, body) = curl(
            &gateway,
            &[version, &post("@query")].concat(),
            &["/resolve"],
        );
        assert!(line.starts_with("505 text/plain"), "{version:?}: {line}");
        assert!(String::from_utf8(body).unwrap().contains("needs HTTP/2"));
    }
}

#[test]
fn dnsperf_gets_every_one_of_many_https_answers_that_are_ready_together() {
    if !require(&["openssl", "dnsperf"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| Response::after(Duration::from_millis(20), request.healthy()));
    let gateway = start(backend.addr, "");
    fs::write(
        gateway.dir().join("queries"),
        format!("{WEB} A\n").repeat(60),
    )
    .unwrap();
    let report = run_ok(
        command(&[], "dnsperf")
            .args([
                "-m",
                "doh",
                "-s",
                &gateway.addr.ip().to_string(),
                "-p",
                &HTTPS_PORT.to_string(),
            ])
            .args(["-O", &format!("doh-uri=https://{HOST}/dns-query")])
            .args(["-d", "queries", "-n", "1", "-q", "20", "-t", "10"])
            .current_dir(gateway.dir()),
    );
    assert!(report.contains("NOERROR 60 (100.00%)"), "{report}");
}

#[test]
fn a_reload_brings_a_new_certificate_and_a_bad_one_changes_nothing() {
    if !require(&["openssl", "kdig"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = start(backend.addr, "[limits]\ntcp_idle_timeout = \"2m\"");
    let mut old = Tls::open(&gateway);
    old.assert_resolves();
    let old_key = fs::read(gateway.dir().join("key.pem")).unwrap();
    let assert_both_serve = || {
        for mode in ["+tls", "+https"] {
            assert_eq!(
                kdig(&gateway, mode, &["+short", WEB]).trim(),
                address_of(WEB).to_string(),
                "{mode}"
            );
        }
    };

    certify(gateway.dir(), &["-newkey", "rsa:2048"]);
    let unverified = Tls::open(&gateway).0.write_all(b"x").unwrap_err();
    assert!(
        unverified.to_string().contains("certificate"),
        "{unverified}"
    );
    run_ok(&mut gateway.command(&["reload"]));
    assert_both_serve();
    old.assert_resolves();

    fs::write(gateway.dir().join("key.pem"), old_key).unwrap();
    let reload = gateway.cli(&["reload"]);
    assert!(
        !reload.success() && reload.stderr.contains("is not the key of"),
        "{reload}"
    );
    assert_both_serve();
}

#[test]
fn at_the_cap_the_connection_idle_longest_makes_room() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    let settings =
        "max_connections = 3\n[limits]\ntcp_idle_timeout = \"2m\"\ntcp_frame_timeout = \"1m\"";
    let gateway = start(backend.addr, settings);
    let [mut first, mut second, mut third] = [(); 3].map(|()| Tls::open(&gateway));
    second.assert_resolves();
    third.assert_resolves();
    first.assert_resolves();

    let mut silent = connect(LOOPBACK, &gateway, HTTPS_PORT);
    wait_closed(&mut second.0.sock);
    third.assert_resolves();
    first.assert_resolves();
    Tls::open(&gateway).assert_resolves();
    wait_closed(&mut silent);
    third.assert_resolves();
    assert_eq!(
        gateway.log().matches("at the cap of 3 connections").count(),
        1
    );
}

#[test]
fn idle_connections_time_out_and_a_waiting_one_does_not() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| Response::after(Duration::from_secs(3), request.healthy()));
    let gateway = start(
        backend.addr,
        "[limits]\ntcp_idle_timeout = \"2s\"\ntcp_frame_timeout = \"2s\"",
    );
    let silent = [TLS_PORT, HTTPS_PORT].map(|port| connect(LOOPBACK, &gateway, port));
    let mut half_written = Tls::open(&gateway);
    half_written.0.write_all(&[0, 40, 1]).unwrap();
    Tls::open(&gateway).assert_resolves();
    wait_closed(&mut half_written.0.sock);
    for mut stream in silent {
        wait_closed(&mut stream);
    }
}

#[test]
fn check_accepts_files_as_people_save_them_and_names_each_fault() {
    if !require(&["openssl"]) {
        return;
    }
    let gateway = Gateway::new(&config(Loopback::reserve().port(Backend::PORT), ""));
    let (cert_file, key_file) = (certificate(&gateway), gateway.dir().join("key.pem"));
    let fresh = |key_kind| {
        certify(gateway.dir(), key_kind);
        [&cert_file, &key_file].map(|path| fs::read_to_string(path).unwrap())
    };
    let [_, other_key] = fresh(ECDSA);
    let [weak_cert, weak_key] = fresh(&["-newkey", "rsa:1024"]);
    let [cert, key] = fresh(&["-newkey", "ed25519"]);
    let locked_key = run_ok(
        command(&[], "openssl")
            .args(["pkey", "-aes128", "-passout", "pass:x", "-in"])
            .arg(&key_file),
    );
    let check = |cert: &[u8], key: &[u8]| {
        fs::write(&cert_file, cert).unwrap();
        fs::write(&key_file, key).unwrap();
        gateway.cli(&["check"])
    };

    let from_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for (cert, key) in [
        (from_windows(&cert), from_windows(&key)),
        (format!("{key}{cert}"), format!("{cert}{key}")),
    ] {
        let checked = check(cert.as_bytes(), key.as_bytes());
        assert!(checked.success(), "{checked}");
    }
    let der = CertificateDer::from_pem_slice(cert.as_bytes()).unwrap();
    for (cert, key, setting, cause) in [
        (
            key.as_bytes(),
            key.as_str(),
            "cert_file",
            "holds no certificate",
        ),
        (&cert.as_bytes()[..100], &key, "cert_file", "damaged"),
        (&der, &key, "cert_file", "convert DER"),
        (cert.as_bytes(), &cert, "key_file", "holds no private key"),
        (cert.as_bytes(), &key[..60], "key_file", "damaged"),
        (cert.as_bytes(), &locked_key, "key_file", "passphrase"),
        (cert.as_bytes(), &other_key, "key_file", "is not the key of"),
        (weak_cert.as_bytes(), &weak_key, "key_file", "2048"),
    ] {
        let checked = check(cert, key.as_bytes());
        assert!(
            !checked.success()
                && checked.stderr.contains(setting)
                && checked.stderr.contains(cause),
            "{cause}: {checked}"
        );
    }
    fs::remove_file(&cert_file).unwrap();
    let checked = gateway.cli(&["check"]);
    assert!(
        !checked.success() && checked.stderr.contains("cert.pem"),
        "{checked}"
    );
}

#[test]
fn a_padded_query_gets_a_padded_reply_and_no_other_does() {
    if !require(&["openssl", "kdig"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = start(backend.addr, "");
    for mode in ["+tls", "+https"] {
        let padded = kdig(&gateway, mode, &["+padding", WEB]);
        assert!(
            padded.contains("Received 468 B") && padded.contains(&address_of(WEB).to_string()),
            "{padded}"
        );
        assert!(!kdig(&gateway, mode, &["+edns", "+nopadding", WEB]).contains("PADDING"));
    }
}

#[test]
fn a_stop_answers_what_it_has_read_and_closes_in_good_order() {
    if !require(&["openssl", "kdig"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| Response::after(Duration::from_secs(1), request.healthy()));
    let gateway = start(backend.addr, "");
    let [mut waiting, mut idle] = [(); 2].map(|()| Tls::open(&gateway));
    idle.0.flush().unwrap();
    waiting.send(&[WEB]);
    std::thread::scope(|scope| {
        let https = scope.spawn(|| kdig(&gateway, "+https", &["+short", "db.service.consul"]));
        let is_forwarded = |qname: &str| {
            backend
                .requests()
                .iter()
                .any(|request| request.name == qname)
        };
        wait_until("both to be forwarded", || {
            is_forwarded(WEB) && is_forwarded("db.service.consul")
        });
        gateway.signal("TERM");
        assert_eq!(
            https.join().unwrap().trim(),
            address_of("db.service.consul").to_string()
        );
    });
    assert_eq!(waiting.receive().addresses(), [address_of(WEB)]);
    // Without close_notify, these reads would fail.
    assert_eq!(
        [&mut waiting, &mut idle].map(|tls| tls.0.read(&mut [0]).unwrap()),
        [0, 0]
    );
    assert!(gateway.wait_exit().success());
}

#[test]
fn https_requests_that_span_a_stop_get_no_error_status() {
    if !require(&["openssl", "curl"]) {
        return;
    }
    let [backend, hung] = Backend::several();
    hung.script(|request| Response::after(Duration::from_secs(1), request.healthy()));
    let gateway = start(backend.addr, &zone("slow", &[hung.addr]));
    fs::write(
        gateway.dir().join("query"),
        query(WEB, RecordType::A).to_vec().unwrap(),
    )
    .unwrap();
    let mut curl = command(&[], "curl");
    curl.args([
        "-q",
        "-s",
        "--http2",
        "--noproxy",
        "*",
        "--cacert",
        "cert.pem",
        "--fail-early",
        "--rate",
        "100/s",
    ])
    .args([
        "--resolve",
        &format!("{HOST}:{HTTPS_PORT}:{}", gateway.addr.ip()),
        "--max-time",
        "3",
    ])
    .args([
        "--header",
        "content-type: application/dns-message",
        "--data-binary",
        "@query",
    ])
    .args([
        "--write-out",
        "%{stderr}%{http_code}\n",
        &format!("https://{HOST}:{HTTPS_PORT}/dns-query?[1-3000]"),
    ]);
    let statuses = std::thread::scope(|scope| {
        let statuses = scope.spawn(|| run(curl.current_dir(gateway.dir())).stderr);
        wait_until("some answers", || backend.queries() > 2);
        // This query keeps the workers finishing for a second.
        gateway
            .udp()
            .connect()
            .unwrap()
            .send(&query("web.service.slow", RecordType::A))
            .unwrap();
        wait_until("the slow query", || hung.queries() > 0);
        gateway.signal("TERM");
        statuses.join().unwrap()
    });
    assert!(
        statuses.starts_with("200") && statuses.lines().all(|it| ["200", "000"].contains(&it)),
        "{statuses}"
    );
}

#[test]
fn tls_clients_that_never_read_draw_on_the_same_budget() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| match (request.qtype, request.transport) {
        (RecordType::A, _) => request.healthy(),
        (_, Transport::Udp) => request.truncated(),
        _ => request.opaque(300, 58_000),
    });
    let limits =
        "[limits]\nstream_memory = '1MiB'\ntcp_idle_timeout = '2m'\ntcp_frame_timeout = '2m'";
    let gateway = start(backend.addr, limits);
    let queries = frame(&query("big.service.consul", OPAQUE).to_vec().unwrap()).repeat(100);
    let mut deaf: Vec<_> = (0..20).map(|_| Tls::open(&gateway)).collect();
    deaf.iter_mut()
        .for_each(|tls| tls.0.write_all(&queries).unwrap());
    let closed = || {
        gateway.metric(
            "dnsgate_host_shortages_total",
            &[("resource", "stream_memory")],
        )
    };
    wait_until("half to be closed", || closed() >= 10.0);
    Tls::open(&gateway).assert_resolves();
    drop(deaf);
    wait_until("the memory to be given back", || {
        gateway.metric("dnsgate_stream_memory_bytes", &[]) == 0.0
    });
}

#[test]
fn plain_dns_starts_without_the_certificate_and_each_new_one_is_taken_up() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = Gateway::start(&config(backend.addr, ""));
    gateway.udp().assert_resolves(WEB);
    assert!(
        gateway
            .cli(&["status"])
            .stdout
            .contains("encrypted.cert_file")
    );
    for count in 1..=2 {
        certify(gateway.dir(), ECDSA);
        wait_until("the certificate to be taken up", || {
            gateway.log().matches("took up").count() == count
        });
        wait_until("the fault to be gone", || {
            gateway.status()["credentials_error"].is_null()
        });
        Tls::open(&gateway).assert_resolves();
    }
}
