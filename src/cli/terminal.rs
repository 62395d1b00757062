//! Text for people: tables, colours and units. `anstream` drops the colours unless they go to a terminal.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, SystemTime},
};

use anstyle::{AnsiColor, Style};
use comfy_table::{ColumnConstraint, ContentArrangement, presets};
use serde::Serialize;

use crate::{control::operator::Receipt, text::printable};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// Fills a first column, which is cut off again before printing. The mark tells the first line of a row from the lines
/// that the row wraps onto, so that each line gets its row's style.
const ROW_MARK: &str = "|";
const COLUMN_GAP: u16 = 2;
/// With less room than this for the last column, the terminal's own wrapping reads better.
const NARROWEST_WRAP: usize = 20;

/// Aligned rows, each in one style. On a terminal the last column wraps; elsewhere a row is one line.
#[derive(Default)]
pub struct Table {
    cells: comfy_table::Table,
    styles: Vec<Style>,
}

impl Table {
    /// Cells are made [`printable`] here, so that no caller can forget.
    pub fn row<T: AsRef<str>>(&mut self, style: Style, cells: impl IntoIterator<Item = T>) {
        let cells = cells.into_iter().map(|cell| printable(cell.as_ref()));
        self.cells
            .add_row(std::iter::once(ROW_MARK.to_owned()).chain(cells));
        self.styles.push(style);
    }

    pub fn write(mut self, out: &mut impl Write) -> io::Result<()> {
        self.lay_out();
        let mut styles = self.styles.into_iter();
        let mut style = PLAIN;
        for line in self.cells.lines() {
            let (mark, text) = line.split_at_checked(ROW_MARK.len()).unwrap_or_default();
            if mark == ROW_MARK {
                style = styles.next().unwrap_or(PLAIN);
            }
            writeln!(out, "{style}{}{style:#}", text.trim_end())?;
        }
        Ok(())
    }

    /// Gives each column but the last its full width. The last column gets the rest of the terminal.
    fn lay_out(&mut self) {
        self.cells.load_style(presets::NOTHING);
        let columns = self.cells.column_count();
        for column in self.cells.column_iter_mut() {
            let is_inner = (1..columns - 1).contains(&column.index);
            column.set_padding((0, if is_inner { COLUMN_GAP } else { 0 }));
            if column.index + 1 < columns {
                column.set_constraint(ColumnConstraint::ContentWidth);
            }
        }
        let widths = self.cells.column_max_content_widths();
        let fixed: usize = widths
            .iter()
            .rev()
            .skip(1)
            .map(|&width| usize::from(width) + usize::from(COLUMN_GAP))
            .sum();
        if let Some(width) = terminal_width()
            && usize::from(width) >= fixed + NARROWEST_WRAP
        {
            self.cells
                .set_content_arrangement(ContentArrangement::Dynamic)
                .set_width(width);
        }
    }
}

fn terminal_width() -> Option<u16> {
    if !io::stdout().is_terminal() {
        return None;
    }
    let (columns, _) = ratatui::crossterm::terminal::size().ok()?;
    Some(columns)
}

pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", serde_json::to_string_pretty(value)?)
}

pub fn write_receipt(Receipt { done, warnings }: &Receipt) -> io::Result<()> {
    for line in done {
        writeln!(io::stdout(), "{}", printable(line))?;
    }
    for line in warnings {
        writeln!(io::stderr(), "warning: {}", printable(line))?;
    }
    Ok(())
}

pub fn latency(seconds: f64) -> String {
    match seconds * 1e3 {
        millis if millis < 0.9995 => format!("{:.0} us", millis * 1e3),
        millis if millis < 9.95 => format!("{millis:.1} ms"),
        millis if millis < 999.5 => format!("{millis:.0} ms"),
        _ => format!("{seconds:.1} s"),
    }
}

/// The two largest units, such as "3h 12m".
pub fn age(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// The [`age`] for a report's number of seconds. A number that is no duration counts as zero.
pub fn age_from_seconds(seconds: f64) -> String {
    age(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn time_left(end: SystemTime) -> String {
    age(end.duration_since(SystemTime::now()).unwrap_or_default())
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}
