//! What a reload cannot change, and whom it turns away.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    config::{Config, KEYS},
    engine::AnsweredQuery,
    policy::{DomainName, FixedRecords, Policy, Routes, Zone},
    text::name_text,
    wire,
};

/// How many clients or names a warning lists.
const EXAMPLES: usize = 3;

pub fn check_applicable(running: &Config, new: &Config) -> anyhow::Result<()> {
    let (running, new) = (settings(running)?, settings(new)?);
    let differs = |path: &&str| {
        let pointer = format!("/{}", path.replace('.', "/"));
        running.pointer(&pointer) != new.pointer(&pointer)
    };
    let fixed = KEYS
        .iter()
        .filter(|(_, key)| key.needs_restart)
        .map(|(path, _)| path.as_str());
    let changed: Vec<_> = fixed.filter(differs).collect();
    anyhow::ensure!(
        changed.is_empty(),
        "a change to {} needs a restart; run `systemctl restart dnsgate`, or undo it and reload",
        changed.join(", ")
    );
    Ok(())
}

/// The configuration without its records, of which there may be very many.
fn settings(config: &Config) -> serde_json::Result<serde_json::Value> {
    serde_json::to_value(Config {
        records: Vec::new(),
        ..config.clone()
    })
}

/// Why a query is not answered as before.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    Client,
    ClientOfZone(DomainName),
    Name,
    /// A name of Consul's now goes to an ordinary resolver.
    Rerouted(DomainName),
}

/// One warning for each way in which `new` turns away queries that `earlier` answered.
pub fn losses(answered: &[AnsweredQuery], earlier: &Policy, new: &Policy) -> Vec<String> {
    let (earlier_routes, new_routes) = (Routes::new(&earlier.zones), Routes::new(&new.zones));
    let mut found = BTreeMap::<Loss, BTreeSet<String>>::new();
    for query in answered {
        let Ok(before) = zone_for(query, earlier, &earlier_routes) else {
            continue;
        };
        let loss = match (before, zone_for(query, new, &new_routes)) {
            (_, Err(loss)) => loss,
            (Some(before), Ok(Some(now)))
                if before.is_consul() && !now.is_consul() && before.name != now.name =>
            {
                Loss::Rerouted(now.name.clone())
            }
            _ => continue,
        };
        let example = match loss {
            Loss::Client | Loss::ClientOfZone(_) => query.client.to_string(),
            Loss::Name | Loss::Rerouted(_) => name_text(wire::labels(&query.name)),
        };
        found.entry(loss).or_default().insert(example);
    }
    let describe = |(loss, examples): (Loss, BTreeSet<String>)| {
        let examples = Vec::from_iter(examples.into_iter().take(EXAMPLES)).join(", ");
        let what = match loss {
            Loss::Client => "server.allow now refuses clients".into(),
            Loss::ClientOfZone(zone) => {
                format!("the allow list of zone {zone} now refuses clients")
            }
            Loss::Name => "with no zone for them, the gateway now refuses names".into(),
            Loss::Rerouted(zone) => format!("zone {zone}, which is not Consul's, now gets names"),
        };
        format!("{what} that were being answered, such as {examples}")
    };
    found.into_iter().map(describe).collect()
}

/// The zone that is asked, or `None` if the gateway answers by itself.
fn zone_for<'a>(
    query: &AnsweredQuery,
    policy: &'a Policy,
    routes: &Routes,
) -> Result<Option<&'a Zone>, Loss> {
    if !policy.allow.contains(query.client) {
        return Err(Loss::Client);
    }
    let route = routes.route(&query.name).map_err(|_| Loss::Name)?;
    let is_fixed = policy.fixed.answer(&route, query.qtype).is_some();
    match route.zone.map(|zone| &policy.zones[zone.position]) {
        Some(zone)
            if !zone.admits(query.client)
                && (!is_fixed || FixedRecords::are_guarded_by(&zone.name)) =>
        {
            Err(Loss::ClientOfZone(zone.name.clone()))
        }
        _ if is_fixed => Ok(None),
        None => Err(Loss::Name),
        zone => Ok(zone),
    }
}
