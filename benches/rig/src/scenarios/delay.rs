//! How long a change in Consul takes to show in watched answers, also when the watch cannot see it.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::consul::{self, Instance};
use crate::lab::{Core, Lab};
use crate::process::Process;
use crate::report::{Column, Row, Table};
use crate::subject::Setup;
use crate::subject::Subject::DnsgateWatch;
use crate::{dns, metrics};

/// Between the queries that look for a change.
const POLL: Duration = Duration::from_millis(2);
/// Twice the longest limit.
const GIVE_UP: Duration = Duration::from_secs(10);
/// Outlasts the answers that were asked just after a change, which are kept only briefly.
const SETTLED: Duration = Duration::from_millis(900);
/// After this long without a change, blocking queries have taken over from polling.
const QUIET: Duration = Duration::from_millis(2200);
const MOVED: Ipv4Addr = Ipv4Addr::new(10, 2, 0, 1);
const ANONYMOUS_TOKEN: &str = "acl/token/00000000-0000-0000-0000-000000000002";

const AFTER_QUIET: &str = "an instance moves after a quiet spell";
const FROZEN: &str = "an instance moves while the API is frozen";
const NO_INDEX: &str = "an ACL change hides a service";

pub fn delay(lab: &Lab) -> Result<Table> {
    let columns = [Column::new("Delay, ms", 0), Column::FAILED];
    let mut table = Table::new(
        "From a write to the changed answer, with three servers",
        &columns,
        Vec::new(),
    );
    if !lab.selects(DnsgateWatch) {
        return Ok(table);
    }
    let servers = consul::cluster(lab)?;
    let api = lab.fresh_address();
    let mut command = lab.command(Core::Any, std::env::current_exe()?);
    command.args([
        "proxy",
        &format!("0.0.0.0:{}", api.port()),
        &consul::api(&servers[0])?.port().to_string(),
    ]);
    let proxy = Process::spawn(command, api, lab.path("proxy.log"))?;
    let backends: Vec<_> = servers.iter().map(|server| server.address).collect();
    let setup = Setup {
        core: Core::Any,
        consul_api: Some(api),
        ..Setup::forwarding_to(&backends)
    };
    let gateway = DnsgateWatch.start(lab, &setup)?;

    let mut changes = Changes {
        consul: &servers[0],
        gateway: &gateway,
        proxy: &proxy,
        rows: Vec::new(),
    };
    (0..lab.options.rounds).try_for_each(|round| changes.make_each(round))?;
    table.rows = changes.rows;

    let is_seen = |row: &&Row| ![FROZEN, NO_INDEX].contains(&row.label.as_str());
    let seen = table
        .rows
        .iter()
        .filter(is_seen)
        .flat_map(|row| row.rounds.clone());
    let seen = Row {
        label: String::new(),
        rounds: seen.collect(),
    };
    let slowest = |label| table.row(label).map(|row| row.spread(0).1);
    let failed: f64 = table.rows.iter().map(|row| row.sum(1)).sum();
    for (claim, delay, limit) in [
        (
            "a change shows after a median of under 100 ms",
            Some(seen.median(0)),
            100.0,
        ),
        ("a change shows within 1 s", Some(seen.spread(0).1), 1000.0),
        ("with a frozen API, within 2 s", slowest(FROZEN), 2000.0),
        ("with no index moved, within 5 s", slowest(NO_INDEX), 5000.0),
    ] {
        table.judge(
            claim,
            delay.map(|delay| (format!("{delay:.0} ms"), delay <= limit)),
        );
    }
    table.judge("no query fails", Some((format!("{failed}"), failed == 0.0)));
    Ok(table)
}

struct Changes<'a> {
    consul: &'a Process,
    gateway: &'a Process,
    proxy: &'a Process,
    rows: Vec<Row>,
}

impl Changes<'_> {
    fn make_each(&mut self, round: usize) -> Result<()> {
        let (consul, proxy) = (self.consul, self.proxy);
        let (service, renamed) = (format!("web-{round}"), format!("renamed-{round}"));
        let first = Instance::on_node(&service, round);
        let failing = Instance {
            status: "critical",
            ..first.clone()
        };
        let node_moved = Instance {
            node_address: Ipv4Addr::new(10, 3, 0, 1),
            ..first.clone()
        };
        let moved = Instance {
            address: Some(MOVED),
            ..node_moved.clone()
        };
        let other = Instance {
            service: renamed.clone(),
            ..moved.clone()
        };

        self.time(
            "a service appears",
            &service,
            SETTLED,
            Some(first.node_address),
            || first.register(consul),
        )?;
        self.time("a check fails", &service, SETTLED, None, || {
            failing.register(consul)
        })?;
        self.time(
            "a check recovers",
            &service,
            SETTLED,
            Some(first.node_address),
            || first.register(consul),
        )?;
        let at_node = Some(node_moved.node_address);
        self.time(
            "a node changes its address",
            &service,
            SETTLED,
            at_node,
            || node_moved.register(consul),
        )?;
        self.time("an instance moves", &service, SETTLED, Some(MOVED), || {
            moved.register(consul)
        })?;
        self.time(AFTER_QUIET, &service, QUIET, at_node, || {
            node_moved.register(consul)
        })?;
        self.time(FROZEN, &service, SETTLED, Some(MOVED), || {
            proxy.signal(Signal::SIGSTOP)?;
            moved.register(consul)
        })?;
        proxy.signal(Signal::SIGCONT)?;
        self.time("an instance is renamed", &service, SETTLED, None, || {
            other.register(consul)
        })?;
        self.time("an instance is removed", &renamed, SETTLED, None, || {
            other.deregister(consul)
        })?;

        first.register(consul)?;
        let rules = format!(r#"service \"{service}\" {{ policy = \"deny\" }}"#);
        consul::put(
            consul,
            "acl/policy",
            &format!(r#"{{"Name": "{service}", "Rules": "{rules}"}}"#),
        )?;
        let hide = || {
            consul::put(
                consul,
                ANONYMOUS_TOKEN,
                &format!(r#"{{"Policies": [{{"Name": "{service}"}}]}}"#),
            )
        };
        self.time(NO_INDEX, &service, SETTLED, None, hide)
    }

    /// After `rest`, gets a watched answer stored, makes the change, and asks until the answer is `expected`.
    fn time(
        &mut self,
        label: &str,
        service: &str,
        rest: Duration,
        expected: Option<Ipv4Addr>,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let name = format!("{service}.service.consul");
        let ask = || address_of(self.gateway.address, &name);
        metrics::await_watch(self.gateway)?;
        thread::sleep(rest);
        let (start, before) = (Instant::now(), metrics::watched_answers(self.gateway)?);
        while metrics::watched_answers(self.gateway)? == before {
            ensure!(
                start.elapsed() < GIVE_UP,
                "{label}: {name} got no watched answer"
            );
            _ = ask();
        }
        ensure!(
            ask()? != expected,
            "{label}: {name} had the new answer before the change"
        );

        change().context(label.to_owned())?;
        let (changed, mut failed) = (Instant::now(), 0.0);
        while changed.elapsed() < GIVE_UP {
            match ask() {
                Ok(address) if address == expected => break,
                Ok(_) => {}
                Err(_) => failed += 1.0,
            }
            thread::sleep(POLL);
        }
        let values = vec![changed.elapsed().as_secs_f64() * 1e3, failed];
        match self.rows.iter_mut().find(|row| row.label == label) {
            Some(row) => row.rounds.push(values),
            None => self.rows.push(Row {
                label: label.into(),
                rounds: vec![values],
            }),
        }
        Ok(())
    }
}

/// The only address of `name`, or `None` for NXDOMAIN.
fn address_of(server: SocketAddr, name: &str) -> Result<Option<Ipv4Addr>> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    let (query, mut reply) = (dns::query(1, name), [0; 512]);
    socket.send_to(&query, server)?;
    let length = socket.recv(&mut reply)?;
    let reply = &reply[..length];
    if dns::is_nxdomain(reply) {
        return Ok(None);
    }
    Ok(Some(
        dns::only_address(reply, &query[dns::HEADER..])
            .context("neither an address nor NXDOMAIN")?
            .into(),
    ))
}
