//! The hardware, versions and options of a run, to print above its figures.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::options::Options;
use crate::process::output_of;

pub fn describe(options: &Options) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cores = cpuinfo.lines().filter(|line| line.starts_with("processor"));
    let cores = cores.count();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;

    let mut programs = vec![format!(
        "dnsgate {}",
        version(&options.dnsgate, "--version")?
    )];
    if let Some(baseline) = &options.baseline {
        programs.push(format!("baseline {}", version(baseline, "--version")?));
    }
    for (name, flag) in [
        ("dnsdist", "--version"),
        ("Unbound", "-V"),
        ("CoreDNS", "-version"),
        ("Consul", "version"),
    ] {
        programs.push(format!("{name} {}", version(name.to_lowercase(), flag)?));
    }
    Ok(format!(
        "{model}, {cores} cores, Linux {}.\n{}.\n\
         Rounds: {} of {:?}. Cells give the median, with the lowest and highest round in brackets.\n",
        kernel.trim(),
        programs.join(", "),
        options.rounds,
        options.duration,
    ))
}

/// The first dotted number that `program flag` prints.
fn version(program: impl AsRef<OsStr>, flag: &str) -> Result<String> {
    let text = output_of(Command::new(program).arg(flag))?;
    let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let version = numbers.find(|number| number.len() > 2 && number.contains('.'));
    Ok(version.unwrap_or("of unknown version").to_owned())
}
