//! The image archive, run before a real Consul.

use crate::runtime::{self, Bundle};
use crate::support::{command, run_ok};
use crate::*;

#[test]
fn it_serves_from_variables_alone_with_no_privilege_and_nothing_writable() {
    if !runtime::available() {
        return;
    }
    in_own_network(|| {
        let consul = Consul::dev(json!({ "ports": { "dns": 8600, "http": 8500 } }));
        consul.register("web", "node", &SERVICE_ADDRESS.to_string(), &[]);
        let mut bundle = Bundle::unpack();
        bundle.set_variable("DNSGATE_ZONES__0__BACKENDS", &consul.ip.to_string());
        bundle.set_variable("DNSGATE_SERVER__DRAIN", "5m");
        let container = bundle.start(Ipv4Addr::LOCALHOST.into());

        container.wait_healthy();
        assert_answers("127.0.0.1:8053");
        assert_answers("[::1]:8053");
        wait_until("the API and the watch, which no variable named", || {
            assert_answers("127.0.0.1:8053");
            container.status()["traffic"]["outcomes"]["watched"].as_u64() > Some(0)
        });
        let status = container.process_status();
        assert!(
            status.contains("Uid:\t65532\t") && status.contains("CapBnd:\t0000000000000000"),
            "{status}"
        );

        // The first process of a container gets only the signals that it handles.
        container.terminate();
        wait_until("the drain to begin", || {
            container.get("/serving") == Some(503)
        });
        assert_eq!(container.get("/live"), Some(200));
        assert_answers("127.0.0.1:8053");
    });
}

#[test]
fn skopeo_reads_it_as_an_oci_archive_and_as_a_docker_archive() {
    if !require(&["skopeo"]) {
        return;
    }
    let image = Packages::build(1).image;
    for transport in ["oci-archive", "docker-archive"] {
        let source = format!("{transport}:{}", image.display());
        let details: serde_json::Value = run_ok(command(&[], "skopeo").args(["inspect", &source]))
            .parse()
            .unwrap();
        assert_eq!(
            details["Labels"]["org.opencontainers.image.version"],
            env!("CARGO_PKG_VERSION"),
            "{details}"
        );
    }
}
