//! A mock project: a VPC with no route out, the module's rendered scripts, and VMs to run them.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::container::{self, Container, Packages};
use crate::google::{self, Google, Instance};
use crate::operator::{Operator, PROJECT};
use crate::support::{Client, Process, Transport, command, require, run_ok, wait_until};

pub const VIP: &str = "10.10.0.100";
const ROUTER: &str = "10.10.0.1";
const CLOUD_DNS: &str = "35.199.192.5";

pub fn available() -> bool {
    container::available() && require(&["consul", "micromamba", "zip", "losetup", "curl"])
}

fn sh(prefix: &[String], script: &str) -> String {
    run_ok(command(prefix, "sh").args(["-ec", script]))
        .trim()
        .into()
}

pub struct Project {
    pub operator: Operator,
    pub google: Arc<Google>,
    scripts: HashMap<String, String>,
}

impl Project {
    /// Call it inside `in_own_network`. That namespace is the VPC's router and Cloud DNS.
    pub fn new() -> Self {
        sh(
            &[],
            &format!("ip link add vpc up type bridge; ip address add {ROUTER}/24 dev vpc"),
        );
        sh(&[], &format!("ip address add {CLOUD_DNS} dev lo"));

        let operator = Operator::new();
        let secrets = operator.create_secrets();
        assert!(secrets.success(), "{secrets}");
        // As an editor on Windows would leave it.
        let token = operator.secret("consul-dns-token") + "\r\n";
        fs::write(operator.path("secrets/consul-dns-token"), token).unwrap();

        let packages = operator.path("packages");
        fs::create_dir(&packages).unwrap();
        fs::copy(Packages::build(1).deb, packages.join("dnsgate.deb")).unwrap();
        sh(
            &[],
            &format!(
                r#"zip -q -0 -j '{}/consul.zip' "$(command -v consul)""#,
                packages.display()
            ),
        );

        let scripts = operator.render(&variables(&packages), &secrets.stdout);
        Self {
            google: Google::start(&operator.path("")),
            operator,
            scripts,
        }
    }

    /// What outlives a VM. `role` is `server` or `gateway`.
    pub fn slot(&self, role: &str, number: u8) -> Slot<'_> {
        let (name, tag) = if role == "server" {
            ("consul", "consul-server")
        } else {
            ("dnsgate", "none")
        };
        let (name, address) = (
            format!("{name}-{number}"),
            IpAddr::from([10, 10, 0, 10 + number]),
        );
        self.google.instances.lock().push(Instance {
            name: name.clone(),
            address,
            tag,
        });

        let mut hold = command(&[], "unshare");
        let holder = Process::spawn(
            hold.args(["--net", "sleep", "1800"]),
            &self.operator.path("holder.log"),
        );
        let network = format!("/proc/{}/ns/net", holder.pid());
        wait_until("a namespace", || {
            fs::read_link(&network).unwrap() != fs::read_link("/proc/self/ns/net").unwrap()
        });
        sh(
            &[],
            &format!(
                "ip link add {name} up master vpc type veth peer name nic0 netns {}",
                holder.pid()
            ),
        );
        let inside = ["nsenter".into(), format!("--net={network}")];
        sh(
            &inside,
            &format!(
                "ip link set lo up; ip link set nic0 up; ip address add {address}/24 dev nic0"
            ),
        );
        sh(&inside, &format!("ip route add default via {ROUTER}"));

        let script = &self.scripts[role];
        let slot = Slot {
            project: self,
            script,
            name,
            address,
            network,
            disk: Disk::new(),
            _holder: holder,
        };
        slot.add_vip(VIP);
        slot
    }

    pub fn cloud_dns(&self, vip: &str, transport: Transport) -> Client {
        Client::new(transport, format!("{vip}:53").parse().unwrap())
            .source(CLOUD_DNS.parse().unwrap())
    }
}

fn variables(packages: &Path) -> Value {
    let package = |base: &str, file: &str| {
        let digest = run_ok(command(&[], "sha256sum").arg(packages.join(file)));
        json!({ "url": format!("{base}/{file}"), "sha256": digest.split(' ').next() })
    };
    let (consul, dnsgate) = (
        package("https://packages.example", "consul.zip"),
        package("gs://packages", "dnsgate.deb"),
    );
    let secret = |name| format!("projects/{PROJECT}/secrets/consul-{name}");
    json!({
        "project_id": PROJECT,
        "region": "europe-west1",
        "zones": ["europe-west1-b", "europe-west1-c", "europe-west1-d"],
        "network": format!("projects/{PROJECT}/global/networks/main"),
        "subnetwork": format!("projects/{PROJECT}/regions/europe-west1/subnetworks/consul"),
        "datacenter": "dc1",
        "dnsgate_settings": { "cache": { "size": "16MiB" }, "zone": { "deadline": "3s" } },

        "address": VIP,
        "drain_seconds": 5,
        "packages": { "consul": consul, "dnsgate": dnsgate },
        "client_ranges": { "api": ["10.10.0.0/24"] },
        // Never due, so that the test takes the only one.
        "snapshots": { "bucket": "snapshots", "schedule": "2199-01-01 03:00:00" },
        // Lets the leader ride out a busy machine.
        "consul_settings": { "performance": { "raft_multiplier": 3 }, "retry_interval": "1s" },

        "frontend": { "address": VIP, "drain_seconds": 5 },
        "package": dnsgate,
        "backends": ["10.10.0.11"],
        "consul_api": { "url": "https://10.10.0.11:8501", "tls_server_name": "server.dc1.consul" },
        "gateway_secrets": { "dns_token": secret("dns-token"), "tls_ca": secret("tls-ca") },
    })
}

/// A blank block device.
pub struct Disk {
    pub device: String,
    _file: NamedTempFile,
}

impl Disk {
    fn new() -> Self {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(256 << 20).unwrap();
        let device = run_ok(
            command(&[], "losetup")
                .args(["--find", "--show"])
                .arg(file.path()),
        );
        Self {
            device: device.trim().into(),
            _file: file,
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = command(&[], "losetup")
            .args(["--detach", &self.device])
            .status();
    }
}

/// A name, an address and a data disk.
pub struct Slot<'a> {
    project: &'a Project,
    script: &'a str,
    pub name: String,
    pub address: IpAddr,
    pub disk: Disk,
    network: String,
    _holder: Process,
}

impl Slot<'_> {
    /// A VM with a new boot disk, which has not yet run its start-up script.
    pub fn create_vm(&self) -> Container {
        let vm = Container::boot_with(&[
            &format!("--network-namespace-path={}", self.network),
            &format!("--hostname={}", self.name),
            &format!("--bind={}", self.disk.device),
        ]);
        vm.write("/root/startup-script", self.script);
        vm.write(
            "/etc/hosts",
            &format!(
                "127.0.0.1 localhost\n{} {}\n",
                google::ADDRESS,
                google::HOSTS.join(" ")
            ),
        );
        vm.write(
            "/etc/ssl/certs/ca-certificates.crt",
            &self.project.google.ca(),
        );
        vm.sh_ok(&format!(
            "systemctl set-environment GCE_METADATA_HOST={}",
            google::ADDRESS
        ));
        vm.sh_ok(&format!(
            "mkdir -p /dev/disk/by-id; ln -s {} /dev/disk/by-id/google-consul-data",
            self.disk.device
        ));
        vm
    }

    /// Adds the local route that Google's guest agent adds for a load balancer's address.
    pub fn add_vip(&self, vip: &str) {
        sh(
            &[],
            &format!(
                "nsenter --net={} ip route add local {vip} dev nic0 proto 66",
                self.network
            ),
        );
    }

    /// Makes the load balancer at `vip` send everything to this VM.
    pub fn take_traffic(&self, vip: &str) {
        sh(&[], &format!("ip route replace {vip} via {}", self.address));
    }
}

pub fn startup_script(vm: &Container) -> Command {
    let mut script = vm.command("env");
    script.args([
        &format!("GCE_METADATA_HOST={}", google::ADDRESS),
        "bash",
        "/root/startup-script",
    ]);
    script
}
