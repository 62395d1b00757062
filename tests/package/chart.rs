//! The Helm chart: linted, installed in a real API server, and its pod run before a real Consul.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use serde_json::Value;

use crate::cluster::{self, Cluster, helm};
use crate::container::project_file;
use crate::runtime::{self, Bundle, Running};
use crate::support::{ConsulCa, RecordType, ResponseCode, command, run, run_ok};
use crate::*;

const CORE: &str = "/api/v1/namespaces/dns";
const MONITORING: &str = "/apis/monitoring.coreos.com/v1/namespaces/dns";
const POD_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 1);
/// Pod addresses need not be private.
const PUBLIC_POD: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);
const TOKEN: &str = "7e57ed00-0000-4000-8000-000000000001";

fn chart() -> PathBuf {
    project_file("packaging/helm/dnsgate")
}

#[test]
fn it_lints_and_names_each_bad_value() {
    if !require(&["helm"]) {
        return;
    }
    let home = tempfile::tempdir().unwrap();
    run_ok(helm(&home).args(["lint", "--strict"]).arg(chart()));
    let about = run_ok(helm(&home).args(["show", "chart"]).arg(chart()));
    for field in ["appVersion", "version"] {
        assert!(
            about
                .lines()
                .any(|line| line == format!("{field}: {}", env!("CARGO_PKG_VERSION"))),
            "{about}"
        );
    }

    for (setting, words) in [
        ("replica=3", "replica"),
        ("drainSeconds=301", "drainSeconds"),
        ("consul.host=http://consul:8500", "host"),
        ("config.server.drain=1m", "set drainSeconds"),
        (
            "consul.api.enabled=false,consul.token.secretName=token",
            "consul.api.enabled",
        ),
    ] {
        let refusal = run(helm(&home)
            .args(["template", "--set", setting])
            .arg(chart()));
        assert!(
            !refusal.success() && refusal.stderr.contains(words),
            "{setting}: {refusal}"
        );
    }
}

/// One test, because starting the API server is most of the cost.
#[test]
fn it_installs_and_its_pods_serve() {
    if !cluster::available() || !runtime::available() || !require(&["promtool"]) {
        return;
    }
    in_own_network(|| {
        let cluster = Cluster::start();
        let strictest = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
        cluster.create(
            "/api/v1/namespaces",
            &json!({ "metadata": { "name": "dns", "labels": strictest } }),
        );
        run_ok(command(&[], "ip").args(["address", "add", &PUBLIC_POD.to_string(), "dev", "lo"]));
        install_with_no_values(&cluster);
        upgrade_to_a_load_balancer_and_no_api(&cluster);
        upgrade_to_tls_tokens_and_monitoring(&cluster);
    });
}

fn install_with_no_values(cluster: &Cluster) {
    let consul = Consul::dev(json!({ "ports": { "dns": 8600, "http": 8500 } }));
    consul.register("web", "node", &SERVICE_ADDRESS.to_string(), &[]);
    let notes = install(cluster, &json!({}));
    assert!(
        notes.contains("consul:53 {") && notes.contains("get service dnsgate"),
        "{notes}"
    );

    let pod = create_pod(cluster, "plain");
    let container = &pod["spec"]["containers"][0];
    let service = cluster.get(&format!("{CORE}/services/dnsgate"));
    assert_selects(&service["spec"]["selector"], &pod);
    let budget = cluster.get("/apis/policy/v1/namespaces/dns/poddisruptionbudgets/dnsgate");
    assert_selects(&budget["spec"]["selector"]["matchLabels"], &pod);

    // A pod with a wrong address is not restarted, but never ready, so a rollout keeps the old ones.
    let lost = start_pod(
        cluster,
        &pod,
        "127.0.0.9 consul-server.consul.svc.cluster.local",
        &[],
    );
    lost.wait_cause("port_closed");
    let probe = |name: &str| lost.get(container[name]["httpGet"]["path"].as_str().unwrap());
    assert_eq!(
        [probe("livenessProbe"), probe("readinessProbe")],
        [Some(200), Some(503)]
    );
    let deployment = cluster.get("/apis/apps/v1/namespaces/dns/deployments/dnsgate");
    assert_eq!(
        deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"],
        0
    );
    drop(lost);

    let running = run_pod(
        cluster,
        &pod,
        &format!("{} consul-server.consul.svc.cluster.local", consul.ip),
        &[],
    );
    for protocol in ["UDP", "TCP"] {
        let port = find(&service["spec"]["ports"], "protocol", &json!(protocol));
        let target = find(&container["ports"], "name", &port["targetPort"]);
        assert_eq!(
            (&port["port"], &target["protocol"]),
            (&json!(53), &json!(protocol))
        );
        assert_answers(&format!("{POD_ADDRESS}:{}", target["containerPort"]));
    }
    assert!(running.exec(&["status"]).contains(&consul.ip.to_string()));
    assert_eq!(ask_from_public_pod(), ResponseCode::NoError);
    assert_in_effect(
        &running,
        &[
            "drain = \"15s\"",
            "deadline = \"1s 500ms\"",
            "discover = false",
        ],
    );
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 15 + 35);

    // Without Consul, the pod must neither be restarted nor leave the Service.
    drop(consul);
    wait_until("the loss of Consul to show", || {
        running.get("/ready") == Some(503)
    });
    for probe in ["livenessProbe", "readinessProbe"] {
        let request = &container[probe]["httpGet"];
        assert_eq!(
            find(&container["ports"], "name", &request["port"])["containerPort"],
            9153
        );
        assert_eq!(
            running.get(request["path"].as_str().unwrap()),
            Some(200),
            "{probe}"
        );
    }
    assert_answers("127.0.0.1:8053");
}

fn upgrade_to_a_load_balancer_and_no_api(cluster: &Cluster) {
    let consul = Consul::dev(json!({ "ports": { "dns": 8600, "http": 8500 } }));
    consul.register("web", "node", &SERVICE_ADDRESS.to_string(), &[]);
    let spec = |name: &str| cluster.get(&format!("{CORE}/services/{name}"))["spec"].take();
    let cluster_ip = spec("dnsgate")["clusterIP"].take();

    let mut values = json!({
        "consul": { "api": { "enabled": false } },
        "service": { "type": "LoadBalancer", "splitProtocols": false },
    });
    install(cluster, &values);
    assert_eq!(spec("dnsgate")["type"], "LoadBalancer");

    // GKE and EKS refuse a load balancer with two protocols. The cluster's DNS keeps its address, and both.
    values["service"] = json!({ "type": "LoadBalancer", "loadBalancerIP": "10.0.0.100" });
    install(cluster, &values);
    let inside = spec("dnsgate");
    assert_eq!(
        (&inside["type"], &inside["clusterIP"]),
        (&json!("ClusterIP"), &cluster_ip)
    );
    assert_eq!(inside["ports"].as_array().unwrap().len(), 2);
    let pod = create_pod(cluster, "exposed");
    for protocol in ["UDP", "TCP"] {
        let outside = spec(&format!("dnsgate-{}", protocol.to_lowercase()));
        assert_eq!(outside["type"], "LoadBalancer");
        assert_eq!(outside["loadBalancerIP"], "10.0.0.100");
        assert_eq!(outside["externalTrafficPolicy"], "Local");
        assert_selects(&outside["selector"], &pod);
        let [port] = outside["ports"].as_array().unwrap().as_slice() else {
            panic!("more than one port in {outside}");
        };
        let target = find(
            &pod["spec"]["containers"][0]["ports"],
            "name",
            &port["targetPort"],
        );
        assert_eq!([&port["protocol"], &target["protocol"]], [protocol; 2]);
    }

    let hosts = format!("{} consul-server.consul.svc.cluster.local", consul.ip);
    let running = run_pod(cluster, &pod, &hosts, &[]);
    assert_answers("127.0.0.1:8053");
    assert_eq!(ask_from_public_pod(), ResponseCode::Refused);
    let config: toml_edit::DocumentMut = running.exec(&["check", "--print"]).parse().unwrap();
    assert_eq!(
        config["zones"][0]["consul"]["enabled"].as_bool(),
        Some(false)
    );
}

fn ask_from_public_pod() -> ResponseCode {
    let client = udp("127.0.0.1:8053").source(PUBLIC_POD.into());
    client.ask(SERVICE, RecordType::A).rcode()
}

#[track_caller]
fn assert_in_effect(running: &Running, lines: &[&str]) {
    let in_effect = running.exec(&["check", "--print"]);
    for line in lines {
        assert!(in_effect.contains(line), "no {line} in {in_effect}");
    }
}

fn upgrade_to_tls_tokens_and_monitoring(cluster: &Cluster) {
    let folder = tempfile::tempdir().unwrap();
    let ca = ConsulCa::create(folder.path(), "consul", &[]);
    let consul = secured_consul(&ca);
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        cluster.define_monitoring_kind(kind);
    }
    let values = json!({
        "consul": {
            "host": "servers.mesh.svc",
            "token": { "secretName": "acl" },
            "ca": { "secretName": "authority" },
            "zone": { "min_ttl": "1s", "consul": { "max_lag": "5s" } },
        },
        "config": { "limits": { "waiters": 1_000_000 }, "zones": [{ "name": "dc2.consul", "backends": [consul.ip] }] },
        "drainSeconds": 0,
        "serviceMonitor": { "enabled": true, "labels": { "release": "prometheus" } },
        "alerts": { "enabled": true },
    });
    let notes = install(cluster, &values);
    let address = &cluster.get(&format!("{CORE}/services/dnsgate"))["spec"]["clusterIP"];
    let stanza = format!("forward . {}\n", address.as_str().unwrap());
    for (config_map, text) in [
        ("coredns)", &stanza),
        ("coredns-custom)", &stanza),
        ("kube-dns)", &format!(r#"{{"consul":[{address}]}}"#)),
    ] {
        let step = notes
            .split("edit configmap ")
            .find(|step| step.starts_with(config_map));
        assert!(
            step.is_some_and(|step| step.contains(text)),
            "{config_map} in {notes}"
        );
    }

    let pod = create_pod(cluster, "secured");
    let authority = fs::read_to_string(ca.ca_file()).unwrap();
    let secrets = [("acl/token", TOKEN), ("authority/tls.crt", &authority)];
    let running = run_pod(
        cluster,
        &pod,
        &format!("{} servers.mesh.svc", consul.ip),
        &secrets,
    );
    assert_in_effect(
        &running,
        &[
            "waiters = 1000000",
            "min_ttl = \"1s\"",
            "max_lag = \"5s\"",
            "token_file = ",
            "\"dc2.consul\"",
        ],
    );
    running.terminate();
    assert!(running.process.wait_exit().success());

    let metrics = cluster.get(&format!("{CORE}/services/dnsgate-metrics"));
    let monitor = cluster.get(&format!("{MONITORING}/servicemonitors/dnsgate"));
    assert_selects(&metrics["spec"]["selector"], &pod);
    assert_selects(&monitor["spec"]["selector"]["matchLabels"], &metrics);
    assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");
    let relabelings = &monitor["spec"]["endpoints"][0]["relabelings"];
    assert_eq!(
        find(relabelings, "targetLabel", &json!("fleet"))["replacement"],
        "dns/dnsgate"
    );
    assert_eq!(
        metrics["metadata"]["labels"][monitor["spec"]["jobLabel"].as_str().unwrap()],
        "dnsgate"
    );

    let rules = folder.path().join("rules.json");
    fs::write(
        &rules,
        cluster.get(&format!("{MONITORING}/prometheusrules/dnsgate"))["spec"].to_string(),
    )
    .unwrap();
    let verdict = run_ok(command(&[], "promtool").args(["check", "rules"]).arg(rules));
    let shipped = include_str!("../../packaging/monitoring/alerts.yml")
        .matches(" expr:")
        .count();
    assert!(
        verdict.contains(&format!(" {shipped} rules found")),
        "{verdict}"
    );
}

/// A server with ACLs, whose API is on HTTPS at the port of HashiCorp's chart.
fn secured_consul(ca: &ConsulCa) -> Consul {
    let certificate = ca.server(&[]);
    let tokens = json!({ "master": TOKEN, "agent": TOKEN, "default": TOKEN });
    Consul::dev(json!({
        "ports": { "dns": 8600, "https": 8501 },
        "acl": { "enabled": true, "default_policy": "deny", "tokens": tokens },
        "cert_file": certificate.cert_file,
        "key_file": certificate.key_file,
    }))
}

/// Installs or upgrades, and returns what Helm prints.
fn install(cluster: &Cluster, values: &Value) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = cluster.helm();
    run_ok(
        helm.args(["upgrade", "--install", "--namespace=dns", "dnsgate"])
            .arg(chart())
            .arg("-f")
            .arg(file.path()),
    )
}

/// Does the Deployment controller's part, which puts the pod before the namespace's security policy.
fn create_pod(cluster: &Cluster, name: &str) -> Value {
    let mut pod =
        cluster.get("/apis/apps/v1/namespaces/dns/deployments/dnsgate")["spec"]["template"].take();
    pod["metadata"]["name"] = json!(name);
    cluster.create(&format!("{CORE}/pods"), &pod)
}

fn run_pod(cluster: &Cluster, pod: &Value, hosts: &str, secrets: &[(&str, &str)]) -> Running {
    let running = start_pod(cluster, pod, hosts, secrets);
    running.wait_healthy();
    running
}

/// Does the kubelet's part. `hosts` stands in for the cluster's DNS, and each secret is a pair of "NAME/KEY" and its
/// content.
fn start_pod(cluster: &Cluster, pod: &Value, hosts: &str, secrets: &[(&str, &str)]) -> Running {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let container = &pod["spec"]["containers"][0];
    assert_eq!(
        container["image"],
        concat!("localhost/dnsgate:", env!("CARGO_PKG_VERSION"))
    );
    let mut bundle = Bundle::unpack();
    assert_eq!(
        bundle.spec["process"]["user"]["uid"],
        pod["spec"]["securityContext"]["runAsUser"]
    );
    bundle.mount_file("/etc/hosts", &format!("{hosts}\n"));
    for variable in container["env"].as_array().unwrap() {
        assert_eq!(
            variable["valueFrom"]["fieldRef"]["fieldPath"],
            "status.podIP"
        );
        bundle.set_variable(&text(&variable["name"]), &POD_ADDRESS.to_string());
    }
    for mount in container["volumeMounts"].as_array().unwrap() {
        let (path, volume) = (
            text(&mount["mountPath"]),
            find(&pod["spec"]["volumes"], "name", &mount["name"]),
        );
        if let Some(name) = volume["configMap"]["name"].as_str() {
            for (file, content) in cluster.get(&format!("{CORE}/configmaps/{name}"))["data"]
                .as_object()
                .unwrap()
            {
                bundle.mount_file(&format!("{path}/{file}"), &text(content));
            }
        } else if let Some(name) = volume["secret"]["secretName"].as_str() {
            let item = &volume["secret"]["items"][0];
            let wanted = format!("{name}/{}", text(&item["key"]));
            let (_, content) = secrets
                .iter()
                .find(|(secret, _)| *secret == wanted)
                .expect(&wanted);
            bundle.mount_file(&format!("{path}/{}", text(&item["path"])), content);
        } else {
            assert!(volume["emptyDir"].is_object(), "{volume}");
            bundle.mount_empty(&path);
        }
    }
    bundle.start(IpAddr::from(POD_ADDRESS))
}

#[track_caller]
fn find<'a>(list: &'a Value, key: &str, value: &Value) -> &'a Value {
    let found = list
        .as_array()
        .unwrap()
        .iter()
        .find(|item| item[key] == *value);
    found.unwrap_or_else(|| panic!("no {key} {value} in {list}"))
}

#[track_caller]
fn assert_selects(selector: &Value, object: &Value) {
    let (wanted, labels) = (selector.as_object().unwrap(), &object["metadata"]["labels"]);
    assert!(
        !wanted.is_empty() && wanted.iter().all(|(key, value)| labels[key] == *value),
        "{selector} in {labels}"
    );
}
