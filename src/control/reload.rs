//! What a reload cannot change.

use crate::config::Config;

pub fn check_applicable(running: &Config, new: &Config) -> anyhow::Result<()> {
    let fixed = [
        ("server.workers", running.server.workers != new.server.workers),
        ("admin.listen", running.admin.listen != new.admin.listen),
        ("admin.socket", running.admin.socket != new.admin.socket),
        ("encrypted.tls_listen", running.encrypted.tls_listen != new.encrypted.tls_listen),
        ("encrypted.https_listen", running.encrypted.https_listen != new.encrypted.https_listen),
        ("encrypted.https_path", running.encrypted.https_path != new.encrypted.https_path),
        ("log.level", running.log.level != new.log.level),
        ("log.format", running.log.format != new.log.format),
    ];
    let changed: Vec<_> = fixed.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect();
    anyhow::ensure!(
        changed.is_empty(),
        "a change to {} needs a restart; run `systemctl restart dnsgate`, or undo it and reload",
        changed.join(", ")
    );
    Ok(())
}
