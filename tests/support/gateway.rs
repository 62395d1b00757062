//! The built `dnsgate`, run as an operator would run it.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use serde_json::Value;
use tempfile::TempDir;
use toml_edit::{Array, DocumentMut, table, value};

use super::address::Loopback;
use super::backend::Backend;
use super::client::{Client, Transport};
use super::http::{HttpResponse, http_via};
use super::process::{Finished, Process, command, read_log, run, show_log_on_failure};
use super::require::is_in_own_network;
use super::wait::{wait_for, wait_until};

/// No fixture listens on this port.
const CLOSED_API_PORT: u16 = 18_499;

/// A `[[zones]]` table. Keys that follow it in the text belong to it.
pub fn zone(name: &str, backends: &[SocketAddr]) -> String {
    let backends: Vec<_> = backends.iter().map(SocketAddr::to_string).collect();
    format!("[[zones]]\nname = {name:?}\nbackends = {backends:?}\n")
}

/// A gateway with its own folder and loopback address. It is killed when dropped.
///
/// Where the configuration is silent, the fixture sets `listen`, `state_dir` and `workers = 2`
/// in `[server]`, and `listen` and `socket` in `[admin]`. In the text, `{dir}` and `{ip}` stand
/// for the folder and the address.
pub struct Gateway {
    /// The first DNS listener; for a wildcard, the fixture's own address at that port.
    pub addr: SocketAddr,
    pub admin: SocketAddr,
    process: Option<Process>,
    prefix: Vec<String>,
    env: Vec<(String, String)>,
    args: Vec<String>,
    loopback: Loopback,
    dir: TempDir,
}

impl Gateway {
    /// Starts a gateway and waits until it is ready.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        let gateway = Self::new(config).spawned();
        gateway.wait_ready();
        gateway
    }

    /// Starts a gateway before `N` scripted backends for `consul`, and waits until all are good.
    /// `more` follows that zone in the file: first its keys, then any other tables.
    #[track_caller]
    pub fn with_backends<const N: usize>(more: &str) -> (Self, [Backend; N]) {
        let backends = Backend::several();
        let gateway =
            Self::start(&(zone("consul", &backends.each_ref().map(|backend| backend.addr)) + more));
        gateway.wait_all_good();
        (gateway, backends)
    }

    /// Writes the configuration and starts nothing.
    pub fn new(config: &str) -> Self {
        let loopback = Loopback::reserve();
        let mut gateway = Self {
            addr: loopback.port(15_353),
            admin: loopback.port(19_153),
            process: None,
            prefix: Vec::new(),
            env: Vec::new(),
            args: Vec::new(),
            loopback,
            dir: TempDir::with_prefix("dnsgate-").unwrap(),
        };
        if let Ok(written) = gateway.write_config(config).parse::<DocumentMut>() {
            let dns = written["server"].get("listen").and_then(|list| list.get(0));
            gateway.addr = gateway.reachable(dns).unwrap_or(gateway.addr);
            let admin = written["admin"].get("listen");
            gateway.admin = gateway.reachable(admin).unwrap_or(gateway.admin);
        }
        gateway
    }

    /// Puts words such as `ip netns exec vm1` before every command and HTTP request.
    /// The prefix must end by executing its command, so that signals reach the gateway.
    pub fn prefix(mut self, words: &[impl AsRef<str>]) -> Self {
        self.prefix = words.iter().map(|word| word.as_ref().into()).collect();
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    /// Adds flags to `dnsgate run`.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.into()));
        self
    }

    pub fn spawned(mut self) -> Self {
        self.spawn();
        self
    }

    /// Starts the process without waiting for it, after killing an earlier one.
    pub fn spawn(&mut self) {
        self.kill();
        let mut run = self.command(&["run"]);
        self.process = Some(Process::spawn(run.args(&self.args), &self.log_path()));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Replaces the file and returns its text. Text that is not TOML is written as it is.
    pub fn write_config(&self, config: &str) -> String {
        let config = config
            .replace("{dir}", self.dir().to_str().unwrap())
            .replace("{ip}", &self.loopback.ip.to_string());
        let config = config.parse().map_or(config, |toml| self.completed(toml));
        fs::write(self.config_path(), &config).unwrap();
        config
    }

    fn completed(&self, mut config: DocumentMut) -> String {
        let path = |name: &str| value(self.dir().join(name).to_str().unwrap());
        let listen = Array::from_iter([self.addr.to_string()]);
        for (section, key, default) in [
            ("server", "listen", value(listen)),
            ("server", "state_dir", path("state")),
            ("server", "workers", value(2)),
            ("admin", "listen", value(self.admin.to_string())),
            ("admin", "socket", path("control.sock")),
        ] {
            let section = config.entry(section).or_insert(table());
            let section = section.as_table_like_mut().unwrap();
            section.entry(key).or_insert(default);
        }
        config.to_string()
    }

    fn reachable(&self, listener: Option<&toml_edit::Item>) -> Option<SocketAddr> {
        let listener: SocketAddr = listener?.as_str()?.parse().ok()?;
        Some(match listener {
            _ if !listener.ip().is_unspecified() => listener,
            SocketAddr::V4(_) => self.loopback.port(listener.port()),
            SocketAddr::V6(_) => (std::net::Ipv6Addr::LOCALHOST, listener.port()).into(),
        })
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir().join("dnsgate.toml")
    }

    fn log_path(&self) -> PathBuf {
        self.dir().join("log")
    }

    /// `dnsgate ARGS --config FILE`, ready to spawn.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = command(&self.prefix, env!("CARGO_BIN_EXE_dnsgate"));
        command.args(args).arg("--config").arg(self.config_path());
        // An implied API is on this port of each backend. A developer's own agent may hold the usual port on every
        // address.
        if !is_in_own_network() {
            command.env(
                "CONSUL_HTTP_ADDR",
                self.loopback.port(CLOSED_API_PORT).to_string(),
            );
        }
        command.envs(self.env.clone()).current_dir(self.dir());
        command
    }

    pub fn cli(&self, args: &[&str]) -> Finished {
        run(&mut self.command(args))
    }

    pub fn client(&self, transport: Transport) -> Client {
        Client::new(transport, self.addr)
    }

    pub fn udp(&self) -> Client {
        self.client(Transport::Udp)
    }

    pub fn tcp(&self) -> Client {
        self.client(Transport::Tcp)
    }

    #[track_caller]
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the gateway was not spawned")
    }

    #[track_caller]
    pub fn signal(&self, signal: &str) {
        self.process().signal(signal);
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        self.process().wait_exit()
    }

    /// Standard output and standard error, of every start so far.
    pub fn log(&self) -> String {
        read_log(&self.log_path())
    }

    #[track_caller]
    pub fn wait_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), || {
            self.log().contains(text)
        });
    }

    pub fn try_get(&self, path: &str) -> std::io::Result<HttpResponse> {
        http_via(&self.prefix, self.admin, "GET", path, "")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> HttpResponse {
        self.try_get(path).unwrap()
    }

    /// Waits for an HTTP status, and fails at once if the process ends.
    #[track_caller]
    pub fn wait_http(&self, path: &str, status: u16) {
        wait_until(&format!("{status} from {path}"), || {
            assert_eq!(self.process().exit_status(), None, "the gateway ended");
            self.try_get(path).is_ok_and(|got| got.status == status)
        });
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        self.wait_http("/ready", 200);
    }

    #[track_caller]
    pub fn wait_live(&self) {
        self.wait_http("/live", 200);
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.get("/status").json()
    }

    /// The backends of every zone in `/status`.
    #[track_caller]
    pub fn backends(&self) -> Vec<Value> {
        let status = self.status();
        let zones = status["zones"].as_array().expect("zones in /status");
        let backends = zones.iter().filter_map(|zone| zone["backends"].as_array());
        backends.flatten().cloned().collect()
    }

    #[track_caller]
    pub fn backend(&self, addr: SocketAddr) -> Option<Value> {
        let mut backends = self.backends().into_iter();
        backends.find(|backend| backend["address"] == addr.to_string())
    }

    /// Waits for `"good"`, `"stale"` or `"down"`, and returns the backend's entry.
    #[track_caller]
    pub fn wait_state(&self, addr: SocketAddr, state: &str) -> Value {
        wait_for(&format!("{addr} to be {state}"), || {
            self.backend(addr).filter(|entry| entry["state"] == state)
        })
    }

    #[track_caller]
    pub fn wait_all_good(&self) {
        wait_until("every backend to be good", || {
            let backends = self.backends();
            !backends.is_empty() && backends.iter().all(|entry| entry["state"] == "good")
        });
    }

    /// The sum of the samples of `name` that carry all these labels; 0 if there is none.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let has_labels = |series: &str| {
            labels.iter().all(|(key, value)| {
                let label = |before| series.contains(&format!("{before}{key}=\"{value}\""));
                label('{') || label(',')
            })
        };
        let page = self.get("/metrics").body;
        page.lines()
            .filter_map(|line| line.rsplit_once(' '))
            .filter(|(series, _)| series.split('{').next() == Some(name) && has_labels(series))
            .fold(0.0, |sum, (_, value)| sum + value.parse::<f64>().unwrap())
    }

    /// How many queries have ended with an outcome such as `"cached"` or `"shed"`.
    #[track_caller]
    pub fn queries_ended(&self, outcome: &str) -> usize {
        self.metric("dnsgate_queries_total", &[("outcome", outcome)]) as usize
    }

    /// How often a worker has taken a backend out of use.
    #[track_caller]
    pub fn blames(&self) -> usize {
        self.metric("dnsgate_backend_blames_total", &[]) as usize
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        show_log_on_failure(format!("dnsgate at {}", self.addr), &self.log_path());
    }
}
