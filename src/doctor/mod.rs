//! Walks a query's path from the cloud forwarder to Consul, and says what is wrong at each step. It changes nothing.

mod agents;
mod backends;
mod catalog;
mod finding;
mod firewall;
mod flows;
mod gateway;
mod leftovers;
mod ports;
mod recursors;
mod ruleset;
mod tables;
#[cfg(test)]
mod tests;

use std::{io, net::IpAddr, path::Path};

use finding::{AS_ROOT, Step};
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
        vips.extend(
            self.config
                .nftables
                .rewrite_source
                .filter(|source| !vips.contains(source)),
        );
        vips
    }

    fn is_stopped(&self) -> bool {
        matches!(self.status, Err(socket::ClientError::NotRunning(_)))
    }
}

pub async fn examine(source: &Source) -> Vec<Finding> {
    let config = match source.load() {
        Ok(config) => config,
        Err(error) => {
            let mut step = Step::new("configuration");
            step.fail(
                format!("{error:#}"),
                "fix that and run this again: the other steps depend on it",
            );
            return step.findings;
        }
    };
    let plan = Credentials::load(&config.encrypted).and_then(|_| health::prepare(&config));
    let setup = configuration(source.path().as_deref(), &config, plan.as_ref().err());

    let local = LocalAddresses::read();
    let status = socket::Client::new(&config.admin.socket).status().await;
    let scene = Scene {
        local: local.as_ref().cloned().unwrap_or_default(),
        config,
        status,
    };
    let (kernel, zones) = tokio::join!(
        tables::Kernel::read(&scene),
        backends::survey(&scene, plan.ok())
    );
    let (recursors, catalog) = agents::examine(&scene, &zones).await;
    let (port, buffers) = ports::examine(&scene, &ports::Sockets::read());
    let steps = [
        setup,
        gateway::forwarder(&scene),
        gateway::vips(&scene, local.err()),
        tables::ours(&scene, &kernel),
        leftovers::examine(&scene, &kernel),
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

/// `unusable` is the trouble with a token or certificate that the configuration names.
fn configuration(path: Option<&Path>, config: &Config, unusable: Option<&anyhow::Error>) -> Step {
    let mut step = Step::new("configuration");
    if let Some(error) = unusable {
        let mut causes = error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<io::Error>());
        // Secrets are meant to be closed to an ordinary user.
        if causes.any(|cause| cause.kind() == io::ErrorKind::PermissionDenied) {
            step.warn(format!("not checked: {error:#}"), AS_ROOT);
        } else {
            step.fail(
                format!("{error:#}"),
                "fix that, and confirm with `sudo dnsgate check`",
            );
        }
    }
    for warning in config.warnings() {
        step.warn(warning, "edit the configuration, then: sudo dnsgate reload");
    }
    match path {
        Some(path) => step.or_ok(format!("{} is valid", path.display())),
        None => step.or_ok("there is no file, so the defaults apply"),
    }
}
