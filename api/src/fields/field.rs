//! What the catalogue says about one figure, and the macro that declares a group of figures.

use gputally_proto::v1::{Reading, ReadingStatus};

/// One figure of a message of type `T`.
pub struct Field<T> {
    /// What people call the figure.
    pub title: &'static str,
    /// The title for a narrow column. Most fields have just one title.
    pub short_title: &'static str,
    /// The value's unit.
    pub unit: Unit,
    /// A caption in plain words, without a full stop.
    pub meaning: &'static str,
    /// A JSON pointer into `T`. Empty for a figure that is derived from others.
    pub path: &'static str,
    /// The figure's series in `/metrics`, if it has one.
    pub metric: Option<Metric>,
    /// When a report has a place for the figure.
    pub shown: Shown,
    /// How deep an efficiency is in the tree. Each is a factor of the last one before it that is less deep.
    pub depth: usize,
    pub(super) get: fn(&T) -> Option<Value<'_>>,
}

/// The unit of a figure.
#[allow(missing_docs, reason = "the names are the units")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
    /// A fraction from 0 to 1.
    Ratio,
    Joules,
    Watts,
    Celsius,
    Hertz,
}

/// A Prometheus metric. A name that ends in `_total` is a counter, and any other a gauge.
#[derive(Clone, Copy)]
pub struct Metric {
    /// The metric's name.
    pub name: &'static str,
    /// The metric's help text.
    pub help: &'static str,
    /// The label that selects the field, as name and value, where several fields share the metric.
    pub label: Option<(&'static str, &'static str)>,
}

/// When a figure gets a column or a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    /// Even if no row has a value, so that the reader sees that it is unknown.
    Always,
    /// If some row has a value.
    IfKnown,
    /// If some row's value is above zero.
    IfPositive,
}

impl<T> Field<T> {
    /// The figure, or `None` if it is unknown, stale or does not apply.
    pub fn value(&self, message: &T) -> Option<f64> {
        match (self.get)(message)? {
            Value::Number(number) => Some(number),
            Value::Reading(reading) => current(reading),
        }
    }

    /// The driver's reading behind the figure, whose status says why a value is missing.
    pub fn reading<'a>(&self, message: &'a T) -> Option<&'a Reading> {
        let Value::Reading(reading) = (self.get)(message)? else { return None };
        Some(reading)
    }

    /// The sum over the messages that have the figure; for a ratio, the mean.
    pub fn total(&self, messages: &[T]) -> Option<f64> {
        let values = || messages.iter().filter_map(|message| self.value(message));
        let sum = values().reduce(|sum, value| sum + value)?;
        Some(if self.unit == Unit::Ratio { sum / values().count() as f64 } else { sum })
    }

    /// Whether a column with these values is worth its place.
    pub fn is_shown(&self, values: impl IntoIterator<Item = Option<f64>>) -> bool {
        self.shown == Shown::Always
            || values.into_iter().flatten().any(|value| self.shown == Shown::IfKnown || value > 0.0)
    }

    /// The same field with another rule for when it is shown.
    pub const fn shown(self, shown: Shown) -> Self {
        Self { shown, ..self }
    }

    pub(super) const fn short(self, short_title: &'static str) -> Self {
        Self { short_title, ..self }
    }

    pub(super) const fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Gives the field a metric of its own.
    pub(super) const fn metric(self, name: &'static str) -> Self {
        Self { metric: Some(Metric { name, help: self.meaning, label: None }), ..self }
    }

    /// Makes the field the series of a shared metric in which that metric's label has `value`.
    pub(super) const fn series(self, (name, label, help): SharedMetric, value: &'static str) -> Self {
        Self { metric: Some(Metric { name, help, label: Some((label, value)) }), ..self }
    }
}

/// A metric with a series for each of several fields: its name, the label that tells them apart, and its help text.
pub(super) type SharedMetric = (&'static str, &'static str, &'static str);

/// A reading's value, unless it is stale: an old value must not pass for a new one.
pub fn current(reading: &Reading) -> Option<f64> {
    reading.value.filter(|_| reading.status() == ReadingStatus::Ok)
}

/// A time of day as seconds since 1970.
pub fn epoch_seconds(time: Option<pbjson_types::Timestamp>) -> Option<f64> {
    time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9)
}

pub(super) enum Value<'a> {
    Number(f64),
    Reading(&'a Reading),
}

/// Lets a getter name a message's field whatever its type is.
pub(super) trait IntoValue<'a> {
    fn into_value(self) -> Option<Value<'a>>;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl<'a> IntoValue<'a> for $number {
            fn into_value(self) -> Option<Value<'a>> {
                Some(Value::Number(self as f64))
            }
        }
    )*};
}
numbers!(f64, u64, u32, usize);

impl<'a, T: IntoValue<'a>> IntoValue<'a> for Option<T> {
    fn into_value(self) -> Option<Value<'a>> {
        self?.into_value()
    }
}

impl<'a> IntoValue<'a> for &'a Option<Reading> {
    fn into_value(self) -> Option<Value<'a>> {
        self.as_ref().map(Value::Reading)
    }
}

/// Declares a group of fields, and a constant for each. An entry is
/// `NAME: title, unit, JSON path, getter, meaning`, then any of `short`, `shown`, `depth`, `metric` and `series`.
macro_rules! fields {
    ($(#[$doc:meta])* $group:ident: $message:ty = |$it:ident| $(
        $name:ident: $title:literal, $unit:ident, $path:literal, $value:expr, $meaning:literal
        $(, $option:ident $arguments:tt)*;
    )*) => {
        $(#[$doc])*
        pub const $group: &[$crate::fields::field::Field<$message>] =
            &[$(fields!(@one $message, $it, $title, $unit, $path, $value, $meaning)$(.$option $arguments)*),*];
        $(
            #[doc = $meaning]
            pub const $name: $crate::fields::field::Field<$message> =
                fields!(@one $message, $it, $title, $unit, $path, $value, $meaning)$(.$option $arguments)*;
        )*
    };
    (@one $message:ty, $it:ident, $title:literal, $unit:ident, $path:literal, $value:expr, $meaning:literal) => {
        $crate::fields::field::Field::<$message> {
            title: $title,
            short_title: $title,
            unit: $crate::fields::field::Unit::$unit,
            meaning: $meaning,
            path: $path,
            metric: None,
            depth: 0,
            shown: $crate::fields::field::Shown::IfKnown,
            get: |$it| $crate::fields::field::IntoValue::into_value($value),
        }
    };
}
pub(super) use fields;
