//! Starts each subject, with the settings that make it fastest.

use std::ffi::OsStr;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};

use crate::certificates::SERVER_NAME;
use crate::consul::{self, HTTP_PORT, HTTPS_PORT};
use crate::lab::{Core, Lab};
use crate::process::{PROBE, Process};
use crate::subject::Subject;

/// What a subject is asked to do.
pub struct Setup {
    pub backends: Vec<SocketAddr>,
    pub core: Core,
    /// Turns on dnsdist's and Unbound's caches. dnsgate's is always on. CoreDNS's would raise a TTL of 0.
    pub cache: bool,
    /// dnsgate's zones beside `consul`.
    pub more_zones: Vec<String>,
    /// Replaces dnsgate's default `allow`.
    pub allow: Option<Vec<String>>,
    /// The backends are real servers, whose API dnsgate should read.
    pub has_consul_api: bool,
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
            has_consul_api: false,
            more_tables: String::new(),
            memory_cap_mib: None,
        }
    }

    fn each_backend(&self, text: impl Fn(&SocketAddr) -> String) -> String {
        self.backends.iter().map(text).collect()
    }
}

/// Starts `subject` and waits for its first answer.
pub fn start(lab: &Lab, subject: Subject, setup: &Setup) -> Result<Process> {
    let (listen, admin) = (lab.fresh_address(), lab.fresh_address());
    let run = |program: &OsStr, flags: &[&str], config: String| {
        let mut command = lab.command(setup.core, "prlimit");
        if let Some(mib) = setup.memory_cap_mib {
            command.arg(format!("--data={}", mib << 20));
        }
        command.arg(program).args(flags);
        command.arg(lab.write(&format!("{}.conf", subject.name()), &config)?);
        lab.serve(subject.name(), command, listen)
    };
    let run_dnsgate = |program: &OsStr| {
        let config = dnsgate(lab, subject, listen, admin, setup);
        let mut process = run(program, &["run", "--config"], config)?;
        process.metrics_address = Some(admin);
        Ok(process)
    };
    match subject {
        Subject::Direct => bail!("there is nothing to start"),
        // The least that a cache hit can cost is to answer with no lookup at all.
        Subject::Floor if setup.cache => lab.backend(setup.core, 0, &[listen]),
        Subject::Floor => {
            let mut command = lab.command(setup.core, std::env::current_exe()?);
            command.args(["relay", &listen.to_string(), &setup.backends[0].to_string()]);
            lab.serve(subject.name(), command, listen)
        }
        Subject::Dnsgate | Subject::DnsgateHttp | Subject::DnsgateMinTtl => {
            run_dnsgate(lab.options.dnsgate.as_ref())
        }
        Subject::Baseline => run_dnsgate(
            lab.options
                .baseline
                .as_ref()
                .context("no --baseline")?
                .as_ref(),
        ),
        Subject::Dnsdist => run(
            "dnsdist".as_ref(),
            &["--supervised", "--disable-syslog", "--config"],
            dnsdist(listen, setup),
        ),
        Subject::Unbound => run("unbound".as_ref(), &["-d", "-c"], unbound(listen, setup)),
        Subject::CoreDns => run("coredns".as_ref(), &["-conf"], coredns(listen, setup)),
        Subject::CachingAgent => consul::start_caching_agent(lab),
    }
}

fn dnsgate(
    lab: &Lab,
    subject: Subject,
    listen: SocketAddr,
    admin: SocketAddr,
    setup: &Setup,
) -> String {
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
    let backends = setup.each_backend(|backend| format!("\"{backend}\", "));
    for zone in setup
        .more_zones
        .iter()
        .map(String::as_str)
        .chain(["consul"])
    {
        config += &format!("[[zones]]\nname = \"{zone}\"\nbackends = [{backends}]\n");
    }
    let has_min_ttl = subject == Subject::DnsgateMinTtl;
    if has_min_ttl {
        config += "min_ttl = \"1s\"\n";
    }
    if setup.has_consul_api {
        let server = setup.backends[0].ip();
        // Said outright, because a baseline may have another default.
        config += &format!("[zones.consul]\nwatch = {}\n", !has_min_ttl);
        if subject == Subject::DnsgateHttp {
            config += &format!("http = \"http://{server}:{HTTP_PORT}\"\n");
        } else {
            config += &format!("http = \"https://{server}:{HTTPS_PORT}\"\n");
            config += &format!("ca_file = {:?}\n", lab.certificates.authority);
            config += &format!("tls_server_name = \"{SERVER_NAME}\"\n");
        }
    }
    config + &setup.more_tables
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

fn coredns(listen: SocketAddr, setup: &Setup) -> String {
    let backends = setup.each_backend(|backend| format!(" {backend}"));
    let (address, port) = (listen.ip(), listen.port());
    format!("consul:{port} {{\n  bind {address}\n  forward .{backends}\n}}\n")
}
