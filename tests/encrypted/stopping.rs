//! What encrypted clients see when the gateway stops.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use super::*;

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
