//! The image, unpacked by umoci and run by runc.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::container::Packages;
use crate::support::{Process, command, http, require, run, run_ok, wait_until};

#[must_use]
pub fn available() -> bool {
    require(&["root", "umoci", "runc", "consul"])
}

/// An unpacked image, set to run in the test's network with a read-only root and no capability.
pub struct Bundle {
    /// The runtime's `config.json`.
    pub spec: Value,
    folder: TempDir,
}

impl Bundle {
    pub fn unpack() -> Self {
        let folder = TempDir::with_prefix("dnsgate-").unwrap();
        let script =
            r#"mkdir layout && tar -C layout -xf "$0" && umoci unpack --image "layout:$1" bundle"#;
        let name = concat!("localhost/dnsgate:", env!("CARGO_PKG_VERSION"));
        run_ok(
            command(&[], "sh")
                .args(["-c", script])
                .arg(Packages::build(1).image)
                .arg(name)
                .current_dir(&folder),
        );

        let mut spec: Value =
            serde_json::from_slice(&fs::read(folder.path().join("bundle/config.json")).unwrap())
                .unwrap();
        spec["root"]["readonly"] = json!(true);
        spec["process"]["terminal"] = json!(false);
        spec["process"]["capabilities"] = json!({});
        spec["linux"]["namespaces"]
            .as_array_mut()
            .unwrap()
            .retain(|namespace| namespace["type"] != "network");
        // Not the image's volumes, so that nothing is writable unless a test says so.
        spec["mounts"].as_array_mut().unwrap().retain(|mount| {
            ["/proc", "/dev"]
                .iter()
                .any(|at| mount["destination"] == *at)
        });
        Self { spec, folder }
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.spec["process"]["env"]
            .as_array_mut()
            .unwrap()
            .push(json!(format!("{name}={value}")));
    }

    pub fn mount_empty(&mut self, path: &str) {
        self.mount(json!({ "destination": path, "type": "tmpfs", "source": "none", "options": ["mode=777"] }));
    }

    pub fn mount_file(&mut self, path: &str, content: &str) {
        let source = self.folder.path().join(path.replace('/', "_"));
        fs::write(&source, content).unwrap();
        run_ok(command(&[], "chmod").arg("644").arg(&source));
        self.mount(json!({ "destination": path, "source": source, "options": ["bind", "ro"] }));
    }

    fn mount(&mut self, mount: Value) {
        self.spec["mounts"].as_array_mut().unwrap().push(mount);
    }

    /// Waits until `/live` at `admin` says yes.
    pub fn start(self, admin: IpAddr) -> Running {
        let folder = self.folder;
        fs::write(
            folder.path().join("bundle/config.json"),
            self.spec.to_string(),
        )
        .unwrap();
        let name = folder.path().file_name().unwrap().display().to_string();
        let mut start = runc(folder.path());
        start
            .args(["run", "--bundle"])
            .arg(folder.path().join("bundle"))
            .arg(&name);
        let process = Process::spawn(&mut start, &folder.path().join("log"));
        let running = Running {
            process,
            admin: SocketAddr::new(admin, 9153),
            name,
            folder,
        };
        wait_until("the container to be live", || {
            assert_eq!(running.process.exit_status(), None);
            running.get("/live") == Some(200)
        });
        running
    }
}

fn runc(folder: &Path) -> Command {
    let mut runc = command(&[], "runc");
    runc.arg("--root").arg(folder.join("state"));
    runc
}

/// A container that is deleted when dropped.
pub struct Running {
    pub process: Process,
    admin: SocketAddr,
    name: String,
    folder: TempDir,
}

impl Running {
    /// An HTTP route's status code.
    pub fn get(&self, path: &str) -> Option<u16> {
        http(self.admin, "GET", path, "")
            .ok()
            .map(|response| response.status)
    }

    pub fn status(&self) -> Value {
        http(self.admin, "GET", "/status", "").unwrap().json()
    }

    /// Waits until the first backend's state has this cause.
    #[track_caller]
    pub fn wait_cause(&self, cause: &str) {
        wait_until(&format!("a backend with the cause {cause}"), || {
            self.status()["zones"][0]["backends"][0]["cause"] == cause
        });
    }

    /// Waits until the gateway serves, with a first backend that is good by DNS and by the API.
    #[track_caller]
    pub fn wait_healthy(&self) {
        self.wait_cause("healthy");
        wait_until("the container to serve", || {
            self.get("/serving") == Some(200)
        });
    }

    /// Runs a command of dnsgate inside, as `kubectl exec` does.
    #[track_caller]
    pub fn exec(&self, arguments: &[&str]) -> String {
        run_ok(
            runc(self.folder.path())
                .args(["exec", &self.name, "dnsgate"])
                .args(arguments),
        )
    }

    /// The kernel's `status` file for the container's process.
    pub fn process_status(&self) -> String {
        let state: Value = run_ok(runc(self.folder.path()).args(["state", &self.name]))
            .parse()
            .unwrap();
        fs::read_to_string(format!("/proc/{}/status", state["pid"])).unwrap()
    }

    pub fn terminate(&self) {
        run_ok(runc(self.folder.path()).args(["kill", &self.name, "TERM"]));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- log of the container\n{}", self.log());
        }
        run(runc(self.folder.path()).args(["delete", "--force", &self.name]));
    }
}
