//! The series of one scrape. A figure that is unknown makes none.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// The most characters in a label's value, before they are escaped.
const LONGEST_LABEL: usize = 160;

type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Default)]
pub struct Page(BTreeMap<&'static str, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    series: BTreeMap<Labels, f64>,
}

/// Adds series that have some labels in common.
pub struct Subject<'a> {
    page: &'a mut Page,
    labels: Labels,
}

impl Page {
    /// The node, whose series have no labels in common.
    pub fn node(&mut self) -> Subject<'_> {
        Subject { page: self, labels: Vec::new() }
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        // Writing to a string does not fail.
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }
}

impl Subject<'_> {
    /// The same with one more label. An empty one is left out, since Prometheus takes it for none.
    pub fn with(&mut self, name: &'static str, value: impl AsRef<str>) -> Subject<'_> {
        let label = Some((name, printable(value.as_ref()))).filter(|(_, value)| !value.is_empty());
        Subject { labels: self.labels.iter().cloned().chain(label).collect(), page: self.page }
    }

    /// A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn put(&mut self, name: &'static str, help: &'static str, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            let family = self.page.0.entry(name).or_insert(Family { help, series: BTreeMap::new() });
            family.series.entry(self.labels.clone()).or_insert(value);
        }
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (&name, Family { help, series }) in &self.0 {
            let counter = name.strip_suffix("_total");
            let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(counter.unwrap_or(name), help, None, kind)?;
            for (labels, value) in series {
                let write = |encoder: &mut MetricEncoder| match counter {
                    Some(_) => encoder.encode_counter::<NoLabelSet, _, f64>(value, None),
                    None => encoder.encode_gauge(value),
                };
                if labels.is_empty() {
                    write(&mut family)?;
                } else {
                    write(&mut family.encode_family(labels)?)?;
                }
            }
        }
        Ok(())
    }
}

/// Labels end up on terminals and in alerts, so whatever does not print is spelled out.
fn printable(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars().take(LONGEST_LABEL) {
        match letter {
            // The encoder escapes these as the format asks.
            '"' | '\'' | '\\' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown
}

/// The values of one of the API's enums, less the one that is never sent.
pub fn all<T: TryFrom<i32>>() -> impl Iterator<Item = T> {
    (1..).map_while(|number| T::try_from(number).ok())
}

/// An enum value's name as a label: "power_cap" for `THROTTLE_REASON_POWER_CAP`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase()
}

pub fn flag(on: bool) -> f64 {
    u8::from(on).into()
}

pub fn epoch_seconds(time: Option<pbjson_types::Timestamp>) -> Option<f64> {
    time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9)
}
