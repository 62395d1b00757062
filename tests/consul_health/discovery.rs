//! Backends from the catalog, from the saved list, and from host names.

use std::{fs, path::PathBuf, time::Instant};

use super::*;

fn saved_list(gateway: &Gateway) -> PathBuf {
    gateway.dir().join("state/servers-consul.json")
}

#[track_caller]
fn wait_saved(gateway: &Gateway, server: &Consul) {
    let entry = format!("\"{}\"", server.ip);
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

    // It holds the blocking query, and would never tell of the newcomer.
    servers[2].signal("STOP");
    gateway.wait_state(servers[2].dns(), "down");
    let newcomer = Consul::new(json!({ "retry_join": [servers[0].join_address()] })).spawned();
    wait_until("the join", || newcomer.log().contains("(LAN) joined"));
    let joined = Instant::now();
    wait_healthy(&gateway, newcomer.dns());
    println!("in use {:?} after joining", joined.elapsed());
    wait_saved(&gateway, &newcomer);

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
    server.register("consul", "other", &other.addr.ip().to_string(), &[]);
    let mut gateway = Gateway::new(&with_api("consul", &[server.dns()]));
    fs::create_dir(gateway.dir().join("state")).unwrap();
    fs::write(saved_list(&gateway), "{\"version\":1,\"serv").unwrap();
    gateway.spawn();
    gateway.wait_log("servers-consul.json, is ignored: it is damaged");
    gateway.wait_ready();
    wait_saved(&gateway, &server);
    wait_until("the note to go", || notes(&gateway) == "[]");

    server.kill();
    wait_note(&gateway, "servers cannot be discovered");
    assert_eq!(gateway.wait_state(other.addr, "good")["origin"], "catalog");
    gateway.spawn();
    gateway.wait_ready();
    assert_eq!(
        gateway.wait_state(other.addr, "good")["origin"],
        "saved_list"
    );
}

#[test]
fn an_empty_list_keeps_the_saved_one() {
    if !require(&["consul"]) {
        return;
    }
    let (blind, saved) = (server_with_acls(""), Backend::start());
    let mut gateway = Gateway::new(&with_api("consul", &[blind.dns()]));
    let list = json!({ "version": 1, "servers": [saved.addr.ip()] }).to_string();
    fs::create_dir(gateway.dir().join("state")).unwrap();
    fs::write(saved_list(&gateway), &list).unwrap();
    gateway.spawn();
    gateway.wait_ready();
    wait_note(&gateway, "shows none; give the gateway a token");
    gateway.wait_state(saved.addr, "good");
    assert_eq!(fs::read_to_string(saved_list(&gateway)).unwrap(), list);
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
        let gateway = started(&(listen + &with_api("consul", &[server.dns()])));
        let own = gateway.addr.ip().to_string();
        for (number, address) in ["0.0.0.0", "::ffff:0.0.0.0", "0:0:0:0:0:0:0:0", &own]
            .iter()
            .enumerate()
        {
            server.register("consul", &format!("odd-{number}"), address, &[]);
        }
        wait_note(&gateway, "this gateway's own listener");
        wait_note(&gateway, "0.0.0.0:18600, from Consul's catalog, is skipped");
        wait_note(&gateway, "[::]:18600, from Consul's catalog, is skipped");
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
