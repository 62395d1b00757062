//! What a reload cannot change.

use crate::config::{Config, KEYS};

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

/// Without the records, of which there may be very many.
fn settings(config: &Config) -> serde_json::Result<serde_json::Value> {
    serde_json::to_value(Config {
        records: Vec::new(),
        ..config.clone()
    })
}
