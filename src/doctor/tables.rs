//! The kernel's nftables tables, and the state of ours.

use std::fs;

use super::{AS_ROOT, Scene, Step, ruleset::ForeignTable};
use crate::firewall::{Listing, Mode, NAME, Nft, NftError, Plan, TableState};

pub struct Kernel {
    pub ours: Option<Listing>,
    pub others: Vec<ForeignTable>,
}

impl Kernel {
    pub async fn read(scene: &Scene) -> Result<Self, NftError> {
        let nft = Nft::new(&scene.config.nftables);
        let mut kernel = Self {
            ours: nft.ours().await?,
            others: Vec::new(),
        };
        for (family, name) in nft.tables().await? {
            let sees_ip = ["ip", "ip6", "inet"].contains(&family.as_str());
            if !sees_ip || (family.as_str(), name.as_str()) == ("inet", NAME) {
                continue;
            }
            let objects = match nft.objects(&family, &name).await {
                // A table that nft chokes on says nothing about the rest.
                Err(NftError::Failed(_)) => Some(Vec::new()),
                listed => listed?,
            };
            kernel
                .others
                .extend(objects.map(|objects| ForeignTable::new(family, name, objects)));
        }
        Ok(kernel)
    }

    pub fn is_bypassed(&self) -> bool {
        self.ours
            .as_ref()
            .is_some_and(|ours| ours.mode() == Mode::Bypass)
    }

    /// Whether our table, as it is now, has a rule that uses this counter.
    pub fn counts(&self, counter: &str) -> bool {
        self.ours
            .as_ref()
            .is_some_and(|ours| ours.counters.contains_key(counter))
    }
}

/// The warning of a step that needs the ruleset and cannot have it.
pub fn unreadable(mut step: Step, error: &NftError) -> Step {
    let remedy = match error {
        NftError::Denied => AS_ROOT,
        _ => "make `sudo nft list tables` work",
    };
    step.warn(format!("not checked: {error}"), remedy);
    step
}

/// Warns if the table's rules are unknown.
pub fn unlisted(step: &mut Step, table: &ForeignTable) {
    if !table.is_readable() {
        step.warn(
            format!("nft cannot list {table} as JSON, so it is not checked"),
            table.listing_command(),
        );
    }
}

/// Warns if the kernel's older packet filter, which nft does not show, has this table.
pub fn legacy(step: &mut Step, table: &str) {
    for family in ["ip", "ip6"] {
        let names =
            fs::read_to_string(format!("/proc/self/net/{family}_tables_names")).unwrap_or_default();
        if names.lines().any(|name| name == table) {
            step.warn(
                format!("{family}tables-legacy has a {table} table, which is not checked"),
                format!("sudo {family}tables-legacy -t {table} -S"),
            );
        }
    }
}

pub fn ours(scene: &Scene, kernel: &Result<Kernel, NftError>) -> Step {
    let mut step = Step::new("table");
    let settings = &scene.config.nftables;
    let reported = scene.status.as_ref().ok().map(|status| &status.nftables);
    if let Some(error) = reported.and_then(|table| table.error.as_ref()) {
        step.fail(
            format!("the gateway cannot keep its table: {error}"),
            "fix that; the gateway retries by itself",
        );
        return step;
    }
    if let Some(repairs) = reported
        .map(|table| table.repairs)
        .filter(|&repairs| repairs > 0)
    {
        step.warn(
            format!("something removed or changed table inet dnsgate; repairs since the start: {repairs}"),
            "find what runs `flush ruleset`, as /etc/nftables.conf often does, and make it flush only its own tables",
        );
    }
    let kernel = match kernel {
        Ok(kernel) => kernel,
        Err(error @ NftError::Denied) => return unreadable(step, error),
        Err(error) if settings.enabled => {
            step.fail(error, "fix that, or set nftables.enabled = false");
            return step;
        }
        Err(_) => return step.or_ok("nftables.enabled is false"),
    };
    let is_kept = reported.is_some_and(|table| table.state != TableState::Disabled);
    // An unprivileged gateway sees less of other tables than root does, so it may have chosen either.
    let is_planned = |ours: &Listing| {
        [false, true].iter().any(|&has_local_nat| {
            ours.has_outline_of(&Plan::new(&scene.config, has_local_nat).serving)
        })
    };
    match &kernel.ours {
        Some(_) if kernel.is_bypassed() => step.warn(
            "a bypass sends DNS straight to Consul, past the gateway",
            match (settings.enabled, scene.is_stopped()) {
                (true, true) => "sudo systemctl start dnsgate",
                (true, false) => "sudo dnsgate nft apply",
                // A gateway that still has the old setting would put its table back.
                (false, _) if is_kept => "sudo dnsgate reload && sudo dnsgate nft remove",
                (false, _) => "sudo dnsgate nft remove",
            },
        ),
        Some(_) if !settings.enabled => {
            let remedy = if is_kept {
                "sudo dnsgate reload"
            } else {
                "sudo dnsgate nft remove"
            };
            step.warn(
                "table inet dnsgate exists, though nftables.enabled is false",
                remedy,
            );
        }
        Some(ours) if ours.mode() == Mode::Serving && !is_planned(ours) => {
            let remedy = if is_kept {
                "sudo dnsgate reload"
            } else {
                "sudo dnsgate nft apply"
            };
            step.warn(
                "table inet dnsgate does not have the rules that the configuration asks for",
                remedy,
            );
        }
        Some(_) => step.ok("table inet dnsgate is installed"),
        None if !settings.enabled => return step.or_ok("nftables.enabled is false"),
        None if scene.is_stopped() => {
            step.ok("table inet dnsgate will be installed when the gateway starts")
        }
        None => step.fail("table inet dnsgate is missing", "sudo dnsgate reload"),
    }
    step
}
