use std::{
    io::{self, Write},
    process::ExitCode,
};

use super::{
    remote::Remote,
    terminal::{BOLD, PLAIN, Table, age_from_seconds, write_json, write_receipt},
};
use crate::{admin::socket::CachedAnswer, config::Source};

/// How many records of each answer the text shows. JSON has them all.
const SHOWN_RECORDS: usize = 3;

#[derive(Debug, clap::Args)]
pub struct CacheArgs {
    #[command(subcommand)]
    command: CacheCommand,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Debug, clap::Subcommand)]
enum CacheCommand {
    /// Show the stored answers, with their state, their age and the backend that gave them
    List {
        /// Only this name and those below it
        name: Option<String>,
        /// Print a JSON array, with every record
        #[arg(long)]
        json: bool,
    },
    /// Drop stored answers, last good ones included, from memory and from disk
    #[command(group = clap::ArgGroup::new("names").required(true))]
    Flush {
        /// This name and those below it
        #[arg(group = "names")]
        name: Option<String>,
        /// Every name
        #[arg(long, group = "names")]
        all: bool,
    },
}

pub async fn execute(source: Source, args: CacheArgs) -> anyhow::Result<ExitCode> {
    let client = args.remote.client(&source)?;
    let or_root = |name: Option<String>| name.unwrap_or_else(|| ".".into());
    match args.command {
        CacheCommand::Flush { name, .. } => {
            write_receipt(&client.flush_cache(or_root(name)).await?)?
        }
        CacheCommand::List { name, json } => {
            let mut answers = Vec::new();
            client
                .list_cache(or_root(name), |answer| answers.push(answer))
                .await?;
            answers.sort_unstable_by(|a, b| (&a.name, &a.qtype).cmp(&(&b.name, &b.qtype)));
            let out = &mut anstream::stdout().lock();
            if json {
                write_json(out, &answers)?;
            } else {
                write_list(out, &answers)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn write_list(out: &mut impl Write, answers: &[CachedAnswer]) -> io::Result<()> {
    if answers.is_empty() {
        return writeln!(out, "no answer is stored");
    }
    let mut table = Table::default();
    table.row(BOLD, ["NAME", "TYPE", "STATE", "AGE", "BACKEND", "ANSWER"]);
    for answer in answers {
        let CachedAnswer {
            name, qtype, state, ..
        } = answer;
        let age = age_from_seconds(answer.age_seconds);
        let backend = answer.backend.to_string();
        table.row(
            PLAIN,
            [name, qtype, state, &age, &backend, &summary(answer)],
        );
    }
    table.write(out)
}

fn summary(CachedAnswer { rcode, records, .. }: &CachedAnswer) -> String {
    match records.len() {
        0 if rcode == "NOERROR" => "no record of this type".into(),
        0 => rcode.clone(),
        1..=SHOWN_RECORDS => records.join(", "),
        count => format!(
            "{}, and {} more",
            records[..SHOWN_RECORDS].join(", "),
            count - SHOWN_RECORDS
        ),
    }
}
