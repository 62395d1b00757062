//! The README and the pages under `docs/`, as a reader follows them.

mod support;

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
};

use dnsgate::config::Source;
use serde_json::{Value, json};
use support::*;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_dnsgate");
const README: &str = include_str!("../README.md");

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths = docs
        .chain(["README.md", "CHANGELOG.md", "terraform/README.md"].map(|path| root.join(path)));
    let markdown = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    markdown
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The contents of the fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn anchor(heading: &str) -> String {
    let kept = heading
        .trim()
        .chars()
        .filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    for (path, page) in pages() {
        let links = page
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let text =
                fs::read_to_string(target).unwrap_or_else(|_| panic!("{path:?} links to {link}"));
            let mut headings = text.lines().filter_map(|line| line.strip_prefix('#'));
            let has_section =
                headings.any(|heading| anchor(heading.trim_start_matches('#')) == section);
            assert!(
                section.is_empty() || has_section,
                "{path:?} links to {link}"
            );
        }
        let name = path.file_name().unwrap().display().to_string();
        assert!(
            name == "README.md" || README.contains(&format!("{name})")),
            "the README lacks {name}"
        );
    }
}

#[test]
fn every_configuration_is_valid() {
    let folder = TempDir::new().unwrap();
    let source = Source {
        file: Some(folder.path().join("dnsgate.toml")),
        ..Source::default()
    };
    let (mut count, mut fences) = (0, 0);
    for (path, page) in pages() {
        fences += page.matches("```toml").count();
        for block in blocks(&page, "toml") {
            fs::write(source.path().unwrap(), block).unwrap();
            source
                .load()
                .unwrap_or_else(|error| panic!("{path:?}: {error:#}\n{block}"));
            count += 1;
        }
    }
    assert!(count > 0 && count == fences, "{count} of {fences}");
}

#[test]
fn every_dnsgate_command_has_arguments_that_the_program_takes() {
    let mut count = 0;
    for (path, page) in pages() {
        let first_cells = page
            .lines()
            .filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        for line in blocks(&page, "sh")
            .chain(blocks(&page, "console"))
            .flat_map(str::lines)
            .chain(first_cells)
        {
            let line = line
                .trim_start()
                .trim_start_matches("$ ")
                .trim_start_matches("sudo ");
            let Some(rest) = line.strip_prefix("dnsgate ") else {
                continue;
            };
            let arguments = rest.split(['#', '|', '&']).next().unwrap();
            // An unknown command or flag is refused before --help is reached.
            let help =
                run(command(&[], "sh").args(["-c", &format!("{PROGRAM} {arguments} --help")]));
            assert!(help.success(), "{path:?}: {line}: {help}");
            count += 1;
        }
    }
    assert!(count >= 25, "only {count} were found");
}

#[test]
fn the_readmes_commands_work_without_root() {
    in_own_network(|| {
        if !require(&["consul", "dig", "setpriv"]) {
            return;
        }
        let consul = Consul::new(json!({ "bootstrap": true, "ports": { "dns": 8600 } }));
        let consul = consul
            .placed(&[] as &[&str], Ipv4Addr::LOCALHOST.into())
            .spawned();
        consul.wait_ready();
        let folder = TempDir::new().unwrap();
        // The build folder may be closed to other users.
        fs::copy(PROGRAM, folder.path().join("dnsgate")).unwrap();
        std::os::unix::fs::chown(folder.path(), Some(65534), None).unwrap();
        let as_written = |start: &str| {
            let line = blocks(README, "sh")
                .flat_map(str::lines)
                .find(|line| line.starts_with(start))
                .unwrap();
            let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
            let line = line.replacen("dnsgate", "./dnsgate", 1);
            let mut shell = command(&[], "sh");
            shell.args(["-c", &format!("exec {nobody} {line}")]);
            shell
                .env("TMPDIR", folder.path())
                .current_dir(folder.path());
            shell
        };
        let _gateway = Process::spawn(&mut as_written("dnsgate run"), &folder.path().join("log"));
        wait_until("dig to get an answer", || {
            run(&mut as_written("dig")).stdout.contains("ANSWER: 1")
        });
        let log = || fs::read_to_string(folder.path().join("log")).unwrap();
        wait_until("the start to end", || log().contains("is answering"));
        let trace = run(&mut as_written("dnsgate trace"));
        assert!(
            trace.stdout.contains("127.0.0.1:8600")
                && !trace.stdout.contains("problem:")
                && trace.stderr.is_empty(),
            "{trace}"
        );
        assert!(!log().contains("Permission denied"), "{}", log());
    });
}

/// The install page's servers, which share one network and one folder for their files.
struct Site {
    folder: TempDir,
}

impl Site {
    const SERVERS: [&str; 3] = ["10.0.0.11", "10.0.0.12", "10.0.0.13"];

    fn new() -> Self {
        let site = Self {
            folder: TempDir::new().unwrap(),
        };
        for server in Self::SERVERS {
            run_ok(&mut site.shell(&format!("ip address add {server}/32 dev lo")));
        }
        run_ok(&mut site.shell("mkdir -p /etc/consul.d /etc/dnsgate"));
        site
    }

    /// The text, with its paths moved into the folder.
    fn moved(&self, text: &str) -> String {
        text.replace("/etc/", &format!("{}/etc/", self.folder.path().display()))
    }

    fn shell(&self, script: &str) -> Command {
        let folder = self.folder.path();
        let script = format!("dnsgate() {{ {} \"$@\"; }}\n{script}", Self::dnsgate())
            .replace("-g dnsgate", "-g root");
        let mut shell = command(&[], "bash");
        shell
            .args(["-e", "-o", "pipefail", "-c", &self.moved(&script)])
            .current_dir(folder)
            .env("DNSGATE_SERVER__STATE_DIR", folder)
            .env("DNSGATE_ADMIN__SOCKET", folder.join("control.sock"));
        shell
    }

    fn dnsgate() -> String {
        format!("{PROGRAM} --config /etc/dnsgate/dnsgate.toml")
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.moved(path), self.moved(text)).unwrap();
    }

    fn start(&self, name: &str, program: &str) -> Process {
        let log = self.folder.path().join(format!("{name}.log"));
        Process::spawn(&mut self.shell(&format!("exec {program}")), &log)
    }

    fn start_consul(&self, server: &str, file: &str) -> Process {
        let path = format!("/etc/consul.d/{server}.hcl");
        let own = file.replace("= \"10.0.0.11\"", &format!("= \"{server}\""));
        self.write(&path, &own.replace("/opt/consul", server));
        let flags = format!(
            "-node {} -disable-host-node-id -hcl 'disable_update_check = true' -retry-interval 1s",
            server.replace('.', "-")
        );
        self.start(server, &format!("consul agent -config-file {path} {flags}"))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", run(&mut self.shell("tail -n 30 *.log")).stdout);
        }
    }
}

/// `tests/package` covers the two commands that are stood in for: installing the package, and restarting its unit.
#[test]
fn the_install_page_leads_from_nothing_to_three_servers_with_tls_and_acls() {
    const PAGE: &str = include_str!("../docs/install.md");
    in_own_network(|| {
        if !require(&["consul", "curl", "dig"]) {
            return;
        }
        let steps = Vec::from_iter(blocks(PAGE, "sh"));
        let [package, certificates, bootstrap, tokens, gateway, verify] = steps[..] else {
            panic!("the page has other steps: {steps:#?}");
        };
        assert!(package.starts_with("apt install"));
        let site = Site::new();

        run_ok(&mut site.shell(certificates));
        run_ok(&mut site.shell("mv consul-agent-ca.pem dc1-server-*.pem /etc/consul.d/"));
        let file = blocks(PAGE, "hcl").next().unwrap();
        let _servers = Site::SERVERS.map(|server| site.start_consul(server, file));
        let exports = Vec::from_iter(bootstrap.lines().filter(|line| line.starts_with("export ")));
        for server in Site::SERVERS {
            // Consul refuses for another reason until it has a leader and its ACLs have started.
            let ask = format!(
                "{}\n{}\nconsul acl policy list -http-addr https://{server}:8501",
                exports[0], exports[1]
            );
            wait_until_within("a leader", 3 * TIME_LIMIT, || {
                run(&mut site.shell(&ask))
                    .stderr
                    .contains("Permission denied")
            });
        }
        let register = r#"
            curl --fail --cacert $CONSUL_CACERT --resolve server.dc1.consul:8501:10.0.0.11 --noproxy '*' \
              -H "X-Consul-Token: $(cat management-token)" -X PUT https://server.dc1.consul:8501/v1/catalog/register \
              -d '{"Node": "web-1", "Address": "10.9.0.1", "Service": {"Service": "web"}}'"#;
        run_ok(&mut site.shell(&format!("{bootstrap}{tokens}{register}")));

        site.write(
            "/etc/dnsgate/dnsgate.toml",
            blocks(PAGE, "toml").next().unwrap(),
        );
        let before_restart = gateway.strip_suffix("systemctl restart dnsgate\n").unwrap();
        let checked = run(&mut site.shell(before_restart));
        assert!(checked.success() && checked.stderr.is_empty(), "{checked}");
        let _gateway = site.start("gateway", &(Site::dnsgate() + " run"));

        wait_until("what the page says to expect", || {
            let shown = run(&mut site.shell(verify)).stdout;
            let addresses = shown.lines().filter(|line| Site::SERVERS.contains(line));
            shown.starts_with("READY: 3 of 3 backends usable") && addresses.count() == 3
        });
        // A backend is usable without its API too, so only the cause shows that the token and TLS are right.
        wait_until("three healthy backends and a watch", || {
            let status = run_ok(&mut site.shell("dnsgate status --json"));
            let zone = &serde_json::from_str::<Value>(&status).unwrap()["zones"][0];
            let backends = zone["backends"].as_array().unwrap();
            backends.iter().all(|backend| backend["cause"] == "healthy")
                && zone["watch"]["cause"] == "watching"
        });
        let wait_web = |server: &str| {
            let dig = format!("dig {server} web.service.consul +short");
            wait_until(&dig, || run(&mut site.shell(&dig)).stdout == "10.9.0.1\n");
        };
        for server in Site::SERVERS {
            wait_web(&format!("@{server} -p 8600"));
        }
        wait_web("@10.0.0.11");
        let doctor = run_ok(&mut site.shell("dnsgate doctor"));
        assert!(
            doctor.ends_with("\n0 failures, 0 warnings\n") && !doctor.contains("cloud"),
            "{doctor}"
        );
        let trace = run_ok(&mut site.shell("dnsgate trace web.service.consul"));
        assert!(
            trace.contains("1 instance") && !trace.contains("problem:"),
            "{trace}"
        );
    });
}
