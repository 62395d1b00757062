//! Who gets which answer, over both transports, and what is logged of it.

use std::fs;

use serde_json::json;

use super::*;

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
