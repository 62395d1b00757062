//! The rig behind `benches/compare`. It also runs itself as each of its servers.

mod catalog;
mod certificates;
mod consul;
mod datagrams;
mod dns;
mod dnsperf;
mod http;
mod lab;
mod launch;
mod load;
mod machine;
mod options;
mod process;
mod report;
mod scenarios;
mod servers;
mod subject;
mod trial;
#[allow(unsafe_code, dead_code, reason = "the product's module, used in part")]
#[path = "../../../src/sys/udp.rs"]
mod udp;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use crate::lab::Lab;
use crate::options::Options;
use crate::report::Report;
use crate::servers::backend::Answers;
use crate::servers::replay::Replay;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments.as_slice() {
        ["compare", "--help"] => {
            print!("{}", options::help(&scenarios::list()));
            Ok(())
        }
        ["compare", options @ ..] => compare(Options::parse(options)?),
        ["check", options @ ..] => scenarios::select(&Options::parse(options)?.scenarios).map(drop),
        ["backend", ttl, addresses @ ..] => {
            let addresses = addresses.iter().map(|address| address.parse());
            let addresses: Vec<SocketAddr> = addresses.collect::<Result<_, _>>()?;
            servers::backend::serve(&addresses, Answers::Instant { ttl: ttl.parse()? })
        }
        ["replay", address, consul, service] => {
            let replay = Replay::new(consul.parse()?, service);
            servers::backend::serve(&[address.parse()?], Answers::Replayed(replay))
        }
        ["relay", listen, backend] => servers::relay::serve(listen.parse()?, backend.parse()?),
        _ => bail!("run this through benches/compare"),
    }
}

fn compare(options: Options) -> Result<()> {
    let scenarios = scenarios::select(&options.scenarios)?;
    let lab = Lab::open(options)?;
    let mut report = Report::begin(&lab.options.out, machine::describe(&lab.options)?)?;
    let mut failed = Vec::new();
    for scenario in scenarios {
        eprintln!("{}: {}", scenario.name, scenario.summary);
        // One broken subject should not cost the other scenarios' figures.
        match (scenario.run)(&lab) {
            Ok(tables) => report.add(scenario.name, tables)?,
            Err(error) => {
                eprintln!("{} failed: {error:#}\n", scenario.name);
                failed.push(scenario.name);
            }
        }
    }
    report.finish();
    ensure!(failed.is_empty(), "could not run {}", failed.join(", "));
    Ok(())
}
