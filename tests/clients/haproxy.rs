//! HAProxy fills a `server-template` from one UDP answer.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{IpAddr, TcpStream},
};

use crate::{site::*, support::*};

const STATS: &str = "127.0.0.1:9999";

fn start(site: &Site, server: IpAddr, payload_size: u16) -> Process {
    let example = example("HAProxy", server)
        .replace("_web.", "_big.")
        .replace("8192", &payload_size.to_string());
    let example = example.replace("hold valid 5s", "hold valid 5s\n    timeout resolve 100ms");
    let config = format!(
        "global\n    stats socket ipv4@{STATS}\n    maxconn 100\n{example}listen unused\n    bind 127.0.0.1:80\n"
    );
    let mut haproxy = command(&[], "haproxy");
    haproxy
        .args(["-db", "-f"])
        .arg(site.file("haproxy.cfg", &config));
    Process::spawn(&mut haproxy, &site.gateway.dir().join("haproxy.log"))
}

/// The addresses of the servers that HAProxy would use.
fn servers() -> BTreeSet<String> {
    const RUNNING: &str = "2";
    let mut state = String::new();
    if let Ok(mut socket) = TcpStream::connect(STATS) {
        socket.write_all(b"show servers state web\n").unwrap();
        socket.read_to_string(&mut state).unwrap();
    }
    let rows = state
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>());
    rows.filter(|row| row.get(5) == Some(&RUNNING) && row[4].starts_with("10.2."))
        .map(|row| row[4].into())
        .collect()
}

#[test]
fn a_server_template_gets_every_instance() {
    at_site(&["haproxy"], |site| {
        site.same(|server| {
            let _haproxy = start(site, server, 8192);
            wait_for("every server", || {
                Some(servers()).filter(|servers| servers.len() == INSTANCES)
            })
        });
    });
}

#[test]
fn a_subset_does_not_flap() {
    at_site(&["haproxy"], |site| {
        site.gateway
            .write_config(&Site::gateway_config("oversize = 'subset'"));
        run_ok(&mut site.gateway.command(&["reload"]));
        let _haproxy = start(site, GATEWAY, 1232);
        let after_more_answers = || {
            let answers = || {
                site.gateway
                    .metric("dnsgate_queries_total", &[("type", "SRV")])
            };
            let before = answers();
            wait_until("HAProxy to ask again", || answers() >= before + 3.0);
            servers()
        };
        let first = after_more_answers();
        assert!((10..INSTANCES).contains(&first.len()), "{first:?}");
        assert_eq!(after_more_answers(), first);
    });
}
