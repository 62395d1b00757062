//! The gateway's side of `dnsgate cache`. Both jobs walk the whole store, so they run on a thread of their own.

use std::{net::SocketAddr, time::Instant};

use hickory_proto::op::Message;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::{
    config::Config,
    control::{Gateway, operator::Receipt},
    engine::{Freshness, StoreView, StoredAnswer},
    policy::DomainName,
    text::{counted, name_text, parse_name, type_text, wire_name},
    trace::Answer,
    wire,
};

/// Of the largest answers, this many still make a line that the client accepts.
const BATCH: usize = 64;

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
    /// The one that gave it.
    pub backend: SocketAddr,
    pub rcode: String,
    pub records: Vec<String>,
}

impl CachedAnswer {
    fn new(stored: StoredAnswer) -> Option<Self> {
        let question = Message::from_vec(&stored.query).ok()?.queries.pop()?;
        // An answer is relayed even if hickory cannot read its records, and must still be listed.
        let unreadable = |why| ("?".into(), vec![why]);
        let (rcode, records) =
            Answer::decode(&stored.message).map_or_else(unreadable, |it| (it.rcode, it.records));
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
    let (store, names) = open(gateway, name).await?;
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
    let (store, names) = open(gateway, name).await?;
    let scope = match name_text(wire::labels(&names[0])) {
        root if root == "." => "in all zones".into(),
        name => format!("at and below {name}"),
    };
    // The rest of the load would bring them back.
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

const STOPPING: &str = "the gateway is stopping";

async fn open(gateway: &Gateway, name: &str) -> Result<(StoreView, Vec<Vec<u8>>), String> {
    let names = stored_names(name, &gateway.config.borrow())?;
    Ok((gateway.workers.store().await.ok_or(STOPPING)?, names))
}

/// In wire form: the name, then the same under its zone's own name if it is under an alias. None is below another.
fn stored_names(typed: &str, config: &Config) -> Result<Vec<Vec<u8>>, String> {
    if typed.contains(|c: char| c == '*' || c.is_whitespace()) {
        return Err(format!(
            "{typed:?} is not a name; one such as service.consul covers all the names below it"
        ));
    }
    let name =
        wire_name(&parse_name(typed).map_err(|why| format!("{typed:?} is not a name: {why}"))?);
    let covers = |upper: &[u8], lower: &[u8]| wire::suffixes(lower).any(|suffix| suffix == upper);
    let suffixes = || {
        config
            .zones
            .iter()
            .flat_map(|zone| zone.aliases.iter().chain([&zone.name]))
    };
    if !suffixes().any(|suffix| covers(suffix.wire(), &name) || covers(&name, suffix.wire())) {
        let listed: Vec<_> = suffixes().map(DomainName::as_str).collect();
        return Err(format!(
            "{typed} is in no zone; the zones are {}",
            listed.join(", ")
        ));
    }
    let mut names = vec![name.clone()];
    for (zone, alias) in config
        .zones
        .iter()
        .flat_map(|zone| zone.aliases.iter().map(move |alias| (zone, alias)))
    {
        let own = match name.strip_suffix(alias.wire()) {
            Some(labels) if covers(alias.wire(), &name) => [labels, zone.name.wire()].concat(),
            _ if covers(&name, alias.wire()) => zone.name.wire().to_vec(),
            _ => continue,
        };
        if !names.iter().any(|known| covers(known, &own)) {
            names.retain(|known| !covers(&own, known));
            names.push(own);
        }
    }
    Ok(names)
}
