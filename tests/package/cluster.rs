//! A real Kubernetes API server on loopback. It has no nodes and no controllers, so it starts no pod.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Process, command, require, run, run_ok, wait_until_within};

const SERVER: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "test-token";
/// The API server takes about 5 s of CPU to start, which is long on a busy machine.
const START_LIMIT: Duration = Duration::from_secs(180);

#[must_use]
pub fn available() -> bool {
    require(&["helm", "etcd", "kube-apiserver", "openssl", "curl"])
}

/// Helm, with none of the developer's clusters or settings.
pub fn helm(home: &TempDir) -> Command {
    let mut helm = command(&[], "helm");
    helm.env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", home.path());
    helm
}

pub struct Cluster {
    _servers: [Process; 2],
    folder: TempDir,
}

impl Cluster {
    /// Uses the usual ports, so the test needs its own network.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let program = |line: &str| {
            let mut words = line.split_whitespace();
            let mut program = command(&[], words.next().unwrap());
            program.args(words).current_dir(&folder);
            program
        };
        fs::write(
            folder.path().join("tokens.csv"),
            format!("{TOKEN},admin,1,system:masters\n"),
        )
        .unwrap();
        run_ok(&mut program(
            "openssl ecparam -genkey -name prime256v1 -noout -out accounts.key",
        ));
        let etcd = "etcd --data-dir=etcd --unsafe-no-fsync
            --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379";
        let api = "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates
            --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --endpoint-reconciler-type=none
            --token-auth-file=tokens.csv --service-cluster-ip-range=10.96.0.0/16
            --service-account-issuer=test --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key --disable-admission-plugins=ServiceAccount";
        let log = folder.path().join("log");
        let servers = [etcd, api].map(|line| Process::spawn(&mut program(line), &log));
        wait_until_within("the API server to be ready", START_LIMIT, || {
            let ended = servers.iter().find_map(Process::exit_status);
            assert_eq!(ended, None, "{}", fs::read_to_string(&log).unwrap());
            run(&mut curl("/readyz")).success()
        });
        Self {
            _servers: servers,
            folder,
        }
    }

    pub fn helm(&self) -> Command {
        let mut helm = helm(&self.folder);
        helm.args([
            "--kube-apiserver",
            SERVER,
            "--kube-token",
            TOKEN,
            "--kube-insecure-skip-tls-verify",
        ]);
        helm
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        run_ok(&mut curl(path)).parse().unwrap()
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Value {
        let mut post = curl(&format!("{collection}?fieldValidation=Strict"));
        run_ok(post.args(["--json", &object.to_string()]))
            .parse()
            .unwrap()
    }

    /// Adds one of the Prometheus Operator's kinds, with a schema that takes any field.
    pub fn define_monitoring_kind(&self, kind: &str) {
        let (group, plural) = ("monitoring.coreos.com", format!("{}s", kind.to_lowercase()));
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let definition = json!({
            "metadata": { "name": format!("{plural}.{group}") },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
            },
        });
        self.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            &definition,
        );
        wait_until_within("the kind to be served", START_LIMIT, || {
            run(&mut curl(&format!("/apis/{group}/v1")))
                .stdout
                .contains(kind)
        });
    }
}

fn curl(path: &str) -> Command {
    let mut curl = command(&[], "curl");
    curl.args([
        "-q",
        "--silent",
        "--insecure",
        "--noproxy",
        "*",
        "--fail-with-body",
        "--oauth2-bearer",
        TOKEN,
    ]);
    curl.arg(format!("{SERVER}{path}"));
    curl
}
