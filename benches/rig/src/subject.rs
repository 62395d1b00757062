//! The programs under test, each with the settings that make it fastest.

use std::net::SocketAddr;

use anyhow::Result;

use crate::lab::{Core, Lab, PROBE};
use crate::metrics;
use crate::process::Process;

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// No gateway: the load asks the backend itself.
    Direct,
    Floor,
    Dnsgate,
    DnsgateNoCache,
    DnsgateMinTtl,
    DnsgateWatch,
    Dnsdist,
    Unbound,
    Dnsmasq,
    CoreDns,
}

/// What a subject is asked to do.
pub struct Setup {
    pub backends: Vec<SocketAddr>,
    pub core: Core,
    /// Turns on the peers' caches. dnsgate's cache follows from which subject it is.
    pub cache: bool,
    /// dnsgate's zones beside `consul`.
    pub more_zones: Vec<String>,
    /// Replaces dnsgate's default `allow`.
    pub allow: Option<Vec<String>>,
    /// Gives dnsgate a `[zones.consul]`.
    pub consul_api: Option<SocketAddr>,
    /// Added to dnsgate's configuration.
    pub more_tables: String,
    /// A limit on its data segment, past which an allocation fails.
    pub memory_cap_mib: Option<u64>,
}

impl Setup {
    pub fn forwarding_to(backends: &[SocketAddr]) -> Self {
        Self {
            backends: backends.to_vec(),
            core: Core::Subject,
            cache: false,
            more_zones: Vec::new(),
            allow: None,
            consul_api: None,
            more_tables: String::new(),
            memory_cap_mib: None,
        }
    }

    fn each_backend(&self, text: impl Fn(&SocketAddr) -> String) -> String {
        self.backends.iter().map(text).collect()
    }
}

impl Subject {
    pub const ALL: [Self; 10] = [
        Self::Direct,
        Self::Floor,
        Self::Dnsgate,
        Self::DnsgateNoCache,
        Self::DnsgateMinTtl,
        Self::DnsgateWatch,
        Self::Dnsdist,
        Self::Unbound,
        Self::Dnsmasq,
        Self::CoreDns,
    ];
    pub const PEERS: [Self; 4] = [Self::Dnsdist, Self::Unbound, Self::Dnsmasq, Self::CoreDns];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        self.name_and_label().0
    }

    /// Its name in tables.
    pub fn label(self) -> &'static str {
        self.name_and_label().1
    }

    fn name_and_label(self) -> (&'static str, &'static str) {
        match self {
            Self::Direct => ("direct", "backend alone"),
            Self::Floor => ("floor", "floor"),
            Self::Dnsgate => ("dnsgate-default", "dnsgate"),
            Self::DnsgateNoCache => ("dnsgate-no-cache", "dnsgate, cache off"),
            Self::DnsgateMinTtl => ("dnsgate-min-ttl", "dnsgate, min_ttl 1s"),
            Self::DnsgateWatch => ("dnsgate-watch", "dnsgate, watch"),
            Self::Dnsdist => ("dnsdist", "dnsdist"),
            Self::Unbound => ("unbound", "Unbound"),
            Self::Dnsmasq => ("dnsmasq", "dnsmasq"),
            Self::CoreDns => ("coredns", "CoreDNS"),
        }
    }

    pub fn is_dnsgate(self) -> bool {
        self.name().starts_with("dnsgate")
    }

    /// Starts the subject and waits for its first answer, and for its watch.
    pub fn start(self, lab: &Lab, setup: &Setup) -> Result<Process> {
        let (listen, admin) = (lab.fresh_address(), lab.fresh_address());
        let (program, flags, config): (_, &[&str], _) = match self {
            Self::Direct => unreachable!("scenarios ask the backend itself"),
            // The least that a cache hit can cost is to answer with no lookup at all.
            Self::Floor if setup.cache => return lab.backend(setup.core, 0, &[listen]),
            Self::Floor => {
                let mut command = lab.command(setup.core, std::env::current_exe()?);
                command.args(["relay", &listen.to_string(), &setup.backends[0].to_string()]);
                return lab.serve(self.name(), command, listen);
            }
            Self::Dnsgate | Self::DnsgateNoCache | Self::DnsgateMinTtl | Self::DnsgateWatch => (
                lab.options.dnsgate.as_os_str(),
                &["run", "--config"],
                self.dnsgate(listen, admin, setup),
            ),
            Self::Dnsdist => (
                "dnsdist".as_ref(),
                &["--supervised", "--disable-syslog", "--config"],
                dnsdist(listen, setup),
            ),
            Self::Unbound => ("unbound".as_ref(), &["-d", "-c"], unbound(listen, setup)),
            Self::Dnsmasq => ("dnsmasq".as_ref(), &["-d", "-C"], dnsmasq(listen, setup)),
            Self::CoreDns => ("coredns".as_ref(), &["-conf"], coredns(listen, setup)),
        };
        let mut command = lab.command(setup.core, "prlimit");
        command
            .args(
                setup
                    .memory_cap_mib
                    .map(|mib| format!("--data={}", mib << 20)),
            )
            .arg(program);
        command.args(flags);
        command.arg(lab.write(&format!("{}.conf", self.name()), &config)?);
        let mut process = lab.serve(self.name(), command, listen)?;
        process.http = self.is_dnsgate().then_some(admin);
        if self == Self::DnsgateWatch {
            metrics::await_watch(&process)?;
        }
        Ok(process)
    }

    fn dnsgate(self, listen: SocketAddr, admin: SocketAddr, setup: &Setup) -> String {
        // A socket's path must be short, and benches/compare mounts a /dev/shm of its own.
        let scratch = format!("/dev/shm/dnsgate-{}", listen.port());
        let mut config = format!("[server]\nlisten = [\"{listen}\"]\nstate_dir = \"{scratch}\"\n");
        if setup.core != Core::Any {
            config += "workers = 1\n";
        }
        if let Some(allow) = &setup.allow {
            config += &format!("allow = {allow:?}\n");
        }
        config += &format!("[admin]\nlisten = \"{admin}\"\nsocket = \"{scratch}.sock\"\n");
        if self == Self::DnsgateNoCache {
            config += "[cache]\nenabled = false\n";
        }
        let backends = setup.each_backend(|backend| format!("\"{backend}\", "));
        for zone in setup
            .more_zones
            .iter()
            .map(String::as_str)
            .chain(["consul"])
        {
            config += &format!("[[zones]]\nname = \"{zone}\"\nbackends = [{backends}]\n");
            if self == Self::DnsgateMinTtl {
                config += "min_ttl = \"1s\"\n";
            }
            if let Some(api) = setup.consul_api {
                config += &format!("[zones.consul]\nhttp = \"http://{api}\"\ndiscover = false\n");
            }
            if self == Self::DnsgateWatch {
                config += "watch = true\n";
            }
        }
        config + &setup.more_tables
    }
}

fn dnsdist(listen: SocketAddr, setup: &Setup) -> String {
    let servers = setup.each_backend(|backend| {
        format!("newServer({{address='{backend}', checkName='{PROBE}.', maxInFlight=256}})\n")
    });
    let cache = if setup.cache {
        "getPool(''):setCache(newPacketCache(100000))"
    } else {
        ""
    };
    format!(
        "setSecurityPollSuffix('')
setUDPMultipleMessagesVectorSize(64)
setUDPSocketBufferSizes(4194304, 4194304)
setRingBuffersOptions({{recordQueries=false, recordResponses=false}})
setMaxTCPClientThreads(1)
setLocal('{listen}', {{maxInFlight=256}})
{servers}{cache}
"
    )
}

fn unbound(listen: SocketAddr, setup: &Setup) -> String {
    let at = |address: &SocketAddr| format!("{}@{}", address.ip(), address.port());
    let listen = at(&listen);
    let backends = setup.each_backend(|backend| format!("  forward-addr: {}\n", at(backend)));
    let no_cache = if setup.cache { "no" } else { "yes" };
    format!(
        "server:
  interface: {listen}
  username: \"\"
  chroot: \"\"
  directory: \"\"
  pidfile: \"\"
  use-syslog: no
  num-threads: 1
  module-config: iterator
  do-ip6: no
  do-not-query-localhost: no
  qname-minimisation: no
  outgoing-range: 900
  num-queries-per-thread: 512
  incoming-num-tcp: 32
  so-rcvbuf: 4m
forward-zone:
  name: consul
  forward-no-cache: {no_cache}
{backends}"
    )
}

fn dnsmasq(listen: SocketAddr, setup: &Setup) -> String {
    let servers = setup
        .each_backend(|backend| format!("server=/consul/{}#{}\n", backend.ip(), backend.port()));
    let (address, port) = (listen.ip(), listen.port());
    let cache_size = if setup.cache { 10_000 } else { 0 };
    // query-port=0 keeps one upstream socket instead of opening one for each query.
    format!(
        "listen-address={address}
port={port}
bind-interfaces
no-resolv
no-hosts
query-port=0
dns-forward-max=1024
cache-size={cache_size}
{servers}"
    )
}

fn coredns(listen: SocketAddr, setup: &Setup) -> String {
    let backends = setup.each_backend(|backend| format!(" {backend}"));
    let (address, port) = (listen.ip(), listen.port());
    let cache = if setup.cache { "cache" } else { "" };
    format!("consul:{port} {{\n  bind {address}\n  forward .{backends}\n  {cache}\n}}\n")
}
