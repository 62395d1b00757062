use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use super::{
    remote::Remote,
    terminal::{BOLD, PLAIN, Table, or_dash, time_left, write_json, write_receipt},
};
use crate::{
    config::Source,
    control::operator::{Action, Override, parse_duration, parse_ttl},
    policy::{DomainName, FixedType},
};

#[derive(Debug, clap::Args)]
pub struct OverrideArgs {
    #[command(subcommand)]
    command: OverrideCommand,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Debug, clap::Subcommand)]
enum OverrideCommand {
    /// Answer every spelling of a name with these records, whatever the backends say
    Set {
        #[arg(value_parser = DomainName::parse_any)]
        name: DomainName,
        /// A, AAAA, CNAME, SRV, TXT, PTR or NS
        #[arg(value_name = "TYPE")]
        rtype: FixedType,
        /// One for each record. An SRV value is PRIORITY WEIGHT PORT TARGET
        #[arg(value_name = "VALUE", required = true)]
        values: Vec<String>,
        /// How long it lasts, such as 30m
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        duration: Duration,
        /// How long clients may keep the answer, even after the override has ended
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_ttl)]
        ttl: Duration,
    },
    /// Show the overrides in force
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// End a name's overrides now
    Remove {
        /// In any of its spellings
        #[arg(value_parser = DomainName::parse_any)]
        name: DomainName,
        /// Only the one of this type
        #[arg(value_name = "TYPE")]
        rtype: Option<FixedType>,
    },
}

pub async fn execute(source: Source, args: OverrideArgs) -> anyhow::Result<ExitCode> {
    let client = args.remote.client(&source)?;
    match args.command {
        OverrideCommand::Set {
            name,
            rtype,
            values,
            duration,
            ttl,
        } => {
            let values = if rtype == FixedType::Srv {
                join_srv_fields(values)
            } else {
                values
            };
            let action = Action::SetOverride {
                name,
                rtype,
                values,
                ttl,
                duration,
            };
            write_receipt(&client.act(action).await?)?;
        }
        OverrideCommand::Remove { name, rtype } => {
            write_receipt(&client.act(Action::RemoveOverride { name, rtype }).await?)?
        }
        OverrideCommand::List { json } => {
            let overrides = client.status().await?.operation.overrides;
            let out = &mut anstream::stdout().lock();
            if json {
                write_json(out, &overrides)?;
            } else {
                write_list(out, &overrides)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// An SRV value that was typed without quotes arrives as four arguments.
fn join_srv_fields(values: Vec<String>) -> Vec<String> {
    const FIELDS: usize = 4;
    if values
        .iter()
        .any(|value| value.contains(char::is_whitespace))
    {
        return values;
    }
    values
        .chunks(FIELDS)
        .map(|fields| fields.join(" "))
        .collect()
}

fn write_list(out: &mut impl Write, overrides: &[Override]) -> io::Result<()> {
    if overrides.is_empty() {
        return writeln!(out, "no override is in force");
    }
    let mut table = Table::default();
    table.row(BOLD, ["NAME", "TYPE", "TTL", "ENDS IN", "UID", "VALUES"]);
    for entry @ Override { records, term, .. } in overrides {
        let cells = [
            records.name().to_string(),
            records.rtype().to_string(),
            format!("{}s", records.ttl()),
            or_dash(term.until.map(time_left)),
            term.uid.to_string(),
            entry.values_text(),
        ];
        table.row(PLAIN, cells);
    }
    table.write(out)
}
