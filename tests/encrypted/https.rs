//! What is particular to HTTP: its statuses, and many streams on one connection.

use std::fs;
use std::time::Duration;

use hickory_proto::rr::rdata::opt::EdnsOption;

use super::*;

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
