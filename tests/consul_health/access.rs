//! Tokens, TLS and the `CONSUL_*` variables.

use std::fs;

use super::*;

/// A zone whose API is described by `keys` and the environment alone.
fn with_keys(backend: SocketAddr, keys: &str) -> Gateway {
    Gateway::new(&format!(
        "{}[zones.consul]\n{keys}",
        zone("consul", &[backend])
    ))
}

#[test]
fn a_missing_or_rejected_token_takes_nothing_out_and_a_new_one_is_taken_up() {
    if !require(&["consul"]) {
        return;
    }
    const REJECTED: &str = "5e1ec7ed-0000-4000-8000-00000000beef";
    let server = server_with_acls(MASTER_TOKEN);
    let gateway =
        Gateway::new(&(with_api("consul", &[server.dns()]) + "token_file = \"{dir}/token\""));
    let missing = gateway.cli(&["check"]);
    assert!(
        !missing.success() && missing.stderr.contains("token_file"),
        "{missing}"
    );

    let gateway = live(gateway);
    wait_reason(
        &gateway,
        server.dns(),
        ("good", "api_unavailable"),
        "token_file",
    );
    gateway.wait_ready();
    assert!(gateway.cli(&["status"]).stdout.contains("No such file"));
    assert_eq!(gateway.metric("dnsgate_last_reload_successful", &[]), 0.0);

    fs::write(gateway.dir().join("token"), REJECTED).unwrap();
    wait_reason(
        &gateway,
        server.dns(),
        ("good", "api_unavailable"),
        "ACL not found",
    );
    fs::write(
        gateway.dir().join("token"),
        format!("\u{feff}{MASTER_TOKEN}\r\n"),
    )
    .unwrap();
    wait_healthy(&gateway, server.dns());
    assert_eq!(gateway.status()["credentials_error"], Value::Null);

    fs::write(gateway.dir().join("token"), "").unwrap();
    wait_until("the empty file to be noticed", || {
        gateway.status()["credentials_error"].is_string()
    });
    assert_eq!(gateway.backend(server.dns()).unwrap()["cause"], "healthy");
    let shown = gateway.log() + &gateway.get("/status").body;
    assert!(
        !shown.contains(REJECTED) && !shown.contains(MASTER_TOKEN),
        "{shown}"
    );
}

#[test]
fn the_address_and_token_may_come_from_the_environment_and_proxies_are_ignored() {
    if !require(&["consul"]) {
        return;
    }
    let server = server_with_acls("");
    let closed = Loopback::reserve();
    let gateway = with_keys(server.dns(), "")
        .env("CONSUL_HTTP_ADDR", &server.http().to_string())
        .env("CONSUL_HTTP_TOKEN", MASTER_TOKEN)
        .env("http_proxy", &format!("http://{}", closed.port(13_128)))
        .env("no_proxy", "");
    let gateway = live(gateway);
    // Only a request with the token can have read the node's name. The agent's own DNS is still blind.
    wait_until("the node's name", || {
        gateway
            .backend(server.dns())
            .is_some_and(|it| it["node"].is_string())
    });
    wait_reason(&gateway, server.dns(), ("down", "acl_denied"), "");
}

#[test]
fn the_api_may_be_a_unix_socket() {
    if !require(&["consul"]) {
        return;
    }
    // The socket stands for the agent on 127.0.0.1, an address that the test must have to itself.
    in_own_network(|| {
        let folder = tempfile::tempdir().unwrap();
        let socket = format!("unix://{}/consul.sock", folder.path().display());
        let config = json!({ "bootstrap": true, "addresses": { "http": socket } });
        let server = Consul::new(config)
            .placed(&[""; 0], ip("127.0.0.1"))
            .spawned();
        wait_healthy(
            &live(with_keys(server.dns(), "").env("CONSUL_HTTP_ADDR", &socket)),
            server.dns(),
        );
    });
}

#[test]
fn tls_with_a_client_certificate_reaches_discovered_agents_too() {
    if !require(&["consul"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let authority = ConsulCa::create(folder.path(), "consul", &[]);
    let (server, client) = (authority.server(&[]), authority.cli(&[]));
    let [ca, cert, key] = [authority.ca_file(), client.cert_file, client.key_file]
        .map(|file| file.display().to_string());
    let tls = json!({
        "ports": { "https": 18_501 },
        "verify_incoming_https": true,
        "ca_file": ca,
        "cert_file": server.cert_file,
        "key_file": server.key_file,
    });
    let servers = Consul::cluster(2, tls);
    let (first, address) = (servers[0].dns(), format!("{}:18501", servers[0].ip));
    let url = format!("http = \"https://{address}\"\n");
    let (trust, name) = (
        format!("ca_file = {ca:?}\n"),
        "tls_server_name = \"server.dc1.consul\"\n",
    );
    let identity = format!("cert_file = {cert:?}\nkey_file = {key:?}\n");
    let by_variables = |variables: &[(&str, &str)]| {
        let common = [("CONSUL_HTTP_ADDR", &*address), ("CONSUL_HTTP_SSL", "true")];
        let all = [
            &common,
            &[("CONSUL_CLIENT_CERT", &*cert), ("CONSUL_CLIENT_KEY", &*key)],
            variables,
        ]
        .concat();
        all.iter()
            .fold(with_keys(first, ""), |gateway, (name, value)| {
                gateway.env(name, value)
            })
    };

    for gateway in [
        with_keys(first, &format!("{url}{trust}{name}{identity}")),
        by_variables(&[
            ("CONSUL_CACERT", &ca),
            ("CONSUL_TLS_SERVER_NAME", "server.dc1.consul"),
        ]),
        by_variables(&[("CONSUL_HTTP_SSL_VERIFY", "false")]),
    ] {
        let gateway = live(gateway);
        servers
            .iter()
            .for_each(|server| drop(wait_healthy(&gateway, server.dns())));
    }
    let plain = servers[0].http();
    for (keys, remedy) in [
        (
            format!("{url}{trust}{identity}"),
            "set zones.consul.tls_server_name",
        ),
        (format!("{url}{trust}{name}"), "set zones.consul.cert_file"),
        (
            format!("{url}ca_file = {cert:?}\n{name}{identity}"),
            "set zones.consul.ca_file",
        ),
        (
            format!("http = \"https://{plain}\"\n{trust}{name}"),
            "does not speak TLS",
        ),
        (format!("http = \"http://{address}\"\n"), "speaks only TLS"),
    ] {
        let both = zone("consul", &[first, servers[1].dns()]);
        let gateway = live(Gateway::new(&format!("{both}[zones.consul]\n{keys}")));
        for server in &servers {
            wait_reason(
                &gateway,
                server.dns(),
                ("good", "api_unavailable"),
                "TLS handshake",
            );
        }
        for command in ["status", "doctor"] {
            wait_until(&format!("{command} to say {remedy:?} once"), || {
                let printed = gateway.cli(&[command]).stdout;
                printed.matches(remedy).count() == 1
                    && printed.matches("zones.consul.").count() == 1
            });
        }
    }
}
