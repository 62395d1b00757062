use std::{
    io::{self, Write},
    process::ExitCode,
};

use crate::{
    config::{Config, Source},
    control::health,
    encrypted::Credentials,
    text::printable,
};

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    /// Print the configuration in effect as TOML, with the defaults and variables applied
    #[arg(long)]
    print: bool,
}

pub fn execute(source: Source, args: CheckArgs) -> anyhow::Result<ExitCode> {
    let config = source.load()?;
    health::prepare(&config)?;
    Credentials::load(&config.encrypted)?;
    let drop_ins = source.drop_in_paths()?;
    // A failed copy or template leaves an empty file, which is valid.
    if let Some(path) = source.path()
        && drop_ins.is_empty()
        && path
            .metadata()
            .is_ok_and(|file| file.is_file() && file.len() == 0)
    {
        let path = path.display();
        writeln!(
            io::stderr(),
            "warning: {path} is empty, so the defaults apply"
        )?;
    }
    for warning in config.warnings() {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    let mut out = io::stdout().lock();
    if args.print {
        write!(out, "{}", toml::to_string_pretty(&config)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    match source.path() {
        Some(path) => writeln!(out, "{} is valid", path.display())?,
        None if !drop_ins.is_empty() => writeln!(out, "the configuration is valid")?,
        None => writeln!(
            out,
            "the configuration is valid (there is no file, so defaults and variables apply)"
        )?,
    }
    for path in drop_ins {
        writeln!(out, "  with {}", printable(&path.to_string_lossy()))?;
    }
    write_zones_and_records(&mut out, &config)?;
    Ok(ExitCode::SUCCESS)
}

fn write_zones_and_records(out: &mut impl Write, config: &Config) -> io::Result<()> {
    for zone in &config.zones {
        let backends: Vec<_> = zone.backends.iter().map(ToString::to_string).collect();
        let more = if zone.expects_discovery() {
            ", and the servers that Consul lists"
        } else {
            ""
        };
        writeln!(out, "  zone {}: {}{more}", zone.name, backends.join(", "))?;
        for alias in &zone.aliases {
            writeln!(out, "    also as {alias}")?;
        }
        if let Some(fallback) = &zone.fallback {
            writeln!(out, "    falls back on zone {fallback}")?;
        }
    }
    if !config.records.is_empty() {
        let count: usize = config.record_sets().map(|set| set.data().len()).sum();
        writeln!(out, "  fixed records: {count}")?;
    }
    Ok(())
}
