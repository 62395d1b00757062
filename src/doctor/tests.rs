//! Findings whose cause is slow or unreliable to bring about. `tests/host` has the others, on a real host.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use axum::{
    Json, Router,
    http::StatusCode,
    routing::{MethodRouter, get},
};
use serde_json::json;

use super::{
    Severity::{Note as Fine, Problem as Failure, Warning},
    *,
};
use crate::{
    admin::socket::ClientError,
    config::{ConsulConfig, ZoneConfig},
    consul::AgentClient,
    firewall::{NftError, TableStatus},
    observe::status::{BackendStatus, CacheStatus, Traffic, ZoneStatus},
};

/// Wildcard listeners on an IPv4 host at 10.0.0.2. `config` begins inside `[server]`.
fn scene(config: &str, status: Result<Status, ClientError>) -> Scene {
    let config = format!("[server]\nlisten = ['0.0.0.0:53', '[::]:53']\n{config}");
    let local = ["127.0.0.0/8", "10.0.0.2/32"]
        .iter()
        .map(|network| network.parse().unwrap())
        .collect();
    let has_cloud_ranges = config.contains("cloud_ranges");
    Scene {
        config: Config {
            has_cloud_ranges,
            ..toml_edit::de::from_str(&config).unwrap()
        },
        local,
        status,
    }
}

fn stopped(config: &str) -> Scene {
    scene(config, Err(ClientError::NotRunning("control.sock".into())))
}

fn healthy() -> Status {
    Status {
        identity: None,
        version: "1.2.3".into(),
        started: SystemTime::now(),
        uptime_seconds: 0.0,
        ready: true,
        draining: false,
        reason: "1 of 1 backends usable".into(),
        live: true,
        workers: 1,
        traffic: Traffic::default(),
        zones: Vec::new(),
        cache: CacheStatus {
            enabled: false,
            names: 0,
            bytes: 0,
            capacity_bytes: 0,
        },
        host: Default::default(),
        operation: Default::default(),
        nftables: TableStatus::default(),
        vips: Vec::new(),
        config_digest: String::new(),
        last_reload: None,
        credentials_error: None,
        last_cloud_query: Some(SystemTime::now()),
    }
}

fn api(url: &str) -> AgentClient {
    AgentClient::new(&ConsulConfig {
        http: Some(url.parse().unwrap()),
        ..ConsulConfig::default()
    })
    .unwrap()
}

/// Checks every finding of a step, in order: its level, and words of the line `message => remedy`.
#[track_caller]
fn assert_finds(step: DoctorStep, expected: &[(Severity, &str)]) {
    let fits = |(finding, (level, words)): (&StepFinding, &(Severity, &str))| {
        let line = format!(
            "{} => {}",
            finding.message,
            finding.remedy.as_deref().unwrap_or_default()
        );
        finding.status == *level && line.contains(words)
    };
    let found = step.findings;
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(fits),
        "{found:#?}"
    );
}

#[test]
fn a_sound_configuration_is_named_by_its_file_or_the_lack_of_one() {
    let config = Config::default();
    assert_finds(
        configuration(
            DoctorStep::new(""),
            Some(Path::new("my.toml")),
            &config,
            None,
        ),
        &[(Fine, "my.toml is valid")],
    );
    assert_finds(
        configuration(DoctorStep::new(""), None, &config, None),
        &[(Fine, "the defaults apply")],
    );
}

#[test]
fn a_stuck_worker_fails_and_its_blank_counts_are_not_believed() {
    assert_finds(
        gateway::process(&scene("", Ok(healthy()))),
        &[(Fine, "dnsgate 1.2.3 is running and ready")],
    );
    let stuck = scene(
        "",
        Ok(Status {
            live: false,
            last_cloud_query: None,
            ..healthy()
        }),
    );
    assert_finds(
        gateway::process(&stuck),
        &[(
            Failure,
            "a worker is stuck => sudo systemctl restart dnsgate",
        )],
    );
    assert_finds(gateway::forwarder(&stuck), &[]);
}

#[test]
fn a_gateway_that_gives_no_status_is_judged_by_the_cause() {
    for (error, expected) in [
        (
            ClientError::Denied("control.sock".into()),
            (Warning, "use control.sock => sudo dnsgate doctor"),
        ),
        (
            ClientError::Closed,
            (Warning, "stopping or restarting => run this again"),
        ),
        (
            ClientError::Unreadable("a field is missing".into()),
            (Failure, "a field is missing"),
        ),
    ] {
        let scene = scene("", Err(error));
        assert_finds(gateway::process(&scene), &[expected]);
    }
}

#[test]
fn ten_minutes_without_a_forwarder_is_a_warning() {
    let heard = |config, minutes: u64| {
        let last_cloud_query = Some(SystemTime::now() - Duration::from_secs(60 * minutes));
        gateway::forwarder(&scene(
            config,
            Ok(Status {
                last_cloud_query,
                ..healthy()
            }),
        ))
    };
    assert_finds(heard("", 9), &[(Fine, "last heard 9m")]);
    assert_finds(heard("", 10), &[(Warning, "last heard 10m")]);
    assert_finds(heard("cloud_ranges = []", 10), &[]);
    let unheard = |config, minutes: u64| {
        let status = Status {
            started: SystemTime::now() - Duration::from_secs(60 * minutes),
            last_cloud_query: None,
            ..healthy()
        };
        gateway::forwarder(&scene(config, Ok(status)))
    };
    let endpoint = "cloud_ranges = ['10.0.9.0/28']";
    assert_finds(unheard("", 10), &[]);
    assert_finds(unheard(endpoint, 9), &[(Fine, "has been heard since")]);
    assert_finds(unheard(endpoint, 10), &[(Warning, "has been heard since")]);
    assert_finds(
        heard("allow = ['35.199.192.0/24']", 9),
        &[(Warning, "lacks all or part of"), (Fine, "last heard")],
    );
}

#[test]
fn vips_that_cannot_be_checked_are_not_called_missing() {
    let step = gateway::vips(
        &stopped("vips = ['10.0.0.100']"),
        Some(io::Error::other("no netlink")),
    );
    assert_finds(
        step,
        &[(Warning, "cannot read the local routes: no netlink")],
    );
    assert_finds(
        gateway::vips(&stopped(""), None),
        &[(Fine, "none is configured")],
    );
}

#[test]
fn a_table_is_promised_only_by_a_gateway_that_has_yet_to_start() {
    let (enabled, empty) = ("[nftables]\nenabled = true", Ok(tables::Ruleset::default()));
    assert_finds(
        tables::ours(&stopped(enabled), &empty),
        &[(Fine, "will be installed")],
    );
    let frozen = scene(
        enabled,
        Err(ClientError::Silent("control.sock".into(), Duration::ZERO)),
    );
    assert_finds(tables::ours(&frozen, &empty), &[(Failure, "is missing")]);
    assert_finds(
        tables::ours(&stopped(""), &empty),
        &[(Fine, "nftables.enabled is false")],
    );
    let denied = tables::ours(&stopped(enabled), &Err(NftError::Denied));
    assert_finds(denied, &[(Warning, "=> sudo dnsgate doctor")]);
}

#[test]
fn ports_and_buffers_say_what_the_kernel_does_not_show() {
    let examine = |listeners, rmem_max| {
        let sockets = ports::HostSockets {
            listeners,
            owners: HashMap::new(),
            receive_buffers: HashMap::new(),
            rmem_max,
        };
        let scene = stopped("receive_buffer = '1MiB'");
        (
            ports::examine(&scene, &sockets, false),
            ports::buffers(&scene, &sockets),
        )
    };
    let (port, buffers) = examine(Err(io::Error::other("no /proc")), None);
    assert_finds(
        port,
        &[(Warning, "cannot list this host's sockets: no /proc")],
    );
    assert_finds(buffers, &[(Fine, "need CAP_NET_ADMIN")]);
    let (port, buffers) = examine(Ok(Vec::new()), Some(1 << 20));
    assert_finds(
        port,
        &[
            (Fine, "0.0.0.0:53 is free"),
            (Fine, "[::]:53 is not needed"),
        ],
    );
    assert_finds(buffers, &[(Fine, "net.core.rmem_max allows")]);
}

#[test]
fn stale_and_avoided_backends_and_notes_warn_and_an_empty_zone_fails() {
    let backend = |port: u16,
                   state: &str,
                   remedy: Option<&str>,
                   blamed: Option<&str>|
     -> BackendStatus {
        let entry = json!({
            "address": format!("10.0.0.3:{port}"), "origin": "configured", "state": state, "cause": "healthy",
            "health": state, "server": false, "drained": false, "maintenance": false, "away": false, "api_answers": false,
            "reason": "so it says", "remedy": remedy, "blamed": blamed, "since": "2026-01-01T00:00:00Z",
            "seconds_in_state": 0, "attempts": 0, "answers_used": 0, "errors": 0, "timeouts": 0,
        });
        serde_json::from_value(entry).unwrap()
    };
    let zone = |name: &str, notes, backends| ZoneStatus {
        name: name.parse().unwrap(),
        notes,
        traffic: Traffic::default(),
        backends,
        quiet_notes: Vec::new(),
        watch: None,
    };
    let ailing = vec![
        backend(1, "stale", Some("elect one"), None),
        backend(2, "good", None, Some("it timed out")),
    ];
    let zones = [
        zone("consul", Vec::new(), ailing),
        zone("corp", vec!["ns.corp is unknown".into()], Vec::new()),
    ];
    let expected = [
        (
            Warning,
            "10.0.0.3:1 of zone consul is stale: so it says => elect one",
        ),
        (
            Warning,
            "10.0.0.3:2 of zone consul passes its probe but is avoided: it timed out => dig @10.0.0.3 -p 2",
        ),
        (Failure, "zone corp has no backend"),
        (Warning, "zone corp: ns.corp is unknown"),
    ];
    assert_finds(backends::examine(&zones), &expected);
}

#[test]
fn a_recursor_is_this_gateway_only_if_the_agent_would_reach_it_there() {
    let (loops, sound) = (
        (Failure, "which is this gateway"),
        (Fine, "no name of zone consul loops back"),
    );
    for (config, agent, recursor, expected) in [
        ("", "10.0.0.2", "127.0.0.1", loops),
        ("", "10.0.0.3", "127.0.0.1", sound),
        ("", "10.0.0.3", "10.0.0.2", loops),
        ("", "10.0.0.3", "10.0.0.2:5353", sound),
        ("", "10.0.0.2", "127.0.0.54", sound),
        ("vips = ['10.0.0.100']", "10.0.0.3", "10.0.0.100:53", loops),
        (
            "[[zones]]\nname = '.'\nkind = 'dns'",
            "10.0.0.3",
            "10.0.0.2",
            sound,
        ),
        (
            "",
            "10.0.0.3",
            "resolver.test",
            (Warning, "is not an address, so it is not checked"),
        ),
    ] {
        let dns = json!({ "DNSRecursors": [recursor], "DNSDomain": "consul." });
        let reply =
            serde_json::from_value(json!({ "DebugConfig": dns, "Member": { "Addr": agent } }))
                .unwrap();
        let (mut step, api) = (
            DoctorStep::new("recursors"),
            api(&format!("http://{agent}:8500")),
        );
        recursors::judge(
            &mut step,
            &stopped(config),
            &ZoneConfig::default(),
            &api,
            &reply,
        );
        assert_finds(step, &[expected]);
    }
}

#[tokio::test]
async fn consul_is_not_asked_about_an_ordinary_resolver() {
    let agents::AgentSteps { recursors, catalog } =
        agents::examine(&stopped("[[zones]]\nname = '.'\nkind = 'dns'"), &[]).await;
    assert_finds(recursors, &[(Fine, "no zone is Consul's")]);
    assert_finds(catalog, &[(Fine, "no zone is Consul's")]);
}

/// Judges a catalog of one node and one service, whose instances `service` gives.
async fn judge_catalog(service: MethodRouter, time_limit: Duration) -> DoctorStep {
    let routes = Router::new()
        .route(
            "/v1/catalog/nodes",
            get(async || Json(json!([{ "Node": "n", "Address": "10.0.0.3" }]))),
        )
        .route(
            "/v1/catalog/services",
            get(async || Json(json!({ "consul": [] }))),
        )
        .route("/v1/catalog/service/consul", service);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = api(&format!("http://{}", listener.local_addr().unwrap()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let mut step = DoctorStep::new("catalog");
    catalog::judge(&mut step, &client, time_limit)
        .await
        .unwrap();
    step
}

#[tokio::test]
async fn a_slow_catalog_is_told_from_a_failing_one() {
    let slow = judge_catalog(get(std::future::pending::<()>), Duration::from_millis(50)).await;
    assert_finds(
        slow,
        &[(Warning, "1 of 1 services could not be read in time")],
    );
    let failing = judge_catalog(
        get(async || (StatusCode::INTERNAL_SERVER_ERROR, "no leader")),
        Duration::MAX,
    )
    .await;
    assert_finds(
        failing,
        &[(Warning, "answered 500 (no leader) => read the agent's log")],
    );
}
