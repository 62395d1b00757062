use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, IsTerminal, Write},
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    path::{Path, PathBuf},
    pin::pin,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use tokio::{signal::ctrl_c, time::interval};

use super::{
    remote::Remote,
    terminal::{BAD, BOLD, GOOD, PLAIN, Table, WARNING, age, write_json},
};
use crate::{
    compare::{
        Agreed, Asker, CompareReport, DifferenceGroup, NameAndType, address_list, questions,
        settle_all,
    },
    config::Source,
    text::{counted, type_text},
};

const DIFFERENT: u8 = 1;
const FAILED: u8 = 2;
/// How many of a group's questions the text lists after the examples. JSON has them all.
const LISTED_QUESTIONS: usize = 12;

#[derive(Debug, clap::Args)]
pub struct CompareArgs {
    /// Two or more DNS servers, such as 10.0.0.5 or 127.0.0.1:5353
    #[arg(value_name = "ADDRESS", required = true, num_args = 1.., value_parser = parse_server)]
    servers: Vec<SocketAddr>,
    /// A file of "NAME [TYPE]" lines, or a query log; - for standard input [default: the running gateway's stored
    /// questions]
    #[arg(long, value_name = "FILE")]
    names: Option<PathBuf>,
    /// Questions a second. Each is three queries to every server: plain, with EDNS, and over TCP
    // A closed connection keeps its port for a minute, and Linux has 28,000 for each server.
    #[arg(long, value_name = "N", default_value = "400")]
    rate: NonZeroU32,
    /// Print JSON, with every question that differs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

fn parse_server(text: &str) -> Result<SocketAddr, &'static str> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Ok((ip, 53).into());
    }
    text.parse().map_err(|_| {
        "expected an IP address and perhaps a port, such as 10.0.0.5, 127.0.0.1:5353 or [::1]:5353"
    })
}

/// As with `diff`, the exit status tells a difference from an error.
pub async fn execute(source: Source, args: CompareArgs) -> anyhow::Result<ExitCode> {
    match compare(source, args).await {
        Ok(code) => Ok(code),
        Err(error) => {
            eprintln!("error: {error:#}");
            Ok(FAILED.into())
        }
    }
}

async fn compare(source: Source, args: CompareArgs) -> anyhow::Result<ExitCode> {
    ensure!(
        args.servers.len() > 1,
        "name two or more servers to compare"
    );
    let questions = match &args.names {
        Some(path) => listed_questions(path).with_context(|| path.display().to_string())?,
        None => stored_questions(&source, &args.remote).await.context(
            "no --names FILE was given, and the gateway's stored questions cannot stand in",
        )?,
    };
    let asker = Asker::new(&args.servers, args.rate);
    let comparison = ask_all(&asker, &args.servers, &questions).await?;

    let out = &mut anstream::stdout().lock();
    let written = if args.json {
        write_json(out, &comparison)
    } else {
        write_text(out, &comparison)
    };
    // A reader such as `head` must not change the verdict.
    if let Err(error) = written
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error.into());
    }
    let CompareReport {
        compared,
        questions,
        differed,
        ..
    } = comparison;
    ensure!(
        compared == questions,
        "interrupted after {compared} of {questions} questions"
    );
    Ok(if differed == 0 {
        ExitCode::SUCCESS
    } else {
        DIFFERENT.into()
    })
}

fn listed_questions(path: &Path) -> anyhow::Result<BTreeSet<NameAndType>> {
    let questions = if path == Path::new("-") {
        questions::read(io::stdin().lock())?
    } else {
        questions::read(BufReader::new(File::open(path)?))?
    };
    ensure!(!questions.is_empty(), "the file lists no name");
    Ok(questions)
}

async fn stored_questions(
    source: &Source,
    remote: &Remote,
) -> anyhow::Result<BTreeSet<NameAndType>> {
    let mut questions = BTreeSet::new();
    let client = remote.client(source)?;
    client
        .list_cache(".".into(), |answer| {
            questions.extend(NameAndType::parse(&answer.name, &answer.qtype))
        })
        .await?;
    ensure!(
        !questions.is_empty(),
        "the gateway has stored no answer yet"
    );
    Ok(questions)
}

/// Ctrl-C ends the comparison early, with what it has found.
async fn ask_all<'a>(
    asker: &'a Asker,
    servers: &'a [SocketAddr],
    questions: &'a BTreeSet<NameAndType>,
) -> anyhow::Result<CompareReport<'a>> {
    let mut comparison = CompareReport::new(servers, questions.len());
    let mut settled = pin!(settle_all(asker, questions));
    let mut interrupt = pin!(ctrl_c());
    let progress = ProgressLine::new();
    let mut ticks = interval(progress.period());
    loop {
        tokio::select! {
            next = settled.next() => match next {
                Some(settled) => comparison.add(settled?),
                None => return Ok(comparison),
            },
            _ = ticks.tick() => progress.show(&comparison),
            Ok(()) = &mut interrupt => return Ok(comparison),
        }
    }
}

/// Progress on standard error: one line that is redrawn on a terminal, and a line now and then in a log.
struct ProgressLine {
    on_terminal: bool,
    started: Instant,
}

impl ProgressLine {
    const ERASE: &str = "\r\x1b[K";

    fn new() -> Self {
        Self {
            on_terminal: io::stderr().is_terminal(),
            started: Instant::now(),
        }
    }

    fn period(&self) -> Duration {
        Duration::from_millis(if self.on_terminal { 200 } else { 5000 })
    }

    fn show(&self, comparison: &CompareReport) {
        let CompareReport {
            compared,
            questions,
            differed,
            ..
        } = *comparison;
        let mut line = format!("compared {compared} of {questions}, {differed} different");
        if compared > 0 {
            let left = self
                .started
                .elapsed()
                .mul_f64((questions - compared) as f64 / compared as f64);
            line += &format!(", about {} left", age(left));
        }
        let _ = if self.on_terminal {
            write!(io::stderr(), "{}{line}", Self::ERASE)
        } else {
            writeln!(io::stderr(), "{line}")
        };
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.on_terminal {
            let _ = write!(io::stderr(), "{}", Self::ERASE);
        }
    }
}

fn write_text(out: &mut impl Write, comparison: &CompareReport) -> io::Result<()> {
    for group in &comparison.differences {
        write_group(out, group)?;
        writeln!(out)?;
    }
    let servers = address_list(comparison.servers);
    let compared = counted(comparison.compared, "question");
    match comparison.differed {
        0 => writeln!(out, "{GOOD}{servers} agree on {compared}{GOOD:#}")?,
        differed => writeln!(
            out,
            "{BAD}{servers} differ on {differed} of {compared}{BAD:#}"
        )?,
    }
    write_caveats(out, &comparison.agreed)
}

/// Notes on agreement that proves little, as when every server fails alike.
fn write_caveats(out: &mut impl Write, agreed: &Agreed) -> io::Result<()> {
    let mut caveats = Table::default();
    if agreed.total > 0 && agreed.with_records == 0 {
        caveats.row(
            WARNING,
            [
                "note:",
                "none of the questions on which they agree has records",
            ],
        );
    }
    for (count, what) in [
        (agreed.on_an_error, "failed alike on every server"),
        (
            agreed.on_a_last_good_answer,
            "agreed, but with a last good answer: see `dnsgate status`",
        ),
        (
            agreed.when_asked_again,
            "differed at first, and agreed when asked again",
        ),
    ] {
        if count > 0 {
            caveats.row(
                PLAIN,
                ["note:", &format!("{} {what}", counted(count, "question"))],
            );
        }
    }
    caveats.write(out)
}

fn write_group(out: &mut impl Write, group: &DifferenceGroup) -> io::Result<()> {
    let count = counted(group.questions.len(), "question");
    writeln!(out, "{BOLD}{count}: {}{BOLD:#}", group.summary)?;
    write_paragraph(out, group.explanation)?;

    let mut table = Table::default();
    table.row(BOLD, ["", "QUESTION", "SERVER", "PLAIN", "EDNS", "TCP", ""]);
    for example in &group.examples {
        let mut question = question_text(example.question);
        for replies in &example.replies {
            let style = if group.servers.contains(&replies.server) {
                WARNING
            } else {
                PLAIN
            };
            let server = replies.server.to_string();
            let details = replies.details.join(", ");
            table.row(
                style,
                [
                    "",
                    &question,
                    &server,
                    &replies.plain,
                    &replies.edns,
                    &replies.tcp,
                    &details,
                ],
            );
            question.clear();
        }
    }
    table.write(out)?;

    let others = &group.questions[group.examples.len()..];
    if others.is_empty() {
        return Ok(());
    }
    let mut listed: Vec<_> = others
        .iter()
        .take(LISTED_QUESTIONS)
        .map(|question| question_text(question))
        .collect();
    if others.len() > LISTED_QUESTIONS {
        listed.push(format!(
            "and {} more (--json lists them)",
            others.len() - LISTED_QUESTIONS
        ));
    }
    write_paragraph(out, &format!("also {}", listed.join(", ")))
}

fn write_paragraph(out: &mut impl Write, text: &str) -> io::Result<()> {
    let mut paragraph = Table::default();
    paragraph.row(PLAIN, ["", text]);
    paragraph.write(out)
}

fn question_text(question: &NameAndType) -> String {
    format!("{} {}", question.name, type_text(question.qtype))
}
