//! One scenario's measurements and verdicts, and their Markdown form.

use std::fmt;

#[derive(Clone, Copy)]
pub struct Column {
    pub heading: &'static str,
    pub decimals: usize,
    /// Show the sum over the rounds: a median would hide a failure in one of them.
    pub summed: bool,
}

impl Column {
    pub const FAILED: Self = Self {
        summed: true,
        ..Self::new("Failed, all rounds", 0)
    };

    pub const fn new(heading: &'static str, decimals: usize) -> Self {
        Self {
            heading,
            decimals,
            summed: false,
        }
    }
}

pub struct Row {
    pub label: String,
    /// For each round, one value for each column. NaN stands for one that does not apply.
    pub rounds: Vec<Vec<f64>>,
}

impl Row {
    pub fn median(&self, column: usize) -> f64 {
        median(&self.sorted(column))
    }

    /// The lowest and the highest round.
    pub fn spread(&self, column: usize) -> (f64, f64) {
        let values = self.sorted(column);
        (values[0], values[values.len() - 1])
    }

    pub fn sum(&self, column: usize) -> f64 {
        self.sorted(column).iter().sum()
    }

    fn sorted(&self, column: usize) -> Vec<f64> {
        let mut values: Vec<f64> = self.rounds.iter().map(|round| round[column]).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn cell(&self, index: usize, column: Column) -> String {
        let show = |value| number(value, column.decimals);
        let (median, (low, high)) = (show(self.median(index)), self.spread(index));
        if low.is_nan() {
            String::new()
        } else if column.summed {
            show(self.sum(index))
        } else if show(low) == show(high) {
            median
        } else {
            format!("{median} ({} to {})", show(low), show(high))
        }
    }
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    pub fn allows(self, value: f64) -> bool {
        match self {
            Self::AtLeast(least) => value >= least,
            Self::AtMost(most) => value <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(out, "at least {least}"),
            Self::AtMost(most) => write!(out, "at most {most}"),
        }
    }
}

pub struct Target {
    pub figure: String,
    pub bound: Bound,
    pub measured: f64,
}

pub struct Table {
    pub title: String,
    columns: Vec<Column>,
    pub rows: Vec<Row>,
    pub targets: Vec<Target>,
}

impl Table {
    pub fn new(title: impl Into<String>, columns: &[Column]) -> Self {
        Self {
            title: title.into(),
            columns: columns.to_vec(),
            rows: Vec::new(),
            targets: Vec::new(),
        }
    }

    /// Adds one round's figures to the row with this label, which is made if need be.
    pub fn record(&mut self, label: impl Into<String>, figures: Vec<f64>) {
        let label = label.into();
        match self.rows.iter_mut().find(|row| row.label == label) {
            Some(row) => row.rounds.push(figures),
            None => self.rows.push(Row {
                label,
                rounds: vec![figures],
            }),
        }
    }

    pub fn row(&self, label: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.label == label)
    }

    pub fn median(&self, label: &str, column: usize) -> Option<f64> {
        Some(self.row(label)?.median(column))
    }

    /// The median of the two rows' ratios, round by round, which takes out drift that both share.
    pub fn ratio(&self, label: &str, other: &str, column: usize) -> Option<f64> {
        let pairs = self.row(label)?.rounds.iter().zip(&self.row(other)?.rounds);
        let mut ratios: Vec<f64> = pairs
            .map(|(ours, theirs)| ours[column] / theirs[column])
            .collect();
        ratios.sort_by(f64::total_cmp);
        Some(median(&ratios))
    }

    /// Adds a target, unless this run did not measure its figure.
    pub fn judge(&mut self, figure: impl Into<String>, measured: Option<f64>, bound: Bound) {
        if let Some(measured) = measured {
            self.targets.push(Target {
                figure: figure.into(),
                bound,
                measured,
            });
        }
    }

    pub fn markdown(&self) -> String {
        let mut headings = vec![String::new()];
        headings.extend(self.columns.iter().map(|column| column.heading.to_owned()));
        let mut lines = vec![headings];
        for row in &self.rows {
            let mut cells = vec![row.label.clone()];
            let columns = self.columns.iter().enumerate();
            cells.extend(columns.map(|(index, column)| row.cell(index, *column)));
            lines.push(cells);
        }
        format!("### {}\n\n{}", self.title, grid(&lines))
    }
}

/// A Markdown table whose columns also line up in a terminal. The first line is the heading.
pub fn grid(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<usize> = (0..lines[0].len()).filter_map(width).collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let mut text = String::new();
    for line in [&lines[0], &rule].into_iter().chain(&lines[1..]) {
        for (cell, &width) in line.iter().zip(&widths) {
            text += &format!("| {cell:width$} ");
        }
        text += "|\n";
    }
    text
}

/// `value` with commas between its thousands.
pub fn number(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let mut at = text.find('.').unwrap_or(text.len());
    while at > 3 + usize::from(value < 0.0) {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_shows_median_spread_and_total_failures_and_compares_round_by_round() {
        let mut table = Table::new("T", &[Column::new("Rate", 0), Column::FAILED]);
        for (a, failed, b) in [
            (9000.0, 0.0, 3000.0),
            (100.0, 7.0, 25.0),
            (3000.0, 0.0, 4000.0),
        ] {
            table.record("a", vec![a, failed]);
            table.record("b", vec![b, 0.0]);
        }
        assert_eq!(
            table.markdown(),
            "### T

|   | Rate                 | Failed, all rounds |
| - | -------------------- | ------------------ |
| a | 3,000 (100 to 9,000) | 7                  |
| b | 3,000 (25 to 4,000)  | 0                  |
"
        );
        assert_eq!(table.ratio("a", "b", 0), Some(3.0));
    }
}
