//! Walks a query's path from the cloud forwarder to Consul, and says what is wrong at each step. It changes nothing.

mod agents;
mod backends;
mod finding;
mod firewall;
mod flows;
mod gateway;
mod ports;
mod ruleset;
mod tables;

use std::net::IpAddr;

use finding::Step;
pub use finding::{Finding, Level};

use crate::{
    admin::{socket, status::Status},
    config::{Config, Source},
    control::health,
    encrypted::Credentials,
    host::LocalAddresses,
};

/// What several steps need to know.
struct Scene {
    config: Config,
    local: LocalAddresses,
    /// The running gateway's own account.
    status: Result<Status, socket::ClientError>,
}

impl Scene {
    fn vips(&self) -> Vec<IpAddr> {
        let mut vips = self.config.server.vips.clone();
        vips.extend(self.config.nftables.rewrite_source.filter(|source| !vips.contains(source)));
        vips
    }

    fn is_stopped(&self) -> bool {
        matches!(self.status, Err(socket::ClientError::NotRunning(_)))
    }
}

pub async fn examine(source: &Source) -> Vec<Finding> {
    let mut setup = Step::new("configuration");
    let config = match source.load() {
        Ok(config) => config,
        Err(error) => {
            setup.fail(format!("{error:#}"), "mend that and run this again: the other steps depend on it");
            return setup.findings;
        }
    };
    let plan = Credentials::load(&config.encrypted)
        .and_then(|_| health::prepare(&config))
        .inspect_err(|error| setup.fail(format!("{error:#}"), "mend that, and confirm with `sudo dnsgate check`"));
    for warning in config.warnings() {
        setup.warn(warning, "edit the configuration, then: sudo dnsgate reload");
    }
    let setup = match source.path() {
        Some(path) => setup.or_ok(format!("{} is valid", path.display())),
        None => setup.or_ok("there is no file, so the defaults apply"),
    };

    let local = LocalAddresses::read();
    let status = socket::Client::new(&config.admin.socket).status().await;
    let scene = Scene { local: local.as_ref().cloned().unwrap_or_default(), config, status };
    let (kernel, zones) = tokio::join!(tables::Kernel::read(&scene), backends::survey(&scene, plan.ok()));
    let (recursors, catalog) = agents::examine(&scene, &zones).await;
    let (port, buffers) = ports::examine(&scene);
    let steps = [
        setup,
        gateway::forwarder(&scene),
        gateway::vips(&scene, local.err()),
        tables::ours(&scene, &kernel),
        tables::leftovers(&scene, &kernel),
        firewall::examine(&scene, &kernel),
        port,
        buffers,
        gateway::process(&scene),
        backends::examine(&zones),
        recursors,
        catalog,
    ];
    steps.into_iter().flat_map(|step| step.findings).collect()
}
