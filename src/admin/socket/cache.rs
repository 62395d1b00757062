//! The gateway's side of `dnsgate cache`. Both jobs walk the whole store, so they run on a thread of their own.

use std::{net::SocketAddr, time::Instant};

use hickory_proto::op::Message;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{
    config::Config,
    control::{Gateway, operator::Receipt},
    engine::{Freshness, StoredAnswer},
    policy::DomainName,
    text::{counted, name_text, parse_name, type_text, wire_name},
    trace::AnswerSummary,
    wire::{self, is_within},
};

/// A batch of this many answers fits in a line that the client accepts, however large they are.
const BATCH: usize = 64;
const STOPPING: &str = "the gateway is stopping";

/// One element of `dnsgate cache list --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct CachedAnswer {
    pub name: String,
    #[serde(rename = "type")]
    pub qtype: String,
    pub zone: DomainName,
    /// `fresh`, `watched` or `last_good`.
    pub state: String,
    pub age_seconds: f64,
    /// The backend that gave the answer.
    pub backend: SocketAddr,
    pub rcode: String,
    pub records: Vec<String>,
}

impl CachedAnswer {
    fn new(stored: StoredAnswer) -> Option<Self> {
        let question = Message::from_vec(&stored.query).ok()?.queries.pop()?;
        let (rcode, records) = match AnswerSummary::decode(&stored.message) {
            Ok(answer) => (answer.rcode, answer.records),
            // An answer is relayed even if hickory cannot read its records, and must still be listed.
            Err(why) => ("?".into(), vec![why]),
        };
        let state = match stored.freshness {
            Freshness::Fresh => "fresh",
            Freshness::Watched => "watched",
            Freshness::LastGood => "last_good",
        };
        Some(Self {
            name: name_text(question.name.to_lowercase().iter()),
            qtype: type_text(question.query_type.into()),
            zone: stored.zone,
            state: state.into(),
            age_seconds: stored.age.as_secs_f64(),
            backend: stored.backend,
            rcode,
            records,
        })
    }
}

/// The answers at and below `name`, in batches that are never empty.
pub async fn list(
    gateway: &Gateway,
    name: &str,
) -> Result<mpsc::Receiver<Vec<CachedAnswer>>, String> {
    let names = stored_names(name, &gateway.config.borrow())?;
    let store = gateway.workers.store().await.ok_or(STOPPING)?;
    let (sender, batches) = mpsc::channel(1);
    spawn_blocking(move || {
        // The listing reads each shard later than this, and an answer stored meanwhile has the age 0.
        let now = Instant::now();
        let mut answers = names
            .iter()
            .flat_map(|name| store.list(name, now))
            .filter_map(CachedAnswer::new);
        loop {
            let batch: Vec<_> = answers.by_ref().take(BATCH).collect();
            if batch.is_empty() || sender.blocking_send(batch).is_err() {
                return;
            }
        }
    });
    Ok(batches)
}

pub async fn flush(gateway: &Gateway, name: &str, uid: u32) -> Result<Receipt, String> {
    let names = stored_names(name, &gateway.config.borrow())?;
    let store = gateway.workers.store().await.ok_or(STOPPING)?;
    let scope = match name_text(wire::labels(&names[0])) {
        root if root == "." => "in all zones".into(),
        name => format!("at and below {name}"),
    };
    // Saved answers that are still being loaded would undo the flush.
    if store.is_loading() {
        gateway.saved_answers.idle().await;
    }
    let flushing = spawn_blocking(move || {
        names
            .iter()
            .map(|name| store.flush(name, Instant::now()))
            .sum()
    });
    let count = flushing.await.map_err(|_| STOPPING)?;
    let mut receipt = Receipt::of(format!("flushed {} {scope}", counted(count, "answer")));
    receipt.log(uid);
    if let Err(error) = gateway.saved_answers.rewrite().await {
        receipt
            .warnings
            .push(format!("a restart may bring them back: {error}"));
    }
    Ok(receipt)
}

/// The names, in wire form, under which the answers at and below `typed` are stored.
///
/// An answer for a name under an alias is stored under the zone's own name, so that spelling is added. No name in the
/// result lies below another, so that no answer is listed twice.
fn stored_names(typed: &str, config: &Config) -> Result<Vec<Vec<u8>>, String> {
    if typed.contains(|c: char| c == '*' || c.is_whitespace()) {
        return Err(format!(
            "{typed:?} is not a name; one such as service.consul covers all the names below it"
        ));
    }
    let labels = parse_name(typed).map_err(|why| format!("{typed:?} is not a name: {why}"))?;
    let name = wire_name(&labels);
    let suffixes = || {
        config
            .zones
            .iter()
            .flat_map(|zone| zone.aliases.iter().chain([&zone.name]))
    };
    let overlaps =
        |suffix: &DomainName| is_within(&name, suffix.wire()) || is_within(suffix.wire(), &name);
    if !suffixes().any(overlaps) {
        let listed: Vec<_> = suffixes().map(DomainName::as_str).collect();
        return Err(format!(
            "{typed} is in no zone; the zones are {}",
            listed.join(", ")
        ));
    }
    let mut names = vec![name.clone()];
    for zone in &config.zones {
        for alias in &zone.aliases {
            let own = match name.strip_suffix(alias.wire()) {
                Some(labels) if is_within(&name, alias.wire()) => {
                    [labels, zone.name.wire()].concat()
                }
                _ if is_within(alias.wire(), &name) => zone.name.wire().to_vec(),
                _ => continue,
            };
            if !names.iter().any(|known| is_within(&own, known)) {
                names.retain(|known| !is_within(known, &own));
                names.push(own);
            }
        }
    }
    Ok(names)
}
