//! Walks a query's path from the cloud forwarder to Consul, and says what is wrong at each step. It changes nothing.
//!
//! [`examine`] reads the configuration, the host and the running gateway once, and then lists the steps in the order
//! that they are printed. A step that cannot read what it needs says so, and the others go on.

mod agents;
mod backends;
mod catalog;
mod exchanges;
mod finding;
mod firewall;
mod gateway;
mod leftovers;
mod ports;
mod recursors;
mod tables;
#[cfg(test)]
mod tests;

use std::{io, net::IpAddr, path::Path};

use finding::{AS_ROOT, DoctorStep};
pub use finding::{StepFinding, status_word};

use crate::{
    admin::socket,
    config::{Config, ServerConfig, Source},
    control::health,
    encrypted::Credentials,
    host::LocalAddresses,
    observe::{Severity, status::Status},
};

/// What several steps need to know.
struct Scene {
    config: Config,
    local: LocalAddresses,
    /// The running gateway's status, or why there is none.
    status: Result<Status, socket::ClientError>,
}

impl Scene {
    fn vips(&self) -> Vec<IpAddr> {
        let mut vips = self.config.server.vips.clone();
        if let Some(source) = self.config.nftables.rewrite_source
            && !vips.contains(&source)
        {
            vips.push(source);
        }
        vips
    }

    /// Whether a cloud forwarder is configured or has been heard from. Most hosts have none, whatever the default says.
    fn expects_forwarder(&self) -> bool {
        let config = &self.config;
        let is_configured = config.has_cloud_ranges || config.nftables.rewrite_source.is_some();
        let was_heard = matches!(&self.status, Ok(status) if status.last_cloud_query.is_some());
        !config.server.cloud_ranges.is_empty() && (is_configured || was_heard)
    }

    /// Whether the expected cloud forwarder is Google's.
    fn is_behind_cloud_dns(&self) -> bool {
        let googles = ServerConfig::default().cloud_ranges;
        let mut ranges = self.config.server.cloud_ranges.iter();
        self.expects_forwarder()
            && ranges.any(|range| googles.iter().any(|own| own.contains(range)))
    }

    fn is_ready(&self) -> bool {
        matches!(&self.status, Ok(status) if status.ready)
    }

    fn is_stopped(&self) -> bool {
        matches!(self.status, Err(socket::ClientError::NotRunning(_)))
    }
}

pub async fn examine(source: &Source) -> Vec<StepFinding> {
    let mut setup = DoctorStep::new("configuration");
    let config = match source.load() {
        Ok(config) => config,
        Err(error) => {
            let Ok(Some(saved)) = source.load_last_good() else {
                setup.fail(
                    format!("{error:#}"),
                    "fix that and run this again: the other steps depend on it",
                );
                return setup.findings;
            };
            setup.fail(
                format!("{error:#}"),
                "fix that, then: sudo dnsgate reload. Until then the gateway, and the steps below, use the last \
                 configuration that ran",
            );
            saved.config
        }
    };
    let plan = Credentials::load(&config.encrypted).and_then(|_| health::prepare(&config));
    let setup = configuration(
        setup,
        source.path().as_deref(),
        &config,
        plan.as_ref().err(),
    );

    let local = LocalAddresses::read();
    let status = socket::ControlClient::new(&config.admin.socket)
        .status()
        .await;
    let scene = Scene {
        local: local.as_ref().cloned().unwrap_or_default(),
        config,
        status,
    };
    let (ruleset, zones) = tokio::join!(
        tables::Ruleset::read(&scene),
        backends::survey(&scene, plan.ok())
    );
    let agents = agents::examine(&scene, &zones).await;
    let sockets = ports::HostSockets::read();
    let may_be_diverted = match &ruleset {
        Ok(ruleset) => ruleset.surroundings.has_other_server || ruleset.is_bypassed(),
        Err(_) => true,
    };
    let steps = [
        setup,
        gateway::forwarder(&scene),
        gateway::vips(&scene, local.err()),
        tables::ours(&scene, &ruleset),
        leftovers::examine(&scene, &ruleset, sockets.known()),
        firewall::examine(&scene, &ruleset),
        ports::examine(&scene, &sockets, may_be_diverted),
        ports::buffers(&scene, &sockets),
        gateway::process(&scene),
        backends::examine(&zones),
        agents.recursors,
        agents.catalog,
    ];
    steps.into_iter().flat_map(|step| step.findings).collect()
}

/// `unusable` is the trouble with a token or certificate that the configuration names.
fn configuration(
    mut step: DoctorStep,
    path: Option<&Path>,
    config: &Config,
    unusable: Option<&anyhow::Error>,
) -> DoctorStep {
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
