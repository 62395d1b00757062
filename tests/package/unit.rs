//! The service as systemd sees it.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::wait_until;
use crate::*;

#[test]
fn it_runs_confined_and_reports_to_the_journal() {
    on_gateway(|host| {
        let verify = host.sh("systemd-analyze verify --man=no dnsgate.service");
        assert!(verify.success() && verify.stderr.is_empty(), "{verify}");
        host.sh_ok("systemd-analyze security --threshold=20 dnsgate.service");

        let process = host.service("MainPID");
        let identity = host.sh_ok(&format!(
            "stat -c %U /proc/{process}; grep CapEff /proc/{process}/status"
        ));
        assert_eq!(
            identity, "dnsgate\nCapEff:\t0000000000001400",
            "CAP_NET_BIND_SERVICE and CAP_NET_ADMIN"
        );
        wait_until("a status line", || !host.service("StatusText").is_empty());

        // Everything that reads or writes the host must work inside the sandbox.
        host.enable_table();
        host.edit_config("#[zones.consul]", "[zones.consul]");
        host.sh_ok(
            "printf '[query_log]\nfile = \"/var/log/dnsgate/queries.jsonl\"\n' >/etc/dnsgate/dnsgate.d/log.toml",
        );
        host.sh_ok("systemctl reload dnsgate; nft flush ruleset");
        wait_until("the table's repair", || host.has_table());
        wait_until("the saved servers", || {
            !host.sh_ok("ls /var/lib/dnsgate").is_empty()
        });
        assert!(
            host.sh_ok("curl --silent --fail 127.0.0.1:9153/metrics")
                .contains("process_start_time_seconds")
        );
        assert_answers("127.0.0.1:53");
        wait_until("the query log", || {
            host.sh_ok("cat /var/log/dnsgate/queries.jsonl")
                .contains("NOERROR")
        });
        host.sh_ok("setpriv --reuid=nobody --regid=dnsgate --clear-groups dnsgate log-level info");
        wait_until("the caller's user id", || {
            host.journal("dnsgate").contains("uid=65534")
        });
        assert!(
            !host
                .sh("setpriv --reuid=nobody --regid=nogroup --clear-groups dnsgate reload")
                .success()
        );

        host.consul.signal("STOP");
        let warnings = || host.sh_ok("journalctl --output=cat --unit=dnsgate --priority=warning");
        wait_until("a warning about the backend", || {
            warnings().contains("127.0.0.1:8600")
        });
        let journal = host.journal("dnsgate");
        assert!(
            !journal.contains('\x1b') && !journal.contains(&host.sh_ok("date +%FT")),
            "{journal}"
        );

        host.edit_config("[server]", "[log]\nformat = \"json\"\n[server]");
        host.restart();
        let newest = format!("journalctl --output=cat _PID={}", host.service("MainPID"));
        wait_until("a line of JSON", || !host.sh_ok(&newest).is_empty());
        for line in host.sh_ok(&newest).lines() {
            assert!(
                line.parse::<Value>().is_ok_and(|line| line.is_object()),
                "{line}"
            );
        }
    });
}

#[test]
fn a_taken_port_slows_the_restarts_and_its_holder_is_named() {
    on_gateway(|host| {
        host.sh_ok("systemctl stop dnsgate");
        host.sh_ok("systemd-run --unit=squatter systemd-socket-activate --listen=0.0.0.0:53 true");
        wait_until("the port to be taken", || {
            host.journal("squatter").contains("Listening on")
        });
        assert!(!host.sh("systemctl start dnsgate").success());

        let began = Instant::now();
        wait_until("three restarts", || {
            host.service("NRestarts").parse::<u32>().unwrap() >= 3
        });
        assert!(
            began.elapsed() > Duration::from_secs(2),
            "the waits are 1 s and 2 s"
        );
        wait_until("the holder's name", || {
            host.service("StatusText")
                .contains("in use by \"squatter.service\"")
        });
        host.sh_ok("systemctl stop squatter; systemctl restart dnsgate");
        assert_answers("127.0.0.1:53");
    });
}

#[test]
fn the_watchdog_replaces_a_frozen_process() {
    on_gateway(|host| {
        host.override_unit("WatchdogSec=2s\nTimeoutAbortSec=1s\nLimitCORE=0");
        host.restart();
        let first = host.service("WatchdogTimestampMonotonic");
        wait_until("a sign of life", || {
            host.service("WatchdogTimestampMonotonic") != first
        });

        host.replace_process(|| {
            drop(host.sh_ok("systemctl kill --kill-who=main --signal=STOP dnsgate"))
        });
        assert!(host.journal("dnsgate").contains("Watchdog timeout"));
        assert_answers("127.0.0.1:53");
    });
}
