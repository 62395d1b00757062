//! Backends from Raft's list, from the saved list, and from host names.

use std::{
    fmt::Display,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::*;

fn saved_list(gateway: &Gateway) -> PathBuf {
    gateway.dir().join("state/servers-consul.json")
}

#[track_caller]
pub fn wait_saved(gateway: &Gateway, value: impl Display) {
    let entry = format!("\"{value}\"");
    wait_until("the list to be saved", || {
        fs::read_to_string(saved_list(gateway)).is_ok_and(|list| list.contains(&entry))
    });
}

#[test]
fn servers_come_and_go_after_the_first_agent_freezes_and_outlast_a_restart() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster();
    let mut gateway = started(&with_api("consul", &[servers[2].dns()]));
    assert_eq!(
        wait_healthy(&gateway, servers[0].dns())["origin"],
        "catalog"
    );
    wait_healthy(&gateway, servers[1].dns());
    assert_eq!(gateway.backends().len(), 3);

    // The configured agent would never tell of the newcomer.
    servers[2].signal("STOP");
    gateway.wait_state(servers[2].dns(), "down");
    let newcomer = Consul::new(json!({ "retry_join": [servers[0].join_address()] })).spawned();
    wait_until("the join", || newcomer.log().contains("(LAN) joined"));
    let joined = Instant::now();
    wait_healthy(&gateway, newcomer.dns());
    println!("in use {:?} after joining", joined.elapsed());
    wait_saved(&gateway, newcomer.ip);

    newcomer.api("PUT", "/v1/agent/leave", Value::Null);
    wait_until("it to be dropped", || {
        gateway.backend(newcomer.dns()).is_none()
    });
    gateway.wait_log("is no longer listed");

    servers[2].kill();
    gateway.spawn();
    gateway.wait_ready();
    wait_answer(gateway.udp(), WEB, WEB_ADDRESS);
}

#[test]
fn a_damaged_list_is_reported_and_replaced_and_an_error_keeps_the_new_one() {
    if !require(&["consul"]) {
        return;
    }
    let (mut server, other) = (lone_server(), Backend::start());
    let proxy = ApiProxy::start(server.ip, server.http());
    let api = with_raft_listing(&proxy, &[server.ip, other.addr.ip()]);
    let mut gateway = Gateway::new(&(zone("consul", &[server.dns()]) + &api));
    fs::create_dir(gateway.dir().join("state")).unwrap();
    fs::write(saved_list(&gateway), "{\"version\":1,\"serv").unwrap();
    gateway.spawn();
    gateway.wait_log("servers-consul.json, is ignored: it is damaged");
    gateway.wait_ready();
    wait_saved(&gateway, server.ip);
    wait_until("the note to go", || notes(&gateway) == "[]");

    server.kill();
    drop(proxy);
    wait_note(&gateway, "servers cannot be discovered");
    assert_eq!(gateway.wait_state(other.addr, "good")["origin"], "catalog");
    gateway.spawn();
    gateway.wait_ready();
    assert_eq!(
        gateway.wait_state(other.addr, "good")["origin"],
        "saved_list"
    );
}

/// Answers every request with an empty list, and keeps the first line and the token of each.
struct Eavesdropper(Arc<Mutex<Vec<String>>>);

impl Eavesdropper {
    fn start(address: SocketAddr) -> Self {
        let (listener, heard) = (
            TcpListener::bind(address).unwrap(),
            Arc::<Mutex<Vec<_>>>::default(),
        );
        let requests = heard.clone();
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                requests.lock().unwrap().push(head);
                let _ = client
                    .write_all(ApiProxy::reply(200, "Connection: close\r\n", "[]").as_bytes());
            }
        });
        Self(heard)
    }

    /// Forgets what it has heard, and waits for more.
    #[track_caller]
    fn gets_token(&self) -> bool {
        self.0.lock().unwrap().clear();
        wait_until("requests", || self.0.lock().unwrap().len() >= 5);
        self.0
            .lock()
            .unwrap()
            .iter()
            .any(|head| head.contains(MASTER_TOKEN))
    }
}

fn with_saved_list(config: &str, list: &Value) -> Gateway {
    let gateway =
        Gateway::new(&(QUICK_PROBES.to_owned() + config)).env("CONSUL_HTTP_TOKEN", MASTER_TOKEN);
    fs::create_dir(gateway.dir().join("state")).unwrap();
    fs::write(saved_list(&gateway), list.to_string()).unwrap();
    live(gateway)
}

#[test]
fn a_host_that_registers_itself_as_consul_is_no_backend_and_leaves_an_old_saved_list() {
    if !require(&["consul"]) {
        return;
    }
    let (server, impostor) = (server_with_acls(MASTER_TOKEN), Backend::start());
    server.register("consul", "impostor", &impostor.addr.ip().to_string(), &[]);
    let config = with_api("consul", &[server.dns()]);
    let gateway = started(&config);
    wait_saved(&gateway, server.ip);
    let backend = wait_for("the node's name", || {
        gateway
            .backend(server.dns())
            .filter(|it| it["node"].is_string())
    });
    assert_eq!(
        (&backend["server"], &backend["node"]),
        (&json!(true), &server.config["node_name"])
    );
    assert_eq!((gateway.backends().len(), impostor.probes()), (1, 0));

    let gateway = with_saved_list(
        &config,
        &json!({ "version": 1, "servers": [impostor.addr.ip()] }),
    );
    wait_until("Raft's list", || gateway.backend(impostor.addr).is_none());
    wait_until("version 2", || {
        let saved: Value =
            serde_json::from_str(&fs::read_to_string(saved_list(&gateway)).unwrap()).unwrap();
        (&saved["version"], &saved["servers"]) == (&json!(2), &json!([server.ip]))
    });
}

#[test]
fn the_token_goes_only_to_servers_that_raft_has_listed_and_never_off_a_loopback_api() {
    if !require(&["consul"]) {
        return;
    }
    in_own_network(|| {
        let (server, other) = (lone_server(), Backend::start());
        // An address that is not loopback, and that leads nowhere outside this namespace.
        let lan = ip("192.0.2.1");
        run_ok(command(&[], "ip").args(["address", "add", "192.0.2.1/32", "dev", "lo"]));
        let listener = Eavesdropper::start((other.addr.ip(), ApiProxy::PORT).into());
        let zone = zone("consul", &[server.dns()]);
        let proxy = ApiProxy::start(lan, server.http());
        let saved = |version| json!({ "version": version, "servers": [other.addr.ip()] });

        // An empty list confirms nothing and removes nothing.
        let config = zone.clone() + &with_raft_listing(&proxy, &[]);
        let gateway = with_saved_list(&config, &saved(1));
        assert_eq!(
            gateway.wait_state(other.addr, "good")["origin"],
            "saved_list"
        );
        wait_note(&gateway, "Raft lists none");
        assert!(!listener.gets_token(), "before Raft listed it");
        assert_eq!(
            fs::read_to_string(saved_list(&gateway)).unwrap(),
            saved(1).to_string()
        );
        with_raft_listing(&proxy, &[other.addr.ip()]);
        wait_until("the token, once Raft lists it", || listener.gets_token());
        drop(gateway);

        with_raft_listing(&proxy, &[]);
        let gateway = with_saved_list(&config, &saved(2));
        gateway.wait_state(other.addr, "good");
        assert!(listener.gets_token(), "from a confirmed list");
        drop(gateway);

        let proxy = ApiProxy::start(server.ip, server.http());
        let config = zone + &with_raft_listing(&proxy, &[server.ip, other.addr.ip()]);
        let gateway = with_saved_list(&config, &saved(2));
        wait_until("Raft's list", || {
            gateway.wait_state(other.addr, "good")["origin"] == "catalog"
        });
        assert!(!listener.gets_token(), "beside a loopback API");
    });
}

#[test]
fn an_empty_reply_ends_no_maintenance_and_a_reload_to_another_cluster_forgets_the_servers() {
    if !require(&["consul"]) {
        return;
    }
    let (server, [other, elsewhere]) = (lone_server(), Backend::several());
    let check =
        json!({ "CheckID": "_node_maintenance", "Name": "maintenance", "Status": "critical" });
    let entry = json!({ "Node": "other", "Address": other.addr.ip(), "Service": { "Service": "consul" }, "Check": check });
    server.api("PUT", "/v1/catalog/register", entry);
    let proxy = ApiProxy::start(server.ip, server.http());
    let api = with_raft_listing(&proxy, &[server.ip, other.addr.ip()]);
    let gateway = started(&(QUICK_PROBES.to_owned() + &zone("consul", &[server.dns()]) + &api));
    let is_drained = || {
        gateway
            .backend(other.addr)
            .is_some_and(|it| it["drained"] == true)
    };
    wait_until("the drain", is_drained);
    let peers = json!([
        SocketAddr::new(server.ip, 8300),
        SocketAddr::new(other.addr.ip(), 8300)
    ])
    .to_string();
    proxy.script(move |path| match path {
        "/v1/status/peers" => Some(ApiProxy::reply(200, "", &peers)),
        "/v1/health/service/consul?stale" => Some(ApiProxy::reply(200, "", "[]")),
        _ => None,
    });
    wait_note(&gateway, "maintenance mode are unknown");
    assert!(is_drained());

    gateway.write_config(&with_api("consul", &[elsewhere.addr]));
    run_ok(&mut gateway.command(&["reload"]));
    assert_eq!(gateway.backends().len(), 1);
}

#[test]
fn bind_addresses_and_the_gateway_itself_are_skipped() {
    if !require(&["consul"]) {
        return;
    }
    // Should the guard fail, a probe of 0.0.0.0 must reach nothing outside the test.
    in_own_network(|| {
        let server = lone_server();
        let listen = format!("[server]\nlisten = [\"{{ip}}:{}\"]\n", Consul::DNS_PORT);
        let proxy = ApiProxy::start(server.ip, server.http());
        let gateway = started(
            &(listen + &zone("consul", &[server.dns()]) + &with_raft_listing(&proxy, &[server.ip])),
        );
        with_raft_listing(
            &proxy,
            &[
                ip("0.0.0.0"),
                ip("::ffff:0.0.0.0"),
                ip("::"),
                gateway.addr.ip(),
            ],
        );
        wait_note(&gateway, "this gateway's own listener");
        wait_note(
            &gateway,
            "0.0.0.0:18600, from Consul's list of servers, is skipped",
        );
        wait_note(
            &gateway,
            "[::]:18600, from Consul's list of servers, is skipped",
        );
        assert_eq!(gateway.backends().len(), 1);
    });
}

#[test]
fn a_host_name_may_resolve_late_change_and_fail_again() {
    if !require(&["mount", "curl"]) {
        return;
    }
    in_own_network(|| {
        let [a, b, c] = Backend::several();
        let hosts = tempfile::NamedTempFile::new().unwrap();
        let publish = |ips: &[IpAddr]| {
            fs::write(
                &hosts,
                ips.iter()
                    .map(|ip| format!("{ip} agents.test\n"))
                    .collect::<String>(),
            )
            .unwrap();
        };
        let mount = format!(
            "mount --bind {} /etc/hosts && exec \"$@\"",
            hosts.path().display()
        );
        let config = format!(
            "[health]\ninterval = \"100ms\"\n[[zones]]\nbackends = [\"agents.test:{}\"]",
            Backend::PORT
        );
        let gateway = Gateway::new(&config)
            .prefix(&["unshare", "--mount", "sh", "-c", &mount, "sh"])
            .spawned();
        gateway.wait_live();
        wait_note(&gateway, "agents.test does not resolve");
        assert_eq!(gateway.get("/ready").status, 503);

        publish(&[a.addr.ip(), b.addr.ip(), ip("0.0.0.0")]);
        assert_eq!(wait_healthy(&gateway, a.addr)["origin"], "host_name");
        wait_healthy(&gateway, b.addr);
        wait_note(&gateway, "from a host name, is skipped");
        gateway.wait_ready();

        publish(&[c.addr.ip()]);
        wait_healthy(&gateway, c.addr);
        assert_eq!(gateway.backends().len(), 1);

        publish(&[]);
        wait_note(&gateway, "its last addresses stay in use");
        wait_answer(gateway.udp(), WEB, &address_of(WEB).to_string());
    });
}
