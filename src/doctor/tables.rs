//! The kernel's nftables tables, and the state of ours.

use super::{AS_ROOT, DoctorStep, Scene, finding::shell_word};
use crate::firewall::{
    Nft, NftError, Surroundings, TableListing, TableMode, TablePlan, TableState,
    foreign::{ForeignTable, RulePlace},
    legacy_tables,
};

#[derive(Default)]
pub struct Ruleset {
    pub ours: Option<TableListing>,
    pub others: Vec<ForeignTable>,
    pub surroundings: Surroundings,
}

impl Ruleset {
    pub async fn read(scene: &Scene) -> Result<Self, NftError> {
        let nft = Nft::new(&scene.config.nftables);
        Ok(Self {
            ours: nft.ours().await?,
            others: nft.read_tables(nft.other_tables().await?).await?,
            surroundings: Surroundings::read(&nft, &scene.config).await?,
        })
    }

    pub fn is_bypassed(&self) -> bool {
        matches!(&self.ours, Some(ours) if ours.mode() == TableMode::Bypass)
    }

    fn is_as_planned(&self, ours: &TableListing, scene: &Scene) -> bool {
        // Without root the gateway sees less of iptables-legacy, so it may have planned for local NAT or not.
        [false, true].into_iter().any(|has_local_nat| {
            let surroundings = Surroundings {
                has_local_nat,
                ..self.surroundings.clone()
            };
            let plan = TablePlan::new(&scene.config, &surroundings);
            ours.has_outline_of(&plan.serving)
                || !scene.is_ready() && ours.has_outline_of(&plan.standby)
        })
    }
}

/// The verdict of a step that needs the ruleset and cannot have it.
pub fn unreadable(mut step: DoctorStep, scene: &Scene, error: &NftError) -> DoctorStep {
    let settings = &scene.config.nftables;
    match error {
        NftError::Denied => step.warn(format!("not checked: {error}"), AS_ROOT),
        // The gateway does not need nft, and an image has none.
        NftError::Missing(_) if !settings.enabled && settings.program.is_none() => {
            return step.or_ok("not checked, as nft is not installed");
        }
        _ => step.warn(
            format!("not checked: {error}"),
            "make `sudo nft list tables` work",
        ),
    }
    step
}

pub fn warn_if_unlisted(step: &mut DoctorStep, table: &ForeignTable) {
    if !table.is_readable() {
        step.warn(
            format!("nft cannot list {table} as JSON, so it is not checked"),
            listing_command(table),
        );
    }
}

/// Warns if the kernel's older packet filter, which nft does not show, has this table.
pub fn warn_of_legacy(step: &mut DoctorStep, table: &str) {
    for family in ["ip", "ip6"] {
        if legacy_tables(family).is_ok_and(|names| names.iter().any(|name| name == table)) {
            step.warn(
                format!("{family}tables-legacy has a {table} table, which is not checked"),
                format!("sudo {family}tables-legacy -t {table} -S"),
            );
        }
    }
}

pub fn listing_command(table: &ForeignTable) -> String {
    let (family, name) = (&table.family, shell_word(&table.name));
    format!("sudo nft -a list table {family} {name}")
}

/// The place's chain, as nft's commands name it.
pub fn chain_path(place: &RulePlace) -> String {
    let (table, chain) = (shell_word(&place.table), shell_word(&place.chain));
    format!("{} {table} {chain}", place.family)
}

pub fn ours(scene: &Scene, ruleset: &Result<Ruleset, NftError>) -> DoctorStep {
    let mut step = DoctorStep::new("table");
    let is_enabled = scene.config.nftables.enabled;
    // Whether the running gateway keeps a table, which it may do by an older configuration.
    let mut is_kept = false;
    if let Ok(status) = &scene.status {
        let table = &status.nftables;
        if let Some(error) = &table.error {
            step.fail(
                format!("the gateway cannot keep its table: {error}"),
                "fix that; the gateway retries by itself",
            );
            return step;
        }
        if table.repairs > 0 {
            step.warn(
                format!("something removed or changed table inet dnsgate; repairs since the start: {}", table.repairs),
                "find what runs `flush ruleset`, as /etc/nftables.conf often does, and make it flush only its own tables",
            );
        }
        is_kept = table.state != TableState::Disabled;
    }
    let ruleset = match ruleset {
        Ok(ruleset) => ruleset,
        Err(error @ NftError::Denied) => return unreadable(step, scene, error),
        Err(error) if is_enabled => {
            step.fail(error, "fix that, or set nftables.enabled = false");
            return step;
        }
        Err(_) => return step.or_ok("nftables.enabled is false"),
    };
    // A gateway that keeps a table would undo any command but a reload.
    let remedy = |command: &str| {
        let command = if is_kept { "reload" } else { command };
        format!("sudo dnsgate {command}")
    };
    match &ruleset.ours {
        Some(_) if ruleset.is_bypassed() => step.warn(
            "a bypass sends DNS straight to Consul, past the gateway",
            bypass_remedy(scene, is_kept),
        ),
        Some(_) if !is_enabled => step.warn(
            "table inet dnsgate exists, though nftables.enabled is false",
            remedy("nft remove"),
        ),
        Some(ours) if ours.mode() == TableMode::Serving && !ruleset.is_as_planned(ours, scene) => {
            step.warn(
                "table inet dnsgate does not have the rules that the configuration asks for",
                remedy("nft apply"),
            )
        }
        Some(_) => step.ok("table inet dnsgate is installed"),
        None if !is_enabled => return step.or_ok("nftables.enabled is false"),
        None if scene.is_stopped() => {
            step.ok("table inet dnsgate will be installed when the gateway starts")
        }
        None => step.fail("table inet dnsgate is missing", "sudo dnsgate reload"),
    }
    step
}

/// The bypass is what serves, so it may end only once the gateway can.
fn bypass_remedy(scene: &Scene, is_kept: bool) -> &'static str {
    let is_enabled = scene.config.nftables.enabled;
    if scene.is_stopped() && is_enabled {
        "sudo systemctl start dnsgate"
    } else if scene.is_stopped() {
        "sudo systemctl start dnsgate, and run this again"
    } else if !scene.is_ready() {
        "see the gateway step, and run this again once it is ready"
    } else if is_enabled {
        "sudo dnsgate nft apply"
    } else if is_kept {
        // A gateway that still has the old setting would put its table back.
        "sudo dnsgate reload && sudo dnsgate nft remove"
    } else {
        "sudo dnsgate nft remove"
    }
}
