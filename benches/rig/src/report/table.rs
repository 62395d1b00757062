//! One scenario's measurements and verdicts, and their Markdown form.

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
    /// For each round, one value for each column.
    pub rounds: Vec<Vec<f64>>,
}

impl Row {
    pub fn new(label: &str) -> Self {
        Self {
            label: label.to_owned(),
            rounds: Vec::new(),
        }
    }

    pub fn median(&self, column: usize) -> f64 {
        let values = self.sorted(column);
        (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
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
        if column.summed {
            show(self.sum(index))
        } else if show(low) == show(high) {
            median
        } else {
            format!("{median} ({} to {})", show(low), show(high))
        }
    }
}

pub struct Target {
    pub claim: String,
    /// What was measured and whether that meets the claim, unless this run cannot tell.
    pub outcome: Option<(String, bool)>,
}

pub struct Table {
    pub title: &'static str,
    columns: Vec<Column>,
    pub rows: Vec<Row>,
    /// The row that the first column of the others is divided by.
    baseline: Option<&'static str>,
    pub targets: Vec<Target>,
}

impl Table {
    pub fn new(title: &'static str, columns: &[Column], rows: Vec<Row>) -> Self {
        Self {
            title,
            columns: columns.to_vec(),
            rows,
            baseline: None,
            targets: Vec::new(),
        }
    }

    pub fn relative_to(mut self, baseline: &'static str) -> Self {
        self.baseline = Some(baseline);
        self
    }

    /// What the first column measures.
    pub fn unit(&self) -> &'static str {
        self.columns[0].heading
    }

    pub fn row(&self, label: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.label == label)
    }

    pub fn median(&self, label: &str, column: usize) -> Option<f64> {
        Some(self.row(label)?.median(column))
    }

    /// The ratio of two rows' medians in the first column.
    pub fn ratio(&self, label: &str, baseline: &str) -> Option<f64> {
        Some(self.median(label, 0)? / self.median(baseline, 0)?)
    }

    pub fn judge(&mut self, claim: impl Into<String>, outcome: Option<(String, bool)>) {
        let claim = claim.into();
        self.targets.push(Target { claim, outcome });
    }

    pub fn markdown(&self) -> String {
        let baseline = self.baseline.filter(|label| self.row(label).is_some());
        let mut headings = vec![String::new()];
        headings.extend(self.columns.iter().map(|column| column.heading.to_owned()));
        headings.extend(baseline.map(|label| format!("Ratio to {label}")));
        let mut lines = vec![headings];
        for row in &self.rows {
            let mut cells = vec![row.label.clone()];
            let columns = self.columns.iter().enumerate();
            cells.extend(columns.map(|(index, column)| row.cell(index, *column)));
            let ratio = baseline.and_then(|baseline| self.ratio(&row.label, baseline));
            cells.extend(ratio.map(|ratio| number(ratio, 2)));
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
    fn a_table_shows_median_spread_total_failures_and_ratio() {
        let row = |label: &str, rounds: &[[f64; 2]]| Row {
            label: label.into(),
            rounds: rounds.iter().map(|round| round.to_vec()).collect(),
        };
        let rows = vec![
            row("a", &[[9000.0, 0.0], [100.0, 7.0], [3000.0, 0.0]]),
            row("b", &[[1000.0, 0.0], [2000.0, 0.0]]),
        ];
        let table = Table::new("T", &[Column::new("Rate", 0), Column::FAILED], rows);
        assert_eq!(
            table.relative_to("b").markdown(),
            "### T

|   | Rate                   | Failed, all rounds | Ratio to b |
| - | ---------------------- | ------------------ | ---------- |
| a | 3,000 (100 to 9,000)   | 7                  | 2.00       |
| b | 1,500 (1,000 to 2,000) | 0                  | 1.00       |
"
        );
    }
}
