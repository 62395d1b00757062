//! Other tables whose NAT takes the gateway's traffic, or loses its own to the gateway.

use super::{
    Level, Scene, Step,
    finding::shell_word,
    flows::{self, Client},
    ruleset::{Fate, ForeignTable, Place},
    tables::{self, Kernel},
};
use crate::firewall::NftError;

/// The two tables of the start-up script that is usual for this job.
const REDIRECT_TABLE: &str = "dnsnat";
const REWRITE_TABLE: &str = "clouddns";
/// Without our table, a client that keeps its port stays redirected for as long as it goes on asking.
const AND_END_FLOWS: &str = "; then end the redirected flows with `conntrack -D -p udp --dport 53`";

/// Who gets a remote query that another table would redirect.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Winner {
    Gateway,
    GatewayOnceStarted,
    Redirect,
}

pub fn examine(scene: &Scene, kernel: &Result<Kernel, NftError>) -> Step {
    let mut step = Step::new("leftovers");
    tables::legacy(&mut step, "nat");
    let kernel = match kernel {
        Ok(kernel) => kernel,
        Err(error) => return tables::unreadable(step, error),
    };
    let winner = Winner::of(scene, kernel);
    let (level, effect) = winner.effect(scene.is_stopped() && !kernel.is_bypassed());
    let and_flows = if winner == Winner::Redirect {
        AND_END_FLOWS
    } else {
        ""
    };
    let (flows, local) = (flows::all_dns(scene), flows::local_dns(scene));
    for table in &kernel.others {
        let delete = format!(
            "sudo nft delete table {} {}  # also take it out of the start-up script and /etc/nftables.conf",
            table.family,
            shell_word(&table.name)
        );
        if table.is_inert() && [REDIRECT_TABLE, REWRITE_TABLE].contains(&table.name.as_str()) {
            step.warn(format!("the leftover {table} has no rule in force"), delete);
        } else if table.name == REWRITE_TABLE {
            let message = "rewrites the source of replies, which breaks cloud queries to this VM's own address";
            step.warn(
                format!("the leftover {table} {message}; the gateway does not need it"),
                delete,
            );
        } else if table.name == REDIRECT_TABLE {
            step.report(
                level,
                format!("the leftover {table} {effect}"),
                delete + and_flows,
            );
        } else {
            tables::unlisted(&mut step, table);
            let remote = flows.iter().filter(|flow| flow.client != Client::ThisHost);
            for fate in table.diversions(remote.map(|flow| &flow.packet)) {
                match fate {
                    Fate::Certain(place) | Fate::Possible(place) if place.is_dockers() => {
                        docker(&mut step, &place, winner)
                    }
                    Fate::Certain(place) => {
                        let remedy = format!(
                            "{}  # also take it out of whatever loads it{and_flows}",
                            place.removal()
                        );
                        step.report(level, format!("{place} {effect}"), remedy);
                    }
                    Fate::Possible(place) => doubtful(&mut step, table, &place, winner),
                    Fate::Never => {}
                }
            }
            for fate in table.diversions(local.iter()) {
                if let Fate::Certain(place) = fate
                    && !place.is_dockers()
                {
                    step.warn(
                        format!("{place} redirects this host's own DNS past the gateway"),
                        place.removal(),
                    );
                }
            }
        }
    }
    step.or_ok("no other table redirects DNS")
}

impl Winner {
    fn of(scene: &Scene, kernel: &Kernel) -> Self {
        let settings = &scene.config.nftables;
        if kernel.counts("untracked_in") || kernel.counts("redirected") || kernel.is_bypassed() {
            Self::Gateway
        } else if settings.enabled && (settings.notrack || settings.redirect) && scene.is_stopped()
        {
            Self::GatewayOnceStarted
        } else {
            Self::Redirect
        }
    }

    fn effect(self, nothing_serves: bool) -> (Level, &'static str) {
        match self {
            Self::Gateway if nothing_serves => (
                Level::Warning,
                "would serve DNS while the gateway is stopped, but table inet dnsgate overrides it",
            ),
            Self::Gateway => (
                Level::Warning,
                "would redirect DNS past the gateway, but table inet dnsgate overrides it",
            ),
            Self::GatewayOnceStarted => (
                Level::Warning,
                "redirects DNS until the gateway starts and overrides it",
            ),
            Self::Redirect => (
                Level::Failure,
                "redirects remote DNS past the gateway, though a query from this host may reach it",
            ),
        }
    }
}

/// Docker puts its rules back, so the remedy is with the container.
fn docker(step: &mut Step, place: &Place, winner: Winner) {
    let (level, effect) = match winner {
        Winner::Gateway => (
            Level::Warning,
            "but table inet dnsgate overrides that, so it gets no remote query",
        ),
        Winner::GatewayOnceStarted => (
            Level::Warning,
            "which gets no remote query once the gateway starts",
        ),
        Winner::Redirect => (Level::Failure, "which takes remote DNS from the gateway"),
    };
    step.report(
        level,
        format!("Docker publishes the gateway's port to a container ({place}), {effect}"),
        "publish it on an address that server.listen does not cover, or not at all; `docker ps` shows the container",
    );
}

fn doubtful(step: &mut Step, table: &ForeignTable, place: &Place, winner: Winner) {
    let overridden = if winner == Winner::Gateway {
        ", which table inet dnsgate would override"
    } else {
        ""
    };
    step.warn(
        format!("{place} may redirect remote DNS{overridden}: the table has conditions that cannot be judged here"),
        format!("read `{}`", table.listing_command()),
    );
}
