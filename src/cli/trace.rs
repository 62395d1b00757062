use std::{
    io::{self, Write},
    net::IpAddr,
    process::ExitCode,
};

use hickory_proto::rr::RecordType;

use super::{
    remote::Remote,
    terminal::{BAD, BOLD, GOOD, PLAIN, Table, WARNING, age_from_seconds, latency, write_json},
};
use crate::{
    admin::socket::ClientError,
    config::Source,
    observe::Severity,
    text::{counted, parse_name, parse_type, reverse_name_text},
    trace::{AnswerSummary, Exchange, Trace, TraceRequest},
};

/// How many records of each answer the text shows without `--all`.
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
        Ok(address) => (reverse_name_text(address), RecordType::PTR),
        Err(_) => (args.name, RecordType::A),
    };
    let question = TraceRequest {
        name,
        qtype: args.qtype.unwrap_or(usual_type.into()),
        client: args.client,
    };
    let client = args.remote.client(&source)?;
    // The status is asked for first, since its short time limit finds a frozen gateway sooner than a trace's would.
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
    let most_records = if args.all { usize::MAX } else { MAX_RECORDS };
    if args.json {
        write_json(out, &trace)?;
    } else {
        write_text(out, &trace, most_records)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_text(out: &mut impl Write, trace: &Trace, most_records: usize) -> io::Result<()> {
    let zone = match &trace.zone {
        Some(zone) => format!("zone {zone}"),
        None => "no zone".into(),
    };
    writeln!(
        out,
        "{BOLD}{} {}{BOLD:#}, in {zone}\n",
        trace.name, trace.qtype
    )?;

    let mut sources = SourceTable::new(trace.consensus(), most_records);
    for backend in &trace.backends {
        sources.add_exchange(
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
            sources.add_answer("stored", state, &when, &stored.answer, None);
        }
        None => sources.table.row(PLAIN, ["", "stored", "", "", "-", ""]),
    }
    // A rewritten answer is meant to differ from the backends', so it is not compared with them.
    if trace.rewritten {
        sources.consensus = None;
    }
    sources.add_exchange("gateway", "", &trace.gateway);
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

/// The table of each source's answer. The consensus is listed once, and any other answer by how it differs.
struct SourceTable<'a> {
    table: Table,
    consensus: Option<&'a AnswerSummary>,
    has_listed_consensus: bool,
    most_records: usize,
}

impl<'a> SourceTable<'a> {
    fn new(consensus: Option<&'a AnswerSummary>, most_records: usize) -> Self {
        let mut table = Table::default();
        table.row(BOLD, ["", "SOURCE", "STATE", "TIME", "RCODE", "RECORDS"]);
        Self {
            table,
            consensus,
            has_listed_consensus: false,
            most_records,
        }
    }

    fn add_exchange(&mut self, source: &str, state: &str, exchange: &Exchange) {
        let Exchange {
            seconds,
            answer,
            error,
        } = exchange;
        let time = latency(*seconds);
        match answer {
            Some(answer) => self.add_answer(source, state, &time, answer, error.as_deref()),
            None => {
                let error = error.as_deref().unwrap_or_default();
                self.table.row(BAD, ["!", source, state, &time, "-", error]);
            }
        }
    }

    fn add_answer(
        &mut self,
        source: &str,
        state: &str,
        time: &str,
        answer: &AnswerSummary,
        caveat: Option<&str>,
    ) {
        let (mut lines, dissents) = match self.consensus {
            Some(consensus) if !answer.agrees_with(consensus) => {
                (self.differences(answer, consensus), true)
            }
            _ => (self.records(answer), false),
        };
        if self.consensus.is_some() && !dissents {
            self.has_listed_consensus = true;
        }
        if let (Some(first), Some(ttl @ 1..)) = (lines.first_mut(), answer.ttl) {
            *first += &format!(" (TTL {ttl})");
        }
        lines.extend(answer.extended_error.iter().map(ToString::to_string));
        lines.extend(caveat.map(String::from));
        let style = if !answer.is_definite() {
            BAD
        } else if dissents {
            WARNING
        } else {
            PLAIN
        };
        let mark = if dissents { "!" } else { "" };
        let first = lines.first().map_or("none", String::as_str);
        self.table
            .row(style, [mark, source, state, time, &answer.rcode, first]);
        for line in lines.iter().skip(1) {
            self.table.row(style, ["", "", "", "", "", line]);
        }
    }

    /// The records of an answer that does not dissent, or only their number if an earlier row has listed them.
    fn records(&self, answer: &AnswerSummary) -> Vec<String> {
        let count = answer.records.len();
        if self.has_listed_consensus && count > 1 {
            return vec![format!("the same {}", counted(count, "record"))];
        }
        self.capped(answer.records.clone())
    }

    fn differences(&self, answer: &AnswerSummary, consensus: &AnswerSummary) -> Vec<String> {
        if answer.records.is_empty() || consensus.records.is_empty() {
            return self.capped(answer.records.clone());
        }
        let mut lines = self.only_in(answer, consensus, "extra");
        lines.extend(self.only_in(consensus, answer, "lacks"));
        lines
    }

    fn only_in(&self, answer: &AnswerSummary, other: &AnswerSummary, label: &str) -> Vec<String> {
        let records = answer.records.iter().filter(|record| !other.has(record));
        self.capped(records.map(|record| format!("{label} {record}")).collect())
    }

    fn capped(&self, mut lines: Vec<String>) -> Vec<String> {
        let more = lines.len().saturating_sub(self.most_records);
        lines.truncate(self.most_records);
        if more > 0 {
            lines.push(format!("and {more} more (--all lists them)"));
        }
        lines
    }
}
