use std::{
    io::{self, Write},
    net::IpAddr,
    process::ExitCode,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use tokio::time::timeout;

use super::{
    remote::Remote,
    terminal::{BAD, PLAIN, WARNING, latency},
};
use crate::{
    admin::socket::{QueryRecord, TailBatch, TailFilter},
    config::Source,
    control::operator::parse_duration,
    engine::Outcome,
    text::{parse_name, parse_rcode, parse_type},
};

const DROP_NOTICE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct TailArgs {
    /// Only this service, in every spelling: with a tag or a datacenter, as _web._tcp, or under an alias
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_service)]
    service: Vec<ServiceName>,
    /// Only queries that took at least this long: 100ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slow: Option<Duration>,
    /// Only names that contain these whole labels: web, dc2.consul, web.service.consul
    #[arg(long, value_name = "LABELS", value_delimiter = ',', value_parser = parse_name)]
    name: Vec<Labels>,
    /// Only this address or network: 10.0.0.7, 35.199.192.0/19
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_network)]
    client: Vec<IpNet>,
    /// Only this rcode: NOERROR, NXDOMAIN, SERVFAIL, REFUSED
    #[arg(long, value_delimiter = ',', value_parser = parse_rcode)]
    rcode: Vec<u16>,
    /// Only this record type: A, AAAA, SRV
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = parse_type)]
    qtype: Vec<u16>,
    /// Stop after this many queries
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<usize>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

type ServiceName = Vec<u8>;
type Labels = Vec<Vec<u8>>;

fn parse_service(text: &str) -> Result<ServiceName, String> {
    match &parse_name(text)?[..] {
        [label] => Ok(label.to_ascii_lowercase()),
        _ => Err("give the service's own name, such as web for web.service.consul".into()),
    }
}

fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Ok(ip.to_canonical().into());
    }
    text.parse()
        .map_err(|_| "expected an address or a network, such as 10.0.0.7 or 10.0.0.0/8")
}

pub async fn execute(source: Source, args: TailArgs) -> anyhow::Result<ExitCode> {
    let filter = TailFilter {
        names: args.name,
        services: args.service,
        slow: args.slow.unwrap_or_default(),
        clients: args.client,
        types: args.qtype,
        rcodes: args.rcode,
    };
    let mut batches = args.remote.client(&source)?.tail(filter).await?;
    writeln!(io::stderr(), "watching queries; Ctrl-C stops")?;
    let mut wanted = args.count.unwrap_or(usize::MAX);
    let mut skipped = SkippedQueries::default();
    while wanted > 0 {
        // A count of skipped queries that was held back must come out even if the traffic stops.
        let batch = match timeout(DROP_NOTICE_INTERVAL, batches.next()).await {
            Ok(batch) => batch?,
            Err(_) => TailBatch::default(),
        };
        let mut lines = Vec::new();
        for query in batch.queries.iter().take(wanted) {
            if args.json {
                writeln!(lines, "{}", serde_json::to_string(query)?)?;
            } else {
                write_text(&mut lines, query)?;
            }
            wanted -= 1;
        }
        anstream::stdout().lock().write_all(&lines)?;
        skipped.report(batch.dropped)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Counts the queries that the gateway skipped, so that there is at most one notice in each interval.
#[derive(Default)]
struct SkippedQueries {
    unreported: u64,
    reported_at: Option<Instant>,
}

impl SkippedQueries {
    fn report(&mut self, more: u64) -> io::Result<()> {
        self.unreported += more;
        let is_due = self
            .reported_at
            .is_none_or(|at| at.elapsed() >= DROP_NOTICE_INTERVAL);
        if self.unreported > 0 && is_due {
            writeln!(
                io::stderr(),
                "skipped {} queries: they came faster than they could be shown",
                self.unreported
            )?;
            self.unreported = 0;
            self.reported_at = Some(Instant::now());
        }
        Ok(())
    }
}

/// What matters most comes first, to fit 80 columns.
fn write_text(out: &mut impl Write, query: &QueryRecord) -> io::Result<()> {
    let name = query.name.as_deref().unwrap_or("-");
    let qtype = query.qtype.as_deref().unwrap_or("-");
    let rcode = query.rcode.as_str();
    let style = match rcode {
        "NOERROR" if query.outcome != Outcome::Stale.as_str() => PLAIN,
        "NOERROR" | "NXDOMAIN" => WARNING,
        _ => BAD,
    };
    let (_date, time) = query.time.split_once('T').unwrap_or_default();
    let QueryRecord {
        transport, outcome, ..
    } = query;
    let client = query.client.ip();
    let took = latency(query.seconds);
    let more = if query.truncated { "+" } else { "" };
    let records = format!("{}{more}", query.answers);
    write!(
        out,
        "{style}{time} {client:15} {rcode:8} {qtype:4} {name:30} {records:>3} {took:>6} {transport} {outcome}"
    )?;
    if let Some(backend) = query.backend {
        write!(out, " via {backend}")?;
    }
    writeln!(out, "{style:#}")
}
