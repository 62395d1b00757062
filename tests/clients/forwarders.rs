//! Forwarders before the gateway, configured as `docs/clients.md` says, and one behind it.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    process::Command,
    time::Duration,
};

use crate::{site::*, support::*};

/// Where systemd-resolved listens, and so the others too.
const FORWARDER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53)), 53);

fn start(site: &Site, mut command: Command) -> Process {
    let log = site.gateway.dir().join("forwarder.log");
    let process = Process::spawn(&mut command, &log);
    let client = Client::new(Transport::Tcp, FORWARDER).timeout(Duration::from_secs(1));
    wait_until("the forwarder", || {
        assert_eq!(
            process.exit_status(),
            None,
            "{}",
            fs::read_to_string(&log).unwrap()
        );
        client
            .try_ask("consul.service.consul", RecordType::A)
            .is_ok_and(|reply| !reply.answers.is_empty())
    });
    process
}

fn result(transport: Transport, qname: &str, qtype: RecordType) -> (ResponseCode, Vec<String>) {
    let reply = Client::new(transport, FORWARDER).ask(qname, qtype);
    let records: String = reply
        .answers
        .iter()
        .map(|record| format!("{}\n", record.data))
        .collect();
    (reply.rcode(), sorted_lines(&records))
}

fn check(site: &Site, forwarder: impl Fn(IpAddr) -> Command) {
    use {RecordType::*, ResponseCode::*};
    let cases = [
        ("db.service.consul", A, NoError, 2),
        ("Primary.DB.service.dc1.consul", A, NoError, 1),
        ("_db._tcp.service.consul", SRV, NoError, 2),
        ("six.service.consul", AAAA, NoError, 1),
        ("db.service.consul", AAAA, NoError, 0),
        ("db-1.node.consul", A, NoError, 1),
        ("nothing.service.consul", A, NXDomain, 0),
        ("db.consul", A, NXDomain, 0),
    ];
    let results = site.same(|server| {
        let _forwarder = start(site, forwarder(server));
        TRANSPORTS.map(|transport| cases.map(|(qname, qtype, ..)| result(transport, qname, qtype)))
    });
    for ((qname, _, rcode, count), (got, records)) in
        cases.iter().cycle().zip(results.as_flattened())
    {
        assert_eq!((got, records.len()), (rcode, *count), "{qname}");
    }
    let _forwarder = start(site, forwarder(GATEWAY));
    for qtype in ["A", "SRV"] {
        let printed = dig(&[], FORWARDER, &["+short", "big.service.consul", qtype]);
        assert_eq!(printed.lines().count(), INSTANCES, "{printed}");
    }
}

fn dnsmasq_with(site: &Site, config: &str, flags: &[&str]) -> Command {
    let own = "no-resolv\nno-hosts\nbind-interfaces\nlisten-address=127.0.0.53\nstop-dns-rebind\n";
    let file = site.file("dnsmasq.conf", &format!("{own}{config}"));
    let mut dnsmasq = command(&[], "dnsmasq");
    dnsmasq
        .args(flags)
        .arg(format!("--conf-file={}", file.display()));
    dnsmasq
}

fn unbound_with(site: &Site, config: &str) -> Command {
    let own = "server:\n interface: 127.0.0.53\n username: \"\"\n chroot: \"\"\n directory: \"\"\n pidfile: \"\"\n \
               use-syslog: no\n private-address: 10.0.0.0/8\n";
    let mut unbound = command(&[], "unbound");
    unbound
        .args(["-d", "-c"])
        .arg(site.file("unbound.conf", &format!("{own}{config}")));
    unbound
}

#[test]
fn systemd_resolved() {
    at_site(&["systemd-resolved"], |site| {
        check(site, |server| {
            let files = [
                (
                    "/etc/passwd",
                    "root:x:0:0::/:/bin/sh\nsystemd-resolve:x:65534:65534::/:/bin/false\n",
                ),
                ("/etc/resolv.conf", ""),
                (
                    "/run/systemd/resolved.conf.d/consul.conf",
                    &example("systemd-resolved", server),
                ),
            ];
            site.with_files(&files, "systemd-resolved")
        });
    });
}

#[test]
fn dnsmasq() {
    at_site(&["dnsmasq"], |site| {
        check(site, |server| {
            dnsmasq_with(site, &example("dnsmasq", server), &["--no-daemon"])
        })
    });
}

#[test]
fn unbound() {
    at_site(&["unbound"], |site| {
        check(site, |server| {
            unbound_with(site, &example("Unbound", server))
        });

        let stub = example("Unbound", GATEWAY).replace("forward-", "stub-");
        let _unbound = start(
            site,
            unbound_with(site, &format!(" qname-minimisation-strict: yes\n{stub}")),
        );
        assert_eq!(
            result(
                Transport::Udp,
                "primary.db.service.dc1.consul",
                RecordType::A
            )
            .1,
            ["10.1.0.1"]
        );
    });
}

/// Unbound asks for each name on the way down, and gives up on all that lies below an NXDOMAIN.
#[test]
fn unbound_reaches_fixed_records_in_a_delegated_domain() {
    at_site(&["unbound"], |site| {
        let record = |name, rtype, value| {
            format!("[[records]]\nname = '{name}'\ntype = '{rtype}'\nvalues = '{value}'\n")
        };
        let records = [
            record("consul", "NS", "gw.consul"),
            record("gw.consul", "A", &GATEWAY.to_string()),
            record("master.pg.service.consul", "A", "192.0.2.1"),
            record("*.apps.consul", "A", "192.0.2.2"),
        ];
        site.gateway
            .write_config(&Site::gateway_config(&records.concat()));
        assert!(site.gateway.cli(&["reload"]).success());
        let config = format!(
            " qname-minimisation-strict: yes\n private-domain: consul\n module-config: iterator\n\
             stub-zone:\n name: consul\n stub-addr: {GATEWAY}\n stub-prime: yes\n"
        );
        let _unbound = start(site, unbound_with(site, &config));
        for (qname, qtype, expected) in [
            ("consul", RecordType::NS, &["gw.consul."][..]),
            ("master.pg.service.consul", RecordType::A, &["192.0.2.1"]),
            ("master.pg.service.consul", RecordType::AAAA, &[]),
            ("a.b.apps.consul", RecordType::A, &["192.0.2.2"]),
            ("primary.db.service.consul", RecordType::A, &["10.1.0.1"]),
        ] {
            let (rcode, records) = result(Transport::Udp, qname, qtype);
            assert_eq!(rcode, ResponseCode::NoError, "{qname}");
            assert_eq!(records, expected, "{qname}");
        }
    });
}

#[test]
fn coredns() {
    at_site(&["coredns"], |site| {
        check(site, |server| {
            let corefile = example("CoreDNS", server).replacen('{', "{\n    bind 127.0.0.53", 1);
            let mut coredns = command(&[], "coredns");
            coredns.arg("-conf").arg(site.file("Corefile", &corefile));
            coredns
        });
    });
}

#[test]
fn dnsmasq_between_the_gateway_and_consul_costs_no_record() {
    at_site(&["dnsmasq"], |site| {
        // With --no-daemon it would serve nobody else while the gateway keeps a TCP connection open.
        let flags = ["--keep-in-foreground", "--pid-file=", "--user=root"];
        let _dnsmasq = start(
            site,
            dnsmasq_with(site, &example("dnsmasq", CONSUL), &flags),
        );
        let gateway = Gateway::start(&zone("consul", &[FORWARDER]));
        for qtype in [RecordType::A, RecordType::SRV] {
            assert_eq!(
                gateway.tcp().ask("big.service.consul", qtype).answers.len(),
                INSTANCES,
                "{qtype}"
            );
        }
    });
}
