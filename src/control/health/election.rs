//! Why an agent has no leader, from Raft's members and the servers that it sees by gossip.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::{
    backend::{Cause, Diagnosis, Health},
    consul::{AgentClient, GossipServer},
};

/// The member list can be large, so an explanation drawn from it is kept for this long.
const MEMORY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Election {
    /// The last explanation, and when it was found.
    known: Option<(Diagnosis, Instant)>,
}

/// Raft's members, as far as the agent shows them.
enum Electorate {
    Voters(Vec<SocketAddr>),
    /// Without `operator:read` the list includes non-voters, and so does not give the size of the quorum.
    Peers(Vec<SocketAddr>),
    Unknown,
}

impl Election {
    pub async fn explain(
        &mut self,
        agent: &AgentClient,
        health: Health,
        timeout: Duration,
    ) -> Diagnosis {
        let diagnosis = match &self.known {
            Some((diagnosis, at)) if at.elapsed() < MEMORY => diagnosis.clone(),
            _ => {
                let diagnosis = ask(agent, timeout).await;
                self.known = Some((diagnosis.clone(), Instant::now()));
                diagnosis
            }
        };
        Diagnosis {
            health,
            ..diagnosis
        }
    }
}

async fn ask(agent: &AgentClient, timeout: Duration) -> Diagnosis {
    let (voters, peers, servers) = tokio::join!(
        agent.voters(timeout),
        agent.peers(timeout),
        agent.gossip_servers(timeout)
    );
    let electorate = match (voters, peers) {
        (Ok(voters), _) if !voters.is_empty() => Electorate::Voters(voters),
        (_, Ok(peers)) => Electorate::Peers(peers),
        _ => Electorate::Unknown,
    };
    explain(&electorate, &servers.unwrap_or_default())
}

/// `servers` is empty if the agent would not show them.
fn explain(electorate: &Electorate, servers: &[GossipServer]) -> Diagnosis {
    let alive: Vec<_> = servers.iter().filter(|server| server.alive).collect();
    match electorate {
        Electorate::Peers(peers) if peers.is_empty() => never_formed(&alive),
        Electorate::Voters(voters) if !alive.is_empty() => lost_leader(voters, true, &alive),
        Electorate::Peers(peers) if !alive.is_empty() => lost_leader(peers, false, &alive),
        _ => Diagnosis::new(Health::Stale, Cause::NoLeader, "it has no leader")
            .remedy("check that most servers run: `consul operator raft list-peers -stale`"),
    }
}

fn never_formed(alive: &[&GossipServer]) -> Diagnosis {
    let expected: BTreeSet<_> = alive.iter().filter_map(|server| server.expects).collect();
    let seen = alive.len();
    let (why, remedy) = match Vec::from_iter(expected)[..] {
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
    };
    let reason = format!("it has never had a leader{why}");
    Diagnosis::new(Health::Stale, Cause::NeverHadLeader, reason).remedy(remedy)
}

fn lost_leader(members: &[SocketAddr], are_voters: bool, alive: &[&GossipServer]) -> Diagnosis {
    let is_missing = |member: &&SocketAddr| alive.iter().all(|server| server.rpc != **member);
    let missing: Vec<_> = members.iter().filter(is_missing).collect();
    let total = members.len();
    let needed = total / 2 + 1;
    let seen = total - missing.len();
    if seen >= needed {
        let remedy = "an election takes seconds; if this lasts, check the RPC port (8300) and TLS between servers";
        let reason = format!("it has no leader, yet sees {seen} of its {total} servers");
        return Diagnosis::new(Health::Stale, Cause::NoLeader, reason).remedy(remedy);
    }
    let mut reason = if are_voters {
        format!("it has lost quorum: it needs {needed} of its {total} servers and sees {seen}")
    } else {
        format!(
            "it has no leader, and sees only {seen} of its {total} servers, of which some may have no vote"
        )
    };
    reason += &format!("; missing are {}", list(&missing));
    let strangers: Vec<_> = alive
        .iter()
        .map(|server| server.rpc)
        .filter(|rpc| !members.contains(rpc))
        .collect();
    let remedy = if strangers.is_empty() {
        "bring the missing servers back, or repair the network to them"
    } else {
        reason += &format!("; running without a vote are {}", list(&strangers));
        "bring the missing servers back at their old addresses, or recover with peers.json"
    };
    Diagnosis::new(Health::Stale, Cause::LostQuorum, reason).remedy(remedy)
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
        let electorate = if voters.is_empty() {
            Electorate::Peers(voters)
        } else {
            Electorate::Voters(voters)
        };
        let diagnosis = explain(&electorate, &servers.iter().map(server).collect::<Vec<_>>());
        format!("{}: {}", diagnosis.cause, diagnosis.reason)
    }

    #[test]
    fn a_list_that_may_hold_non_voters_gives_no_size_of_the_quorum() {
        let alive = [GossipServer {
            rpc: rpc(1),
            alive: true,
            expects: None,
        }];
        let reason = explain(&Electorate::Peers([1, 2, 3, 4].map(rpc).into()), &alive).reason;
        assert!(
            reason.contains("1 of its 4 servers") && !reason.contains("needs"),
            "{reason}"
        );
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
