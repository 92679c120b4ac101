//! The series of one scrape. An unknown figure has no series.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use gputally_api::fields::{Field, Metric};
use gputally_api::text::spelled_out;
use heck::ToSnakeCase;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// The most characters in a label's value, before they are escaped.
const MAX_LABEL_CHARS: usize = 160;

type Labels = Vec<(Cow<'static, str>, String)>;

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
    /// The same subject with one more label. An empty value is left out, since Prometheus takes it for no label.
    pub fn with(&mut self, name: &'static str, value: impl AsRef<str>) -> Subject<'_> {
        self.with_all([(name, value)])
    }

    /// As [`Self::with`], for any number of labels.
    pub fn with_all(
        &mut self,
        labels: impl IntoIterator<Item = (impl Into<Cow<'static, str>>, impl AsRef<str>)>,
    ) -> Subject<'_> {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), printable(value.as_ref())));
        let labels = labels.filter(|(_, value)| !value.is_empty());
        Subject { labels: self.labels.iter().cloned().chain(labels).collect(), page: self.page }
    }

    /// Adds a series for each field that has a metric and a value.
    pub fn put_fields<T>(&mut self, fields: &[Field<T>], message: &T) {
        for field in fields {
            if let Some(Metric { name, help, label }) = field.metric
                && let Some(value) = field.value(message)
            {
                self.with_all(label).put(name, help, value);
            }
        }
    }

    /// Adds one series. A name that ends in `_total` is a counter, and any other a gauge.
    pub fn put(&mut self, name: &'static str, help: &'static str, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            let family = self.page.0.entry(name).or_insert(Family { help, series: BTreeMap::new() });
            family.series.entry(self.labels.clone()).or_insert(value);
        }
    }

    /// Adds a series for each value of one of the API's enums, but for the zero, which is never sent.
    pub fn put_each<T: TryFrom<i32> + fmt::Debug, V: Into<Option<f64>>>(
        &mut self,
        name: &'static str,
        label: &'static str,
        help: &'static str,
        value: impl Fn(T) -> V,
    ) {
        for choice in (1..).map_while(|number| T::try_from(number).ok()) {
            self.with(label, word(&choice)).put(name, help, value(choice));
        }
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (&name, Family { help, series }) in &self.0 {
            let counter = name.strip_suffix("_total");
            let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let help = help.trim_end_matches('.').to_owned() + ".";
            let mut family = encoder.encode_descriptor(counter.unwrap_or(name), &help, None, kind)?;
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

/// Labels end up on terminals and in alerts, so whatever does not print is spelled out. The encoder escapes quotes.
fn printable(text: &str) -> String {
    text.chars().take(MAX_LABEL_CHARS).flat_map(spelled_out).collect()
}

/// A value of one of the API's enums as a label: "power_cap" for `THROTTLE_REASON_POWER_CAP`.
pub fn word(value: impl fmt::Debug) -> String {
    format!("{value:?}").to_snake_case()
}

pub fn flag(on: bool) -> f64 {
    u8::from(on).into()
}
