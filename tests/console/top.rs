//! What needs a real terminal.

use tempfile::TempDir;

use super::*;

/// A tmux server of the test's own, whose one pane runs a command and then reports how it left the terminal.
struct Terminal(TempDir);

impl Terminal {
    fn run(gateway: &Gateway, arguments: &str) -> Self {
        let terminal = Self(TempDir::with_prefix("tmux-").unwrap());
        let script =
            format!("\"$0\" {arguments} --config \"$1\"; echo \"exit $?\"; stty -a; read -r _");
        let (program, config) = (env!("CARGO_BIN_EXE_dnsgate"), gateway.config_path());
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "250",
            "-y",
            "40",
            "sh",
            "-c",
            &script,
            program,
            config.to_str().unwrap(),
        ]);
        terminal
    }

    fn command(&self) -> std::process::Command {
        let mut tmux = command(&[], "tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path().join("socket"));
        tmux.env_remove("NO_COLOR")
            .env_remove("CLICOLOR")
            .env_remove("TMUX");
        tmux
    }

    fn tmux(&self, args: &[&str]) -> String {
        run_ok(self.command().args(args))
    }

    #[track_caller]
    fn wait_line(&self, parts: &[&str]) {
        wait_until(&format!("{parts:?} on the screen"), || {
            has_line(&self.tmux(&["capture-pane", "-p"]), parts)
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", run(self.command().args(["capture-pane", "-p"])));
        }
        run(self.command().arg("kill-server"));
    }
}

#[test]
fn top_follows_traffic_faults_resizing_and_a_restart() {
    if !require(&["tmux"]) {
        return;
    }
    let [a, b] = [tolerant_backend(), tolerant_backend()];
    let mut gateway = gateway_before(&[&a, &b]);
    let terminal = Terminal::run(&gateway, "top");
    terminal.wait_line(&["READY"]);

    let client = Loopback::reserve();
    let names = |turn: usize| ["web.service.consul", "missing.service.consul"][turn % 2].to_owned();
    let load = Load::start(gateway.udp().source(client.ip), 50, names);
    gateway.udp().send(&hostile_query());
    terminal.wait_line(&[&HOSTILE_NAME.to_lowercase()[..60]]);
    terminal.wait_line(&["A web.service.consul"]);
    terminal.wait_line(&["NXDOMAIN missing.service.consul"]);
    terminal.wait_line(&[&client.ip.to_string()]);
    terminal.wait_line(&["Latency: p50", "s p99"]);
    assert_ne!(
        terminal.tmux(&["display-message", "-p", "#{pane_title}"]),
        "x\n"
    );

    b.kill();
    terminal.wait_line(&[&b.addr.to_string(), "down"]);
    load.stop();
    terminal.tmux(&["send-keys", "Space"]);
    terminal.wait_line(&["PAUSED"]);
    terminal.tmux(&["send-keys", "Space"]);
    for (columns, rows, shown) in [("5", "3", "q"), ("80", "24", "Failing names")] {
        terminal.tmux(&["resize-window", "-x", columns, "-y", rows]);
        terminal.wait_line(&[shown]);
    }

    gateway.kill();
    terminal.wait_line(&["NO DATA"]);
    gateway.spawn();
    terminal.wait_line(&["READY"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.wait_line(&["exit 0"]);
    terminal.wait_line(&[" icanon", " echo "]);
}

#[test]
fn colour_and_top_are_for_terminals_alone() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    assert_line(
        &complaint(&gateway, &["top"]),
        &["needs a terminal", "dnsgate status"],
    );
    if require(&["tmux"]) {
        let terminal = Terminal::run(&gateway, "status");
        terminal.wait_line(&["exit 0"]);
        assert_line(
            &terminal.tmux(&["capture-pane", "-p", "-e"]),
            &["\x1b[32mREADY"],
        );
    }
}

#[test]
fn one_reading_needs_no_terminal() {
    let (gateway, [backend]) = Gateway::with_backends("");
    let load = Load::start(gateway.udp(), 50, |index| {
        ["web.service.consul", "missing.service.consul"][index % 2].into()
    });
    let reading = wait_for("a second with queries", || {
        let reading: serde_json::Value =
            serde_json::from_str(&output(&gateway, &["top", "--once", "--json"])).unwrap();
        (reading["names"][1].is_object() && reading["nxdomain_per_second"].as_f64() > Some(0.0))
            .then_some(reading)
    });
    assert!(
        reading["queries_per_second"].as_f64() > reading["nxdomain_per_second"].as_f64(),
        "{reading}"
    );
    assert_eq!(
        [
            &reading["failing"][0]["text"],
            &reading["failing"][0]["kind"]
        ],
        ["missing.service.consul", "NXDOMAIN"]
    );
    assert_eq!(reading["backends"][0]["address"], backend.addr.to_string());
    for field in reading.as_object().unwrap().keys() {
        assert!(
            include_str!("../../docs/operating.md").contains(&format!("`{field}`")),
            "{field} is undocumented"
        );
    }
    assert_line(
        &output(&gateway, &["top", "--once"]),
        &["consul", &backend.addr.to_string(), "good"],
    );
    load.stop();
}
