use std::{
    io::{self, Write},
    net::IpAddr,
    process::ExitCode,
};

use hickory_proto::rr::{Name, RecordType};

use super::{
    remote::Remote,
    terminal::{BAD, BOLD, GOOD, PLAIN, Table, WARNING, age_from_seconds, latency, write_json},
};
use crate::{
    admin::socket::ClientError,
    config::Source,
    observe::Severity,
    text::{counted, name_text, parse_name, parse_type},
    trace::{Answer, Exchange, Question, Trace},
};

/// For each source, without `--all`.
const MAX_RECORDS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct TraceArgs {
    /// Such as web.service.consul. An address stands for its PTR name
    #[arg(value_parser = |text: &str| parse_name(text).map(|_| text.to_owned()))]
    name: String,
    /// Such as AAAA or SRV [default: A]
    #[arg(value_name = "TYPE", value_parser = parse_type)]
    qtype: Option<u16>,
    /// Ask the gateway as if from this address, to try the allow list
    #[arg(long, value_name = "ADDRESS")]
    client: Option<IpAddr>,
    /// List every record of a long answer
    #[arg(long)]
    all: bool,
    /// Print JSON, with every record
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

pub async fn execute(source: Source, args: TraceArgs) -> anyhow::Result<ExitCode> {
    let (name, usual_type) = match args.name.parse::<IpAddr>() {
        Ok(address) => (name_text(Name::from(address).iter()), RecordType::PTR),
        Err(_) => (args.name, RecordType::A),
    };
    let question = Question {
        name,
        qtype: args.qtype.unwrap_or(usual_type.into()),
        client: args.client,
    };
    let client = args.remote.client(&source)?;
    // A frozen gateway shows in seconds here, but only after a trace's long wait below.
    let traced = async {
        client.status().await?;
        client.trace(question.clone()).await
    };
    let trace = match traced.await {
        Ok(trace) => trace,
        Err(error)
            if matches!(error, ClientError::Refused(_))
                || !args.remote.is_configured_by(&source) =>
        {
            return Err(error.into());
        }
        Err(error) => {
            writeln!(
                io::stderr(),
                "note: {error}.\nTracing from the configuration instead, without the store.\n"
            )?;
            Trace::outside(&source.load()?, &question).await?
        }
    };
    let out = &mut anstream::stdout().lock();
    let most = if args.all { usize::MAX } else { MAX_RECORDS };
    if args.json {
        write_json(out, &trace)
    } else {
        write_text(out, &trace, most)
    }?;
    Ok(ExitCode::SUCCESS)
}

fn write_text(out: &mut impl Write, trace: &Trace, most: usize) -> io::Result<()> {
    let zone = match &trace.zone {
        Some(zone) => format!("zone {zone}"),
        None => "no zone".into(),
    };
    writeln!(
        out,
        "{BOLD}{} {}{BOLD:#}, in {zone}\n",
        trace.name, trace.qtype
    )?;

    let mut sources = Sources {
        table: Table::default(),
        consensus: trace.consensus(),
        shown: false,
        most,
    };
    sources
        .table
        .row(BOLD, ["", "SOURCE", "STATE", "TIME", "RCODE", "RECORDS"]);
    for backend in &trace.backends {
        sources.exchange(
            &backend.address.to_string(),
            &backend.state.to_string(),
            &backend.exchange,
        );
    }
    match &trace.stored {
        Some(stored) => {
            let when = format!("{} ago", age_from_seconds(stored.age_seconds));
            let state = match (stored.watched, stored.fresh) {
                (true, _) => "watched",
                (false, true) => "fresh",
                (false, false) => "expired",
            };
            sources.answer(["stored", state, &when], &stored.answer, None);
        }
        None => sources.table.row(PLAIN, ["", "stored", "", "", "-", ""]),
    }
    if trace.rewritten {
        sources.consensus = None;
    }
    sources.exchange("gateway", "", &trace.gateway);
    sources.table.write(out)?;
    writeln!(out)?;
    write_diagnosis(out, trace)
}

fn write_diagnosis(out: &mut impl Write, trace: &Trace) -> io::Result<()> {
    let mut diagnosis = Table::default();
    for (index, finding) in trace.diagnosis.iter().enumerate() {
        let (style, label) = match finding.severity {
            Severity::Problem => (BAD, "problem:"),
            Severity::Warning => (WARNING, "warning:"),
            Severity::Note if index == 0 => (GOOD, "ok:"),
            Severity::Note => (PLAIN, "note:"),
        };
        diagnosis.row(
            if index == 0 { style.bold() } else { style },
            [label, &finding.text],
        );
        for detail in &finding.details {
            diagnosis.row(PLAIN, ["", &format!("- {detail}")]);
        }
        if let Some(remedy) = &finding.remedy {
            diagnosis.row(PLAIN, ["  to do:", remedy]);
        }
    }
    diagnosis.write(out)
}

/// The table of answers. The consensus is listed once, and the others by their differences.
struct Sources<'a> {
    table: Table,
    consensus: Option<&'a Answer>,
    shown: bool,
    most: usize,
}

impl Sources<'_> {
    fn exchange(&mut self, source: &str, state: &str, exchange: &Exchange) {
        let Exchange {
            seconds,
            answer,
            error,
        } = exchange;
        let time = latency(*seconds);
        match answer {
            Some(answer) => self.answer([source, state, &time], answer, error.as_deref()),
            None => self.table.row(
                BAD,
                [
                    "!",
                    source,
                    state,
                    &time,
                    "-",
                    error.as_deref().unwrap_or_default(),
                ],
            ),
        }
    }

    fn answer(&mut self, [source, state, time]: [&str; 3], answer: &Answer, caveat: Option<&str>) {
        let dissent = self
            .consensus
            .filter(|consensus| !answer.agrees_with(consensus));
        let mut lines = match dissent {
            Some(consensus) if !answer.records.is_empty() && !consensus.records.is_empty() => [
                self.only_in(answer, consensus, "extra"),
                self.only_in(consensus, answer, "lacks"),
            ]
            .concat(),
            None if self.shown && answer.records.len() > 1 => {
                vec![format!(
                    "the same {}",
                    counted(answer.records.len(), "record")
                )]
            }
            _ => self.capped(answer.records.clone()),
        };
        self.shown |= dissent.is_none() && self.consensus.is_some();
        if let (Some(first), Some(ttl @ 1..)) = (lines.first_mut(), answer.ttl) {
            *first += &format!(" (TTL {ttl})");
        }
        lines.extend(answer.extended_error.iter().map(ToString::to_string));
        lines.extend(caveat.map(String::from));
        let style = match dissent {
            _ if !answer.is_definite() => BAD,
            Some(_) => WARNING,
            None => PLAIN,
        };
        let mark = if dissent.is_some() { "!" } else { "" };
        let first = lines.first().map_or("none", String::as_str);
        self.table
            .row(style, [mark, source, state, time, &answer.rcode, first]);
        for line in lines.iter().skip(1) {
            self.table.row(style, ["", "", "", "", "", line]);
        }
    }

    fn only_in(&self, answer: &Answer, other: &Answer, label: &str) -> Vec<String> {
        let records = answer.records.iter().filter(|record| !other.has(record));
        self.capped(records.map(|record| format!("{label} {record}")).collect())
    }

    fn capped(&self, mut lines: Vec<String>) -> Vec<String> {
        let more = lines.len().saturating_sub(self.most);
        lines.truncate(self.most);
        if more > 0 {
            lines.push(format!("and {more} more (--all lists them)"));
        }
        lines
    }
}
