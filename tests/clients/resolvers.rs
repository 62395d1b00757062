//! The resolvers inside programs.

use std::{net::IpAddr, path::Path};

use crate::{site::*, support::*};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

fn resolv_conf(server: IpAddr) -> String {
    format!("nameserver {server}\nsearch consul service.consul\n")
}

/// Holds a C library to Consul's results, and returns how many instances of `big` it finds through the gateway.
fn check_c_library(site: &Site, compiler: &str) -> usize {
    let program = site.gateway.dir().join("lookup");
    run_ok(
        command(&[], compiler)
            .arg(Path::new(SOURCES).join("lookup.c"))
            .arg("-o")
            .arg(&program),
    );
    let look_up = |server, names: &[&str]| {
        let files = [
            ("/etc/resolv.conf", &*resolv_conf(server)),
            ("/etc/nsswitch.conf", "hosts: dns\n"),
        ];
        sorted_lines(&run_ok(site.with_files(&files, &program).args(names)))
    };
    let names = [
        "db",
        "db-1.node.dc1.consul.",
        "nothing.service.consul.",
        "primary.db.service.consul.",
        "six",
    ];
    let expected = [
        "db 10.1.0.1",
        "db 10.1.0.2",
        "db-1.node.dc1.consul. 10.1.0.1",
        "nothing.service.consul. missing",
        "primary.db.service.consul. 10.1.0.1",
        "six fd00::6",
    ];
    assert_eq!(site.same(|server| look_up(server, &names)), expected);
    look_up(GATEWAY, &["big"])
        .iter()
        .filter(|line| line.starts_with("big 10.2.0."))
        .count()
}

#[test]
fn glibc() {
    at_site(&["cc"], |site| {
        assert_eq!(check_c_library(site, "cc"), INSTANCES)
    });
}

#[test]
fn musl() {
    at_site(&["musl-gcc"], |site| {
        assert!(
            check_c_library(site, "musl-gcc") >= 3,
            "fewer than Consul gives"
        )
    });
}

#[test]
fn nslookup() {
    at_site(&["nslookup"], |site| {
        let look_up = |resolv_conf: &str, arguments: &[&str]| {
            run(site
                .with_files(&[("/etc/resolv.conf", resolv_conf)], "nslookup")
                .args(arguments))
            .stdout
        };
        for (arguments, expected) in [
            (&["db"][..], "Address: 10.1.0.2"),
            (
                &["-type=SRV", "db.service.consul."],
                "8080 db-1.node.dc1.consul",
            ),
            (&["nothing.service.consul."], "NXDOMAIN"),
        ] {
            let lines = site.same(|server| {
                let mut lines = sorted_lines(&look_up(&resolv_conf(server), arguments));
                lines.retain(|line| !line.is_empty() && !line.contains(&server.to_string()));
                lines
            });
            assert!(
                lines.iter().any(|line| line.contains(expected)),
                "{lines:#?}"
            );
        }

        let second = Backend::start_at(([127, 0, 0, 2], 53).into());
        let printed = look_up(
            &format!("nameserver {GATEWAY}\nnameserver 127.0.0.2\n"),
            &["db.service.consul."],
        );
        assert!(
            printed.contains("10.1.0.1") && second.queries() == 0,
            "{printed}"
        );
    });
}

#[test]
fn jndi() {
    at_site(&["java", "javac"], |site| {
        let classes = site.gateway.dir();
        run_ok(
            command(&[], "javac")
                .arg("-d")
                .arg(classes)
                .arg(Path::new(SOURCES).join("Lookup.java")),
        );
        let look_up = |server, questions: &[&str]| {
            let mut java = site.with_files(&[("/etc/resolv.conf", &resolv_conf(server))], "java");
            sorted_lines(&run_ok(
                java.arg("-cp").arg(classes).arg("Lookup").args(questions),
            ))
        };
        let questions = [
            "_db._primary.service.consul/SRV",
            "db.service.consul/A,AAAA",
            "nothing.service.consul/A",
        ];
        let expected = [
            "_db._primary.service.consul/SRV 1 1 8080 db-1.node.dc1.consul.",
            "db.service.consul/A,AAAA 10.1.0.1",
            "db.service.consul/A,AAAA 10.1.0.2",
            "nothing.service.consul/A missing",
        ];
        assert_eq!(site.same(|server| look_up(server, &questions)), expected);
        assert_eq!(
            look_up(GATEWAY, &["big.service.consul/SRV"]).len(),
            INSTANCES
        );
    });
}
