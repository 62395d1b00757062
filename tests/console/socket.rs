use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

use super::*;

#[test]
fn the_socket_is_for_its_group_and_goes_at_a_stop() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    let path = gateway.dir().join("control.sock");
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o660
    );
    gateway.signal("TERM");
    assert!(gateway.wait_exit().success());
    assert!(!path.exists());
}

#[test]
fn a_dead_gateways_socket_is_replaced() {
    let backend = Backend::start();
    let mut gateway = gateway_before(&[&backend]);
    gateway.kill();
    assert!(gateway.dir().join("control.sock").exists());
    assert_line(
        &complaint(&gateway, &["reload"]),
        &["no gateway is listening", "control.sock", "Start it"],
    );
    gateway.spawn();
    gateway.wait_ready();
    assert_eq!(output(&gateway, &["reload"]), "reloaded\n");
}

#[test]
fn a_live_socket_or_another_file_is_left_alone() {
    let backend = Backend::start();
    let first = gateway_before(&[&backend]);
    let config = fs::read(first.config_path()).unwrap();
    for (path, why) in [
        (first.dir().join("control.sock"), "another gateway"),
        (first.config_path(), "not a socket"),
    ] {
        let second = Gateway::new(&format!(
            "[admin]\nsocket = {path:?}\n{}",
            zone("consul", &[backend.addr])
        ))
        .spawned();
        assert!(!second.wait_exit().success());
        assert_line(&second.log(), &[why, "admin.socket"]);
    }
    assert_eq!(fs::read(first.config_path()).unwrap(), config);
    assert_eq!(output(&first, &["reload"]), "reloaded\n");
}

#[test]
fn bad_requests_are_refused_in_words() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    for (request, why) in [
        (b"{\"command\":\"dance\"}\n".to_vec(), "does not understand"),
        (b"\xff\xfe\n".to_vec(), "one line"),
        (vec![b'x'; 100_000], "at most 65536 bytes"),
        (
            b"{\"command\":\"trace\",\"name\":\"a..b\",\"qtype\":1}\n".to_vec(),
            "empty label",
        ),
        (Vec::new(), "no request arrived"),
    ] {
        let mut stream = UnixStream::connect(gateway.dir().join("control.sock")).unwrap();
        // The gateway stops reading at its limit.
        let _ = stream.write_all(&request);
        let mut reply = String::new();
        BufReader::new(stream).read_line(&mut reply).unwrap();
        assert_line(&reply, &["{\"error\":", why]);
    }
    assert_eq!(output(&gateway, &["reload"]), "reloaded\n");
}

#[test]
fn reload_applies_a_good_file_and_reports_a_broken_one() {
    let [old, new] = Backend::several();
    let gateway = gateway_before(&[&old]);
    let good = gateway.write_config(&zone("consul", &[new.addr]));
    assert_eq!(output(&gateway, &["reload"]), "reloaded\n");
    assert!(gateway.backend(old.addr).is_none());
    assert_line(&output(&gateway, &["status"]), &["reload", "succeeded"]);

    for (fault, named) in [
        ("deadlien = \"1s\"", "deadlien"),
        ("deadline = \"1s", "line"),
    ] {
        fs::write(
            gateway.config_path(),
            format!("{good}\n[[zones]]\nname = \"other\"\n{fault}\n"),
        )
        .unwrap();
        let message = complaint(&gateway, &["reload"]);
        assert!(
            message.contains("keeps its configuration") && message.contains(named),
            "{message}"
        );
        let status = output(&gateway, &["status"]);
        assert_line(&status, &["reload", "FAILED"]);
        assert!(
            status.contains(named) && status.contains(&new.addr.to_string()),
            "{status}"
        );
    }
    assert_line(
        &output(&gateway, &["trace", "web.service.consul"]),
        &["warning:", "last reload failed"],
    );
}
