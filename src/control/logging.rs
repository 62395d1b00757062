//! Log lines on standard error: for a terminal, for the journal, or as JSON.

use std::{
    fmt,
    io::{self, IsTerminal, Write},
    os::unix::fs::MetadataExt,
    sync::OnceLock,
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    Registry,
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    reload,
    util::SubscriberInitExt,
};

use crate::{
    config::{LogConfig, LogFormat, LogLevel},
    host::stderr::{self, QueuedStderr},
};

/// The target of the lines that say who changed what. No level hides them.
pub const AUDIT: &str = concat!(env!("CARGO_CRATE_NAME"), "::audit");

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

pub fn init(config: &LogConfig) {
    let (filter, handle) = reload::Layer::new(filter(config.level));
    if FILTER.set(handle).is_err() {
        return;
    }
    let registry = tracing_subscriber::registry().with(filter);
    let layer = tracing_subscriber::fmt::layer().with_writer(|| QueuedStderr);
    let layer = layer.log_internal_errors(false).with_target(false);
    // Fails only if logging is already set up.
    let _ = match config.format {
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).try_init(),
        LogFormat::Text if writes_to_journal() => registry
            .with(layer.with_ansi(false).event_format(Journal))
            .try_init(),
        LogFormat::Text => registry
            .with(layer.with_ansi(io::stderr().is_terminal()))
            .try_init(),
    };
    // The standard hook would wait for a reader that has stopped, and the process would hang instead of ending.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        stderr::flush();
    }));
}

/// Changes the level of the running process. It does nothing before [`init`].
pub fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        // Fails only if another subscriber was set up first.
        let _ = handle.reload(filter(level));
    }
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Libraries log for each request, which a client could turn into a flood.
    Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target(AUDIT, Level::INFO)
}

/// Says why the process cannot start, at a priority that `journalctl -p err` shows.
pub fn fatal(error: &anyhow::Error) {
    let priority = if writes_to_journal() { "<3>" } else { "" };
    let text: String = format!("error: {error:#}")
        .lines()
        .map(|line| format!("{priority}{line}\n"))
        .collect();
    // There is nowhere else to say it.
    let _ = QueuedStderr.write_all(text.as_bytes());
}

/// `JOURNAL_STREAM` is inherited by children whose output goes elsewhere, so it is compared with the real stream.
fn writes_to_journal() -> bool {
    let (Ok(stream), Ok(journal)) = (
        std::fs::metadata("/proc/self/fd/2"),
        std::env::var("JOURNAL_STREAM"),
    ) else {
        return false;
    };
    journal == format!("{}:{}", stream.dev(), stream.ino())
}

/// The journal adds the time itself, and takes the priority from a prefix.
struct Journal;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Journal
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        text.lines()
            .try_for_each(|line| writeln!(writer, "<{priority}>{line}"))
    }
}
