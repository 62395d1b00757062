//! Writes Prometheus's text format.

use std::fmt::Display;

use metrics::{Key, Label};
use metrics_exporter_prometheus::{
    LabelSet,
    formatting::{write_help_line, write_metric_line, write_type_line},
};

use crate::engine::{Histogram, LATENCY_BOUNDS_MICROS};

#[derive(Default)]
pub struct Page {
    text: String,
}

/// The samples of one metric.
pub struct Family<'a> {
    text: &'a mut String,
    name: &'static str,
}

/// One of several things that have the same metrics, such as a backend, with the labels that tell it from the others.
pub struct Row<'a, T> {
    labels: Vec<(&'static str, String)>,
    pub source: &'a T,
}

impl<'a, T> Row<'a, T> {
    pub fn new(labels: &[(&'static str, &str)], source: &'a T) -> Self {
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned()));
        Self {
            labels: labels.collect(),
            source,
        }
    }

    pub fn labels(&self) -> Vec<(&'static str, &str)> {
        let labels = self.labels.iter();
        labels.map(|(key, value)| (*key, value.as_str())).collect()
    }

    pub fn labels_and<'l>(
        &'l self,
        key: &'static str,
        value: &'l str,
    ) -> Vec<(&'static str, &'l str)> {
        let mut labels = self.labels();
        labels.push((key, value));
        labels
    }
}

impl Page {
    pub fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "gauge", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "histogram", help)
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> Family<'_> {
        write_help_line(&mut self.text, name, None, None, help);
        write_type_line(&mut self.text, name, None, None, kind);
        Family {
            text: &mut self.text,
            name,
        }
    }
}

impl Family<'_> {
    /// The only sample of a metric without labels.
    pub fn set(mut self, value: impl Display) {
        self.sample(&[], value);
    }

    /// One sample for each row.
    pub fn set_each<T, V: Display>(self, rows: &[Row<T>], read: impl Fn(&T) -> V) {
        self.set_each_known(rows, |source| Some(read(source)));
    }

    /// One sample for each row that has a value.
    pub fn set_each_known<T, V: Display>(
        mut self,
        rows: &[Row<T>],
        read: impl Fn(&T) -> Option<V>,
    ) {
        for row in rows {
            if let Some(value) = read(row.source) {
                self.sample(&row.labels(), value);
            }
        }
    }

    pub fn sample(&mut self, labels: &[(&'static str, &str)], value: impl Display) {
        self.line(None, &self.label_set(labels), None, value);
    }

    pub fn buckets(&mut self, labels: &[(&'static str, &str)], histogram: &Histogram) {
        let labels = self.label_set(labels);
        let bounds = LATENCY_BOUNDS_MICROS
            .iter()
            .map(|&micros| (micros as f64 / 1e6).to_string());
        let mut count = 0;
        for (bound, in_bucket) in bounds.chain(["+Inf".into()]).zip(histogram.buckets) {
            count += in_bucket;
            self.line(Some("bucket"), &labels, Some(&bound), count);
        }
        self.line(
            Some("sum"),
            &labels,
            None,
            histogram.sum_micros as f64 / 1e6,
        );
        self.line(Some("count"), &labels, None, count);
    }

    fn label_set(&self, labels: &[(&'static str, &str)]) -> LabelSet {
        let labels: Vec<_> = labels
            .iter()
            .map(|&(key, value)| Label::new(key, value.to_owned()))
            .collect();
        LabelSet::from_key_and_global(&Key::from_parts(self.name, labels), &Default::default())
    }

    fn line(
        &mut self,
        suffix: Option<&'static str>,
        labels: &LabelSet,
        bound: Option<&str>,
        value: impl Display,
    ) {
        write_metric_line(
            self.text,
            self.name,
            suffix,
            labels,
            bound.map(|bound| ("le", bound)),
            value,
            None,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_in_seconds() {
        let mut histogram = Histogram {
            sum_micros: 9_000_201,
            ..Histogram::default()
        };
        for bucket in [1, 2, LATENCY_BOUNDS_MICROS.len()] {
            histogram.buckets[bucket] = 1;
        }
        let mut page = Page::default();
        page.histogram("h", "Help.")
            .buckets(&[("zone", "a\"b")], &histogram);
        let text = page.finish();
        for line in [
            r#"h_bucket{zone="a\"b",le="0.00005"} 0"#,
            r#"h_bucket{zone="a\"b",le="0.0001"} 1"#,
            r#"h_bucket{zone="a\"b",le="0.0002"} 2"#,
            r#"h_bucket{zone="a\"b",le="+Inf"} 3"#,
            r#"h_sum{zone="a\"b"} 9.000201"#,
            r#"h_count{zone="a\"b"} 3"#,
        ] {
            assert!(
                text.lines().any(|written| written == line),
                "no {line} in\n{text}"
            );
        }
    }
}
