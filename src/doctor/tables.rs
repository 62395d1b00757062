//! Our nftables table, and other tables that take its traffic.

use std::fs;

use super::{
    AS_ROOT, Level, Scene, Step,
    finding::shell_word,
    flows,
    ruleset::{Fate, ForeignTable},
};
use crate::firewall::{Listing, Mode, NAME, Nft, NftError, Plan, TableState};

/// The two tables of the start-up script that is usual for this job.
const REDIRECT_TABLE: &str = "dnsnat";
const REWRITE_TABLE: &str = "clouddns";

pub struct Kernel {
    pub ours: Option<Listing>,
    pub others: Vec<ForeignTable>,
}

impl Kernel {
    pub async fn read(scene: &Scene) -> Result<Self, NftError> {
        let nft = Nft::new(&scene.config.nftables);
        let mut kernel = Self { ours: nft.ours().await?, others: Vec::new() };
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
            kernel.others.extend(objects.map(|objects| ForeignTable::new(family, name, objects)));
        }
        Ok(kernel)
    }

    fn is_bypassed(&self) -> bool {
        self.ours.as_ref().is_some_and(|ours| ours.mode() == Mode::Bypass)
    }

    /// Whether our table, as it is now, has a rule that uses this counter.
    pub fn counts(&self, counter: &str) -> bool {
        self.ours.as_ref().is_some_and(|ours| ours.counters.contains_key(counter))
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
        step.warn(format!("nft cannot list {table} as JSON, so it is not checked"), table.listing_command());
    }
}

/// Warns if the kernel's older packet filter, which nft does not show, has this table.
pub fn legacy(step: &mut Step, table: &str) {
    for family in ["ip", "ip6"] {
        let names = fs::read_to_string(format!("/proc/self/net/{family}_tables_names")).unwrap_or_default();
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
        step.fail(format!("the gateway cannot keep its table: {error}"), "mend that; the gateway retries by itself");
        return step;
    }
    if let Some(repairs) = reported.map(|table| table.repairs).filter(|&repairs| repairs > 0) {
        step.warn(
            format!("something removed or changed table inet dnsgate; repairs since the start: {repairs}"),
            "find what runs `flush ruleset`, as /etc/nftables.conf often does, and make it flush only its own tables",
        );
    }
    let kernel = match kernel {
        Ok(kernel) => kernel,
        Err(error @ NftError::Denied) => return unreadable(step, error),
        Err(error) if settings.enabled => {
            step.fail(error, "mend that, or set nftables.enabled = false");
            return step;
        }
        Err(_) => return step.or_ok("nftables.enabled is false"),
    };
    let is_kept = reported.is_some_and(|table| table.state != TableState::Disabled);
    match &kernel.ours {
        Some(_) if kernel.is_bypassed() => step.warn(
            "a bypass sends DNS straight to Consul, past the gateway",
            match (settings.enabled, scene.is_stopped()) {
                (true, true) => "sudo systemctl start dnsgate",
                (true, false) => "sudo dnsgate nft apply",
                (false, _) => "sudo dnsgate nft remove",
            },
        ),
        Some(_) if !settings.enabled => {
            step.warn("table inet dnsgate exists, though nftables.enabled is false", "sudo dnsgate nft remove");
        }
        Some(ours) if ours.mode() == Mode::Serving && !ours.has_outline_of(&Plan::new(&scene.config).serving) => {
            let remedy = if is_kept { "sudo dnsgate reload" } else { "sudo dnsgate nft apply" };
            step.warn("table inet dnsgate does not have the rules that the configuration asks for", remedy);
        }
        Some(_) => step.ok("table inet dnsgate is installed"),
        None if !settings.enabled => return step.or_ok("nftables.enabled is false"),
        None if scene.is_stopped() => step.ok("table inet dnsgate will be installed when the gateway starts"),
        None => step.fail("table inet dnsgate is missing", "sudo dnsgate reload"),
    }
    step
}

pub fn leftovers(scene: &Scene, kernel: &Result<Kernel, NftError>) -> Step {
    let mut step = Step::new("leftovers");
    legacy(&mut step, "nat");
    let kernel = match kernel {
        Ok(kernel) => kernel,
        Err(error) => return unreadable(step, error),
    };
    let settings = &scene.config.nftables;
    let is_defeated = kernel.counts("untracked_in") || kernel.counts("redirected");
    let will_be_defeated = settings.enabled && (settings.notrack || settings.redirect);
    let flows = flows::dns(scene);
    for table in &kernel.others {
        let delete = format!(
            "sudo nft delete table {} {}  # also take it out of the start-up script and /etc/nftables.conf",
            table.family,
            shell_word(&table.name)
        );
        let remote = flows.iter().filter(|flow| flow.client != flows::Client::ThisHost);
        let (what, remedy) = match table.diversion(remote.map(|flow| &flow.packet)) {
            _ if table.is_inert() && [REDIRECT_TABLE, REWRITE_TABLE].contains(&table.name.as_str()) => {
                step.warn(format!("the leftover {table} has no rule in force"), delete);
                continue;
            }
            _ if table.name == REWRITE_TABLE => {
                let message = "rewrites the source of replies, which breaks cloud queries to this VM's own address";
                step.warn(format!("the leftover {table} {message}; the gateway does not need it"), delete);
                continue;
            }
            _ if table.name == REDIRECT_TABLE => (format!("the leftover {table}"), delete),
            Fate::Certain(place) => (place.to_string(), place.removal()),
            Fate::Possible(place) if !is_defeated => {
                step.warn(
                    format!(
                        "{place} may redirect remote DNS: the table has conditions that cannot be judged from here"
                    ),
                    format!("read `{}`", table.listing_command()),
                );
                continue;
            }
            Fate::Possible(_) | Fate::Never => {
                unlisted(&mut step, table);
                continue;
            }
        };
        let (level, effect) = if is_defeated && scene.is_stopped() {
            (Level::Warning, "would serve DNS while the gateway is stopped, but table inet dnsgate overrides it")
        } else if is_defeated || kernel.is_bypassed() {
            (Level::Warning, "would redirect DNS past the gateway, but table inet dnsgate overrides it")
        } else if will_be_defeated && scene.is_stopped() {
            (Level::Warning, "redirects DNS until the gateway starts and overrides it")
        } else {
            (Level::Failure, "redirects remote DNS past the gateway, though a query from this host still reaches it")
        };
        step.report(level, format!("{what} {effect}"), remedy);
    }
    step.or_ok("no other table redirects DNS")
}
