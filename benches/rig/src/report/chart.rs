//! The headline tables as one SVG bar chart.

use super::table::{Table, number};

const WIDTH: f64 = 760.0;
const BARS_LEFT: f64 = 160.0;
const LONGEST_BAR: f64 = 510.0;
const LINE: f64 = 24.0;

/// One panel for each table: a bar for each row's median, with a whisker for its spread.
pub fn draw(tables: &[&Table]) -> String {
    let mut shapes = String::new();
    let mut y = 0.0;
    for table in tables {
        y += LINE * 1.5;
        let (title, unit) = (table.title, table.unit());
        shapes += &format!("<text x='12' y='{y}' font-weight='bold'>{title}. {unit}</text>\n");
        let highest = table.rows.iter().map(|row| row.spread(0).1);
        let highest = highest.fold(1.0, f64::max);
        let x = |value: f64| (BARS_LEFT + value / highest * LONGEST_BAR).round();
        for row in &table.rows {
            y += LINE;
            let (label, median, (low, high)) = (&row.label, row.median(0), row.spread(0));
            let colour = match label.as_str() {
                ours if ours.starts_with("dnsgate") => "#0969da",
                "floor" | "backend alone" => "#d1d9e0",
                _ => "#8c959f",
            };
            let (end, low, high, figure) = (x(median), x(low), x(high), number(median, 0));
            shapes += &format!(
                "<text x='{BARS_LEFT}' dx='-8' dy='4' y='{y}' text-anchor='end'>{label}</text>\
                 <path d='M{BARS_LEFT} {y}H{end}' stroke='{colour}' stroke-width='16'/>\
                 <path d='M{low} {y}H{high}' stroke='#1f2328'/>\
                 <text x='{high}' dx='8' dy='4' y='{y}'>{figure}</text>\n"
            );
        }
    }
    let height = y + LINE;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13' \
         fill='#1f2328' role='img'>\n\
         <title>Throughput of dnsgate and its peers</title>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}
