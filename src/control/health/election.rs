//! Why an agent has no leader, from Raft's voters and the servers that it sees by gossip.

use std::{collections::BTreeSet, net::SocketAddr};

use super::finding::Finding;
use crate::{backend::Health, consul::GossipServer};

pub const NEVER_HAD_LEADER: &str = "never_had_leader";

/// `voters` is `None`, and `servers` empty, if the agent would not show them.
pub fn explain(health: Health, voters: Option<&[SocketAddr]>, servers: &[GossipServer]) -> Finding {
    let alive: Vec<_> = servers.iter().filter(|server| server.alive).collect();
    match voters {
        Some([]) => {
            let (why, remedy) = never_formed(&alive);
            Finding::new(
                health,
                NEVER_HAD_LEADER,
                format!("it has never had a leader{why}"),
            )
            .remedy(remedy)
        }
        Some(voters) if !alive.is_empty() => lost_leader(health, voters, &alive),
        _ => Finding::new(health, "no_leader", "it has no leader")
            .remedy("check that most servers run: `consul operator raft list-peers -stale`"),
    }
}

fn never_formed(alive: &[&GossipServer]) -> (String, &'static str) {
    let expected: BTreeSet<_> = alive.iter().filter_map(|server| server.expects).collect();
    let seen = alive.len();
    match Vec::from_iter(expected)[..] {
        _ if seen == 0 => (
            String::new(),
            "check bootstrap_expect and retry_join on every server",
        ),
        [] => (
            format!(": no server that it sees ({seen}) has bootstrap_expect"),
            "set bootstrap_expect to the number of servers, or join this one to a running cluster with retry_join",
        ),
        [count] if seen < count => (
            format!(": it expects {count} servers and sees {seen}"),
            "start the others; if they run, check retry_join, the gossip key, and the gossip port (8301, TCP and UDP)",
        ),
        [count] => (
            format!(": it expects {count} servers and sees {seen}, yet no cluster has taken it in"),
            "check the RPC port (8300) and TLS between servers, and whether one holds Raft data from an earlier cluster",
        ),
        ref counts => (
            format!(
                ": its servers disagree on bootstrap_expect ({})",
                list(counts)
            ),
            "give every server the same bootstrap_expect",
        ),
    }
}

fn lost_leader(health: Health, voters: &[SocketAddr], alive: &[&GossipServer]) -> Finding {
    let missing: Vec<_> = voters
        .iter()
        .filter(|&&voter| alive.iter().all(|server| server.rpc != voter))
        .collect();
    let (total, needed, seen) = (
        voters.len(),
        voters.len() / 2 + 1,
        voters.len() - missing.len(),
    );
    if seen >= needed {
        return Finding::new(health, "no_leader", format!("it has no leader, yet sees {seen} of its {total} servers"))
            .remedy("an election takes seconds; if this lasts, check the RPC port (8300) and TLS between servers");
    }
    let reason = format!(
        "it has lost quorum: it needs {needed} of its {total} servers and sees {seen}; missing are {}",
        list(&missing)
    );
    let strangers: Vec<_> = alive
        .iter()
        .map(|server| server.rpc)
        .filter(|rpc| !voters.contains(rpc))
        .collect();
    if strangers.is_empty() {
        return Finding::new(health, "lost_quorum", reason)
            .remedy("bring the missing servers back, or repair the network to them");
    }
    Finding::new(
        health,
        "lost_quorum",
        format!("{reason}; running without a vote are {}", list(&strangers)),
    )
    .remedy("bring the missing servers back at their old addresses, or recover with peers.json")
}

fn list(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rpc(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 8300).into()
    }

    /// Each server is its host number, whether it is alive, and its `bootstrap_expect` or zero.
    fn says(voters: &[u8], servers: &[(u8, bool, usize)]) -> String {
        let voters: Vec<_> = voters.iter().copied().map(rpc).collect();
        let server = |&(host, alive, count)| GossipServer {
            rpc: rpc(host),
            alive,
            expects: (count > 0).then_some(count),
        };
        let finding = explain(
            Health::Silent,
            Some(&voters),
            &servers.iter().map(server).collect::<Vec<_>>(),
        );
        format!("{}: {}", finding.cause, finding.reason)
    }

    #[test]
    fn each_way_of_having_no_leader_has_its_own_words() {
        for (said, cause, words) in [
            (
                says(&[], &[(1, true, 3), (2, false, 3)]),
                "never_had_leader",
                "expects 3 servers and sees 1",
            ),
            (
                says(&[], &[(1, true, 0), (2, true, 0)]),
                "never_had_leader",
                "(2) has bootstrap_expect",
            ),
            (
                says(&[], &[(1, true, 3), (2, true, 5)]),
                "never_had_leader",
                "disagree on bootstrap_expect (3, 5)",
            ),
            (
                says(&[], &[(1, true, 2), (2, true, 2)]),
                "never_had_leader",
                "no cluster has taken it in",
            ),
            (
                says(&[1, 2, 3], &[(1, true, 3), (2, false, 3)]),
                "lost_quorum",
                "missing are 10.0.0.2:8300, 10.0.0.3:8300",
            ),
            (
                says(&[1, 2, 3], &[(1, true, 3), (7, true, 3)]),
                "lost_quorum",
                "without a vote are 10.0.0.7:8300",
            ),
            (
                says(&[1, 2, 3], &[(1, true, 3), (2, true, 3)]),
                "no_leader",
                "sees 2 of its 3 servers",
            ),
            (says(&[1, 2, 3], &[]), "no_leader", "it has no leader"),
        ] {
            assert!(said.starts_with(cause) && said.contains(words), "{said}");
        }
    }
}
