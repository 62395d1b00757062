//! `dnsgate demo`: a real gateway before three built-in backends, which the user breaks by typing commands.

use std::{
    io::{self, IsTerminal, Write},
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinHandle,
};

use super::terminal::{BOLD, PLAIN, Table, latency};
use crate::{
    config::{BackendSpec, Config, ConsulConfig, Source},
    control::logging,
    daemon::{Daemon, Signals},
    demo::{Burst, Condition, DemoAgent, is_free, steady_load},
};

const DNS_PORT: u16 = 8053;
const ADMIN_PORT: u16 = 8153;
const BACKEND_PORTS: [u16; 3] = [8651, 8652, 8653];
const COMMANDS: [[&str; 2]; 5] = [
    [
        "down 1",
        "close backend 1's port (there are 1, 2 and 3, and all)",
    ],
    ["freeze 1", "make it hang"],
    ["up 1", "bring it back"],
    [
        "load",
        "start or stop a trickle of queries, for top and tail to show",
    ],
    ["quit", "or Ctrl-C"],
];

#[derive(Debug, clap::Args)]
pub struct DemoArgs {
    /// The port for DNS on 127.0.0.1 [default: 8053, or any free one if that is busy]
    #[arg(long, short)]
    port: Option<u16>,
}

pub async fn execute(source: Source, args: DemoArgs) -> anyhow::Result<ExitCode> {
    let folder = tempfile::Builder::new()
        .prefix("dnsgate-")
        .tempdir()
        .context("cannot make a folder; set TMPDIR")?;
    let mut backends = Vec::new();
    for port in BACKEND_PORTS {
        backends.push(DemoAgent::start(port).await?);
    }
    let config = configure(&source, args.port, &backends, folder.path()).await?;
    let socket = config.admin.socket.clone();
    logging::init(&config.log);
    let daemon = Daemon::start(config, None, Signals::listen()?).await?;
    let dns = *daemon
        .dns_addresses()
        .first()
        .context("the gateway has no listener")?;
    let admin = daemon.admin_address();
    let mut zones = daemon.gateway().zones;
    let guide = async {
        zones
            .wait_for(|zones| {
                let mut backends = zones.iter().flat_map(|zone| &zone.backends);
                backends.all(|backend| backend.health.is_usable())
            })
            .await?;
        let demo = Demo {
            dns,
            backends,
            load: None,
        };
        demo.attend(admin, &socket).await
    };
    tokio::select! {
        result = daemon.run() => result?,
        result = guide => result?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Only `--config` is read, and only its tuning: the demo must never touch what a real gateway on this host uses.
async fn configure(
    source: &Source,
    port: Option<u16>,
    backends: &[DemoAgent],
    folder: &Path,
) -> anyhow::Result<Config> {
    let mut config = Config::default();
    if source.file.is_some() {
        let tuned = source.load()?;
        config.health = tuned.health;
        config.cache = tuned.cache;
        config.limits = tuned.limits;
        config.rate_limit = tuned.rate_limit;
        config.log = tuned.log;
    }
    // The first backend holds its port alone, so of two demos started together only one tries for the usual ports.
    let first_demo = backends[0].address().port() == BACKEND_PORTS[0];
    let usual_or_any = async |usual| {
        if first_demo && is_free(usual).await {
            usual
        } else {
            0
        }
    };
    let port = match port {
        Some(port) => {
            ensure!(
                is_free(port).await,
                "port {port} is busy or needs root; give another, or leave out --port"
            );
            port
        }
        None => usual_or_any(DNS_PORT).await,
    };
    config.server.listen = vec![(Ipv4Addr::LOCALHOST, port).into()];
    config.server.workers = Some(2);
    config.server.state_dir = folder.into();
    config.admin.listen = (Ipv4Addr::LOCALHOST, usual_or_any(ADMIN_PORT).await).into();
    config.admin.socket = folder.join("sock");
    let spec = |address: SocketAddr| BackendSpec::Address {
        ip: address.ip(),
        interface: None,
        port: Some(address.port()),
    };
    // The built-in backends have no API, and a real agent on this host is not theirs.
    config.zones[0].consul = Some(ConsulConfig {
        enabled: false,
        ..ConsulConfig::default()
    });
    config.zones[0].backends = backends.iter().map(DemoAgent::address).map(spec).collect();
    Ok(config)
}

struct Demo {
    dns: SocketAddr,
    backends: Vec<DemoAgent>,
    load: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Demo {
    /// Obeys commands until `quit`. The end of the input ends nothing, so the demo can run unattended.
    async fn attend(mut self, admin: SocketAddr, socket: &Path) -> anyhow::Result<()> {
        let mut toggle = signal(SignalKind::user_defined1())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let on_terminal = io::stdin().is_terminal();
        // Puts an answer in the store, for when every backend is taken down.
        Burst::send(self.dns).await?;
        // A demo whose reader has left, as after `| head`, still serves.
        let _ = self.introduce(&mut anstream::stdout(), admin, socket);
        let mut lines = input_lines(on_terminal);
        loop {
            let line = tokio::select! {
                Some(line) = lines.recv() => line.to_lowercase(),
                _ = toggle.recv() => "1".into(),
                _ = hangup.recv(), if on_terminal => return Ok(()),
            };
            let said = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                ["quit" | "q" | "exit"] => return Ok(()),
                ["load"] => Ok(self.toggle_load().into()),
                ["down", which] => self.set(which, Some(Condition::Down)).await,
                ["freeze", which] => self.set(which, Some(Condition::Frozen)).await,
                ["up", which] => self.set(which, Some(Condition::Up)).await,
                [which] if which.parse::<usize>().is_ok() => self.set(which, None).await,
                _ => Ok(format!(
                    "the commands are: {}",
                    COMMANDS.map(|[command, _]| command).join(", ")
                )),
            };
            let said = said.unwrap_or_else(|error| format!("{error:#}"));
            let _ = writeln!(io::stdout(), "{said}");
        }
    }

    fn introduce(&self, out: &mut impl Write, admin: SocketAddr, socket: &Path) -> io::Result<()> {
        let addresses: Vec<_> = self
            .backends
            .iter()
            .map(|backend| backend.address().to_string())
            .collect();
        writeln!(out, "\n{BOLD}dnsgate is answering at {}{BOLD:#}", self.dns)?;
        writeln!(out, "Its built-in backends are {}.", addresses.join(", "))?;

        writeln!(out, "\n{BOLD}In another terminal, ask it:{BOLD:#}")?;
        for question in [
            "web.service.consul",
            "web.service.consul SRV",
            "primary.db.service.consul",
            "worker.service.consul",
        ] {
            writeln!(
                out,
                "  dig @{} -p {} {question} +short",
                self.dns.ip(),
                self.dns.port()
            )?;
        }
        writeln!(out, "\n{BOLD}Look inside it:{BOLD:#}")?;
        let program = std::env::args_os()
            .next()
            .unwrap_or_else(|| "dnsgate".into());
        let program = shell_word(&program.to_string_lossy());
        let socket = shell_word(&socket.to_string_lossy());
        for command in ["status", "top", "tail", "trace web.service.consul"] {
            writeln!(out, "  {program} {command} --socket {socket}")?;
        }
        writeln!(out, "  curl http://{admin}/metrics")?;
        writeln!(
            out,
            "\n{BOLD}Type here to break it, and see that no query fails:{BOLD:#}"
        )?;
        let mut commands = Table::default();
        for [command, effect] in COMMANDS {
            commands.row(PLAIN, ["", command, effect]);
        }
        commands.write(out)?;
        writeln!(
            out,
            "From elsewhere, `kill -USR1 {}` takes backend 1 down, or brings it back.\n",
            std::process::id()
        )
    }

    /// Puts backends in `condition`, and says how a burst of queries then fares. `None` takes a backend down if it is
    /// up, and otherwise brings it back.
    async fn set(&mut self, which: &str, condition: Option<Condition>) -> anyhow::Result<String> {
        let mut said = String::new();
        for (number, backend) in (1..).zip(&mut self.backends) {
            if which == "all" || which.parse() == Ok(number) {
                let toggled = if backend.condition() == Condition::Up {
                    Condition::Down
                } else {
                    Condition::Up
                };
                backend.set(condition.unwrap_or(toggled)).await?;
                said += &format!(
                    "backend {number} ({}) is {}\n",
                    backend.address(),
                    backend.condition().as_str()
                );
            }
        }
        ensure!(!said.is_empty(), "the backends are 1, 2 and 3, or all");
        let Burst {
            answered,
            last_good,
            slowest_seconds,
        } = Burst::send(self.dns).await?;
        said += &format!(
            "  {answered} of {} queries answered, the slowest in {}",
            Burst::QUERIES,
            latency(slowest_seconds)
        );
        if last_good > 0 {
            said += &format!("; {last_good} got the last good answer");
        }
        Ok(said)
    }

    fn toggle_load(&mut self) -> &'static str {
        if let Some(load) = self.load.take() {
            load.abort();
            return "the load has stopped";
        }
        self.load = Some(tokio::spawn(steady_load(self.dns)));
        "sending up to 50 queries a second; `load` again stops them"
    }
}

fn input_lines(on_terminal: bool) -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        // Reading the terminal from the background, as in `dnsgate demo &`, would stop the whole process.
        while on_terminal && in_background() {
            std::thread::sleep(Duration::from_millis(500));
        }
        io::stdin()
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.blocking_send(line))
    });
    lines
}

fn in_background() -> bool {
    let stat = procfs::process::Process::myself().and_then(|process| process.stat());
    // With no terminal, the foreground group is -1.
    stat.is_ok_and(|stat| stat.tpgid != -1 && stat.tpgid != stat.pgrp)
}

fn shell_word(text: &str) -> String {
    if text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
    {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
