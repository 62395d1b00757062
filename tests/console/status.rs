use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::Value;

use super::*;

#[test]
fn status_gives_each_backends_state_reason_and_remedy() {
    let [alive, dead] = [tolerant_backend(), Backend::start()];
    let gateway = gateway_before(&[&alive, &dead]);
    dead.kill();
    let entry = wait_for("the closed port", || {
        gateway
            .backend(dead.addr)
            .filter(|entry| entry["cause"] == "port_closed")
    });
    gateway.udp().send(&hostile_query());
    gateway.udp().ask("missing.service.consul", RecordType::A);

    let text = output(&gateway, &["status"]);
    assert!(text.starts_with("READY: "), "{text}");
    assert_line(&text, &[&alive.addr.to_string(), " good ", "100%"]);
    assert_line(
        &text,
        &[
            &dead.addr.to_string(),
            " down ",
            entry["reason"].as_str().unwrap(),
        ],
    );
    assert_line(
        &text,
        &[
            "to do:",
            &dead.addr.to_string(),
            entry["remedy"].as_str().unwrap(),
        ],
    );
    assert_line(
        &text,
        &["queries", "2 since the start", "1 NOERROR", "1 NXDOMAIN"],
    );
    assert_line(&text, &["cache", "of 64"]);
    assert_line(&text, &["nftables", "disabled"]);

    let json: Value = serde_json::from_str(&output(&gateway, &["status", "--json"])).unwrap();
    assert_eq!(json["zones"][0]["backends"][1]["reason"], entry["reason"]);

    alive.kill();
    gateway.wait_http("/ready", 503);
    assert!(output(&gateway, &["status"]).starts_with("NOT READY: "));
}

#[test]
fn status_falls_back_on_http_and_then_names_both_ways() {
    let backend = Backend::start();
    let mut gateway = gateway_before(&[&backend]);
    let socket = gateway.dir().join("control.sock");
    fs::remove_file(&socket).unwrap();
    assert_line(
        &output(&gateway, &["status"]),
        &[&backend.addr.to_string(), " good "],
    );
    // The configured HTTP address may be another gateway's.
    assert_line(
        &complaint(&gateway, &["status", "--socket", socket.to_str().unwrap()]),
        &["no gateway is listening"],
    );

    gateway.kill();
    let message = complaint(&gateway, &["status"]);
    assert_line(
        &message,
        &[
            "no gateway is listening",
            socket.to_str().unwrap(),
            "systemctl start dnsgate",
        ],
    );
    assert_line(
        &message,
        &[&format!("http://{}/status", gateway.admin), "refused"],
    );
}

#[test]
fn an_ordinary_user_sees_the_status_but_no_names() {
    if !require(&["root", "setpriv"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    let program = gateway.dir().join("dnsgate");
    fs::copy(env!("CARGO_BIN_EXE_dnsgate"), &program).unwrap();
    for path in [gateway.dir(), &program, &gateway.config_path()] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let as_nobody = |args: &[&str]| {
        let mut nobody = command(&[], "setpriv");
        nobody
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .arg(&program);
        run(nobody.args(args).arg("--config").arg(gateway.config_path()))
    };
    assert_line(&as_nobody(&["status"]).stdout, &["READY"]);
    assert_line(
        &as_nobody(&["trace", "web.service.consul"]).stdout,
        &["ok:", "resolves"],
    );
    for refused in [as_nobody(&["tail"]), as_nobody(&["reload"])] {
        assert!(!refused.success(), "{refused}");
        assert_line(&refused.stderr, &["no permission", "sudo"]);
    }
}
