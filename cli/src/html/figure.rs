//! Figures, each marked with its place in the report's JSON.

use maud::{Markup, html};

/// A JSON pointer.
pub struct At(String);

impl At {
    pub fn root() -> Self {
        Self(String::new())
    }

    pub fn field(&self, name: impl std::fmt::Display) -> Self {
        Self(format!("{}/{name}", self.0))
    }

    pub fn item(list: &str, index: usize) -> Self {
        Self::root().field(list).field(index)
    }

    pub fn cell(&self, field: &str, value: Option<f64>, show: fn(f64) -> String) -> Markup {
        html! { td data-json=(self.field(field).0) { (value.map_or_else(|| "–".to_owned(), show)) } }
    }
}

/// A column of figures. It is left out if no row has one.
pub struct Column<T> {
    pub title: &'static str,
    pub field: &'static str,
    pub value: fn(&T) -> Option<f64>,
    pub show: fn(f64) -> String,
}

pub fn column<T>(
    title: &'static str,
    field: &'static str,
    show: fn(f64) -> String,
    value: fn(&T) -> Option<f64>,
) -> Column<T> {
    Column { title, field, value, show }
}

/// `lead` has the titles of the cells that `describe` gives, which come before the figures.
pub fn table<T>(
    list: &str,
    rows: &[(usize, &T)],
    lead: &[&str],
    describe: impl Fn(&T) -> Markup,
    columns: Vec<Column<T>>,
) -> Markup {
    let columns: Vec<_> =
        columns.into_iter().filter(|it| rows.iter().any(|(_, row)| (it.value)(row).is_some())).collect();
    html! {
        div.scroll { table {
            thead { tr {
                @for title in lead { th.text scope="col" { (title) } }
                @for column in &columns { th scope="col" { (column.title) } }
            } }
            tbody { @for &(index, row) in rows { tr {
                (describe(row))
                @for column in &columns { (At::item(list, index).cell(column.field, (column.value)(row), column.show)) }
            } } }
        } }
    }
}

pub fn fraction(value: f64) -> String {
    format!("{value:.2}")
}

/// With its thousands set apart.
pub fn count(value: f64) -> String {
    let digits = format!("{value:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn real(count: Option<u64>) -> Option<f64> {
    count.map(|count| count as f64)
}
