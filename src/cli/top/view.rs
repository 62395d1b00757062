//! Draws the screen of `top`: the verdict, the totals, two plots, the backends, and the rankings.

use std::time::Duration;

use ratatui::{
    Frame as Screen,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Color, Style, Stylize},
    symbols::Marker,
    text::{Line, Span},
    widgets::{Axis, Block, Chart, Dataset, GraphType, Row, Table},
};

use super::history::{History, POINTS, Point};
use crate::{
    admin::socket::{Ranked, Rankings},
    backend::BackendState,
    cli::{
        status::{backend_reason, backend_style, readiness, state_text},
        terminal::{BAD, GOOD, WARNING, age, latency, or_dash},
    },
    observe::status::{BackendStatus, Status, ZoneStatus},
    text::printable,
};

/// Below this height the plots give way to the tables.
const HEIGHT_FOR_PLOTS: u16 = 22;
/// Below this width the failing names go under the busiest, not beside them.
const WIDTH_FOR_THREE_RANKINGS: u16 = 120;
/// The lines that the table of backends takes for its two borders and its header.
const TABLE_MARGIN: usize = 3;

pub fn draw(screen: &mut Screen, history: &History, paused: bool) {
    let Some(frame) = &history.latest else {
        let trouble = history.trouble.as_deref();
        return screen.render_widget(trouble.unwrap_or("waiting for the gateway"), screen.area());
    };
    let height = screen.area().height;
    let backends = backends_with_zones(&frame.status).count();
    let backends_height = (backends + TABLE_MARGIN).min(usize::from(height) * 2 / 5) as u16;
    let plots_height = if height >= HEIGHT_FOR_PLOTS {
        (height / 4).min(14)
    } else {
        0
    };
    let [header, totals, plots, backends, rankings] = Layout::vertical([
        Length(1),
        Length(1),
        Length(plots_height),
        Length(backends_height),
        Fill(1),
    ])
    .areas(screen.area());

    let keys = if paused {
        " PAUSED: space resumes ".reversed()
    } else {
        " q quits, space pauses".dim()
    };
    let [verdict, help] = Layout::horizontal([Fill(1), Length(keys.width() as u16)]).areas(header);
    screen.render_widget(
        verdict_line(&frame.status, history.trouble.as_deref()),
        verdict,
    );
    screen.render_widget(keys, help);
    screen.render_widget(
        totals_line(history.points.back().copied().unwrap_or_default()),
        totals,
    );
    draw_plots(screen, plots, history);
    draw_backends(screen, backends, &frame.status, history);
    draw_rankings(screen, rankings, &frame.rankings);
}

pub fn backends_with_zones(status: &Status) -> impl Iterator<Item = (&ZoneStatus, &BackendStatus)> {
    let zones = status.zones.iter();
    zones.flat_map(|zone| zone.backends.iter().map(move |backend| (zone, backend)))
}

/// The busiest names, the failing names and the clients, each with its title.
pub fn titled_rankings(rankings: &Rankings) -> [(String, &[Ranked]); 3] {
    let unit = if rankings.sampled {
        "/s, sampled"
    } else {
        "/s"
    };
    [
        (format!("Busiest names{unit}"), &rankings.names),
        (format!("Failing names{unit}"), &rankings.failing),
        (format!("Clients{unit}"), &rankings.clients),
    ]
}

fn colour(style: anstyle::Style) -> Color {
    if style == GOOD {
        Color::Green
    } else if style == WARNING {
        Color::Yellow
    } else if style == BAD {
        Color::Red
    } else {
        Color::Reset
    }
}

fn verdict_line(status: &Status, trouble: Option<&str>) -> Line<'static> {
    let ((style, verdict), reason) = match trouble {
        Some(why) => ((BAD, "NO DATA"), why),
        None => (readiness(status), status.reason.as_str()),
    };
    Line::from(vec![
        verdict.fg(colour(style)).bold(),
        format!(": {}", printable(reason)).into(),
    ])
}

fn totals_line(now: Point) -> Line<'static> {
    let part = |label: &str, value: f64, colour: Color| {
        format!("{label} {}/s   ", rate(value)).fg(if value > 0.0 { colour } else { Color::Reset })
    };
    Line::from(vec![
        part("queries", now.rate, Color::Reset).bold(),
        part("NXDOMAIN", now.nxdomain, Color::Yellow),
        part("errors", now.errors, Color::Red),
        part("cached", now.cached, Color::Reset),
        part("last good", now.stale, Color::Yellow),
    ])
}

pub fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..0.05 => "<0.1".into(),
        ..9.95 => format!("{per_second:.1}"),
        ..9999.5 => format!("{per_second:.0}"),
        _ => format!("{:.0}k", per_second / 1e3),
    }
}

struct Plot {
    title: &'static str,
    series: [Series; 2],
    least_height: f64,
    /// Writes a value on the axis.
    unit: fn(f64) -> String,
}

struct Series {
    name: String,
    colour: Color,
    value: fn(&Point) -> Option<f64>,
}

fn draw_plots(screen: &mut Screen, area: Rect, history: &History) {
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).areas(area);
    let rates = [
        Series {
            name: "all".into(),
            colour: Color::Cyan,
            value: |point| Some(point.rate),
        },
        Series {
            name: "errors".into(),
            colour: Color::Red,
            // A second with no errors draws nothing, rather than a red line along the axis.
            value: |point| {
                if point.errors > 0.0 {
                    Some(point.errors)
                } else {
                    None
                }
            },
        },
    ];
    let plot = Plot {
        title: "Queries/s, 2 min",
        series: rates,
        least_height: 1.0,
        unit: rate,
    };
    draw_plot(screen, left, &plot, history);
    let now = history.points.back().copied().unwrap_or_default();
    let named = |name, seconds: Option<f64>| format!("{name} {}", or_dash(seconds.map(latency)));
    let latencies = [
        Series {
            name: named("p50", now.median),
            colour: Color::Green,
            value: |point| point.median,
        },
        Series {
            name: named("p99", now.p99),
            colour: Color::Magenta,
            value: |point| point.p99,
        },
    ];
    let plot = Plot {
        title: "Latency",
        series: latencies,
        least_height: 1e-4,
        unit: latency,
    };
    draw_plot(screen, right, &plot, history);
}

fn draw_plot(screen: &mut Screen, area: Rect, plot: &Plot, history: &History) {
    let Plot {
        title,
        series,
        least_height,
        unit,
    } = plot;
    let newest_first = || history.points.iter().rev().enumerate();
    let line = |series: &Series| -> Vec<_> {
        newest_first()
            .filter_map(|(ago, point)| Some((-(ago as f64), (series.value)(point)?)))
            .collect()
    };
    let lines: Vec<_> = series.iter().map(line).collect();
    let values = lines.iter().flatten().map(|&(_, value)| value);
    let top = round_up(values.fold(*least_height, f64::max));
    // A line is broken wherever a second has no value, so that nothing is drawn that did not happen.
    let datasets = series.iter().zip(&lines).flat_map(|(series, line)| {
        let runs = line.chunk_by(|newer, older| newer.0 - older.0 < 1.5);
        runs.map(|run| {
            Dataset::default()
                .marker(Marker::Braille)
                .graph_type(GraphType::Line)
                .fg(series.colour)
                .data(run)
        })
    });
    let mut heading = vec![Span::from(format!(" {title}: "))];
    heading.extend(
        series
            .iter()
            .map(|series| format!("{} ", series.name).fg(series.colour)),
    );
    let chart = Chart::new(datasets.collect())
        .block(Block::bordered().title(heading))
        .x_axis(Axis::default().bounds([1.0 - POINTS as f64, 0.0]))
        .y_axis(
            Axis::default()
                .bounds([0.0, top])
                .labels(["0".into(), unit(top)]),
        );
    screen.render_widget(chart, area);
}

/// The next of 1, 2, 5, 10, 20 and so on, so that an axis seldom changes.
fn round_up(value: f64) -> f64 {
    let decade = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|step| step * decade)
        .into_iter()
        .find(|&round| round >= value)
        .unwrap_or(10.0 * decade)
}

fn draw_backends(screen: &mut Screen, area: Rect, status: &Status, history: &History) {
    let mut backends: Vec<_> = backends_with_zones(status).collect();
    let room = usize::from(area.height).saturating_sub(TABLE_MARGIN);
    let hidden = backends.len().saturating_sub(room);
    let mut title = " Backends ".to_owned();
    if hidden > 0 {
        // The good backends go last, so that they are the ones hidden.
        backends.sort_by_key(|(_, backend)| backend.state == BackendState::Good);
        title += &format!("({hidden} more: see dnsgate status) ");
    }
    let header = [
        "ZONE", "BACKEND", "STATE", "FOR", "LATENCY", "ANS/S", "REASON",
    ]
    .map(String::from);
    let rows: Vec<_> = backends
        .into_iter()
        .map(|(zone, backend)| {
            let cells = [
                zone.name.to_string(),
                backend.report.address.to_string(),
                state_text(backend.state, backend.report.drained),
                age(Duration::from_secs(backend.seconds_in_state)),
                or_dash(backend.latency_seconds.map(latency)),
                or_dash(history.backend_rate(zone, backend).map(rate)),
                printable(&backend_reason(backend)),
            ];
            (cells, colour(backend_style(backend)))
        })
        .collect();
    let widest = |column: usize| {
        rows.iter()
            .map(|(cells, _)| cells[column].len())
            .fold(header[column].len(), usize::max)
    };
    let widths: Vec<_> = (0..header.len() - 1)
        .map(|column| Length(widest(column) as u16))
        .chain([Fill(1)])
        .collect();
    let rows = rows
        .into_iter()
        .map(|(cells, colour)| Row::new(cells).fg(colour));
    let table = Table::new(rows, widths).header(Row::new(header).style(Style::new().bold()));
    screen.render_widget(table.block(Block::bordered().title(title)), area);
}

fn draw_rankings(screen: &mut Screen, area: Rect, rankings: &Rankings) {
    let [names, clients] =
        Layout::horizontal([Fill(1), Length((area.width / 5).clamp(24, 48))]).areas(area);
    let direction = if area.width >= WIDTH_FOR_THREE_RANKINGS {
        Layout::horizontal
    } else {
        Layout::vertical
    };
    let [busiest, failing] = direction([Fill(1), Fill(1)]).areas(names);
    let areas = [busiest, failing, clients];
    for (area, (title, rows)) in areas.into_iter().zip(titled_rankings(rankings)) {
        let kind_width = rows.iter().map(|row| row.kind.len()).max().unwrap_or(0);
        let gap = if kind_width == 0 { "" } else { " " };
        let line = |row: &Ranked| {
            let Ranked { kind, text, .. } = row;
            Line::from(format!(
                "{:>5} {kind:kind_width$}{gap}{text}",
                rate(row.rate)
            ))
        };
        let list = ratatui::widgets::List::new(rows.iter().map(line));
        screen.render_widget(
            list.block(Block::bordered().title(format!(" {title} "))),
            area,
        );
    }
}
