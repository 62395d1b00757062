//! `dnsgate demo`, as a newcomer meets it.

mod support;

use std::{
    fs,
    io::{self, PipeWriter, Write},
    net::{SocketAddr, UdpSocket},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use support::*;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_dnsgate");

struct Demo {
    process: Process,
    dir: TempDir,
}

impl Demo {
    fn start(mut command: Command) -> Self {
        let dir = TempDir::with_prefix("demo-").unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let process = Process::spawn(
            command.arg("demo").env("TMPDIR", dir.path()),
            &dir.path().join("log"),
        );
        let demo = Self { process, dir };
        demo.wait_for("kill -USR1");
        demo
    }

    fn with_input() -> (Self, PipeWriter) {
        let (reader, writer) = io::pipe().unwrap();
        let mut command = command(&[], PROGRAM);
        command.stdin(reader);
        (Self::start(command), writer)
    }

    fn text(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    #[track_caller]
    fn wait_for(&self, text: &str) {
        wait_until(&format!("{text:?} from the demo"), || {
            assert_eq!(self.process.exit_status(), None, "{}", self.text());
            self.text().contains(text)
        });
    }

    fn address(&self) -> SocketAddr {
        let text = self.text();
        text.lines()
            .find_map(|line| line.strip_prefix("dnsgate is answering at "))
            .unwrap()
            .parse()
            .unwrap()
    }

    fn backends(&self) -> Vec<SocketAddr> {
        let text = self.text();
        let list = text
            .lines()
            .find_map(|line| line.strip_prefix("Its built-in backends are "))
            .unwrap();
        list.trim_end_matches('.')
            .split(", ")
            .map(|address| address.parse().unwrap())
            .collect()
    }

    /// Runs the suggested line that contains `part`, as if pasted into a shell.
    fn paste(&self, part: &str) -> String {
        let text = self.text();
        let line = text
            .lines()
            .find(|line| line.starts_with("  ") && line.contains(part))
            .unwrap();
        run_ok(
            command(&[], "sh")
                .args(["-c", line])
                .env("HOME", self.dir.path()),
        )
    }

    fn resolves(&self) -> bool {
        Client::new(Transport::Udp, self.address())
            .ask("web.service.consul", RecordType::A)
            .addresses()
            .len()
            == 3
    }

    #[track_caller]
    fn assert_ends_cleanly(&self) {
        assert!(self.process.wait_exit().success(), "{}", self.text());
        assert_eq!(
            fs::read_dir(&self.dir).unwrap().count(),
            1,
            "only the log should be left"
        );
    }
}

#[test]
fn the_lines_it_prints_work() {
    if !require(&["dig"]) {
        return;
    }
    let demo = Demo::start(command(&[], PROGRAM));
    assert_eq!(demo.paste(" web.service.consul +short").lines().count(), 3);
    assert!(
        demo.paste(" SRV ")
            .contains("1 1 8080 web-1.node.dc1.consul.")
    );
    assert_eq!(demo.paste(" primary.db."), "10.0.2.1\n");
    assert_eq!(demo.paste(" worker.").matches("10.0.3.").count(), 120);
    assert_eq!(demo.paste(" status ").matches(" good ").count(), 3);
    assert!(
        demo.paste(" trace ")
            .contains("web.service.consul resolves")
    );
    assert!(
        !demo.text().contains("primary.db.service.consul."),
        "a query was logged:\n{}",
        demo.text()
    );
}

/// A backend's port is free for a moment at each change, so no other test's demo may share the network.
#[test]
fn backends_go_down_and_come_back_and_no_query_fails() {
    in_own_network(|| {
        let (demo, mut input) = Demo::with_input();
        let mut said = 0;
        let mut type_in = |line: &str| {
            writeln!(input, "{line}").unwrap();
            said += 1;
            wait_until(line, || {
                demo.text().matches("queries answered").count() == said
            });
            assert_eq!(
                demo.text().matches("20 of 20 queries answered").count(),
                said,
                "{}",
                demo.text()
            );
        };
        let wait_status = |state: &str, count: usize| {
            wait_until(&format!("{count} backends {state}"), || {
                let status = demo.paste(" status ");
                status
                    .lines()
                    .filter(|line| line.split_whitespace().nth(1) == Some(state))
                    .count()
                    == count
            });
        };
        type_in("down 1");
        type_in("Freeze 2\r");
        wait_status("down", 2);
        type_in("down all");
        demo.wait_for("20 got the last good answer");
        type_in("up all");
        wait_status("good", 3);

        writeln!(input, "dance\ndown 7\nload").unwrap();
        demo.wait_for("the commands are");
        demo.wait_for("the backends are 1, 2 and 3");
        wait_until("the load's misspelt name", || {
            demo.paste(" status ").contains("NXDOMAIN")
        });
        writeln!(input, "quit").unwrap();
        demo.assert_ends_cleanly();
    });
}

#[test]
fn the_readmes_picture_shows_what_the_demo_says() {
    /// The line without its time, which differs from run to run.
    fn untimed(line: &str) -> String {
        match line.split_once("the slowest in ") {
            Some((before, rest)) => {
                format!("{before}{}", rest.split_once(';').unwrap_or_default().1)
            }
            None => line.into(),
        }
    }
    in_own_network(|| {
        let (demo, mut input) = Demo::with_input();
        let mut lines_found = 0;
        let picture = include_str!("../docs/failover.svg");
        for element in picture
            .lines()
            .filter_map(|line| line.strip_suffix("</text>"))
        {
            let (tag, text) = element.split_once('>').unwrap();
            if tag.contains("typed") && !text.starts_with('$') {
                writeln!(input, "{text}").unwrap();
            } else if tag.contains("said") {
                lines_found += wait_for(text, || {
                    let said = demo.text();
                    let mut later = said.lines().skip(lines_found);
                    Some(later.position(|line| untimed(line) == untimed(text))? + 1)
                });
            }
        }
        demo.wait_for("got the last good answer");
    });
}

#[test]
fn a_second_demo_does_not_take_the_port_of_a_backend_that_is_down() {
    in_own_network(|| {
        let (demo, mut input) = Demo::with_input();
        writeln!(input, "down all").unwrap();
        demo.wait_for("20 got the last good answer");
        let second = Demo::start(command(&[], PROGRAM));
        assert!(second.resolves());
        let backends = demo.backends();
        assert!(
            second
                .backends()
                .iter()
                .all(|backend| !backends.contains(backend)),
            "{}",
            second.text()
        );
        demo.wait_for("nothing listens on its DNS port");
        writeln!(input, "up all").unwrap();
        demo.wait_for("is up\n  20 of 20");
    });
}

#[test]
fn it_serves_without_root_or_input_until_a_signal() {
    in_own_network(|| {
        if !require(&["root", "setpriv"]) {
            return;
        }
        let copy = TempDir::new().unwrap();
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
        fs::copy(PROGRAM, copy.path().join("dnsgate")).unwrap();
        let mut nobody = command(&[], "setpriv");
        nobody.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "sh",
            "-c",
            "exec \"$0\" \"$1\" <&-",
        ]);
        nobody
            .arg(copy.path().join("dnsgate"))
            .current_dir(Path::new("/"));
        let demo = Demo::start(nobody);
        for expected in ["is down", "is up"] {
            demo.process.signal("USR1");
            demo.wait_for(&format!(") {expected}\n  20 of 20"));
            assert!(demo.resolves());
        }
        demo.process.signal("TERM");
        demo.assert_ends_cleanly();
    });
}

#[test]
fn a_busy_port_is_avoided_unless_it_was_asked_for() {
    // If this fails, another test's demo holds the port, and may let go of it at any moment.
    let held = UdpSocket::bind("127.0.0.1:8053").ok();
    let demos = [(); 2].map(|()| Demo::start(command(&[], PROGRAM)));
    assert_ne!(demos[0].address(), demos[1].address());
    for demo in &demos {
        assert!(demo.resolves());
        assert!(held.is_none() || demo.address().port() != 8053);
    }
    let third =
        run(command(&[], PROGRAM).args(["demo", "--port", &demos[0].address().port().to_string()]));
    assert!(
        !third.success() && third.stderr.contains("is busy"),
        "{third}"
    );
    demos[0].process.signal("INT");
    demos[0].assert_ends_cleanly();
}
