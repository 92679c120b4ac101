//! Tables of figures. Each cell is marked with its place in the report's JSON.

use gputally_api::fields::{Field, Unit};
use itertools::Itertools;
use maud::{Markup, html};

use crate::view::text::figure;

/// A cell for a field of the message at the JSON pointer `at`.
pub fn cell<T>(at: &str, field: &Field<T>, message: &T) -> Markup {
    let text = match (field.value(message), field.unit) {
        (None, _) => "–".to_owned(),
        (Some(count), Unit::Count) => with_commas(&figure(Unit::Count, count)),
        (value, unit) => figure(unit, value),
    };
    html! { td data-json=[(!field.path.is_empty()).then(|| format!("{at}{}", field.path))] { (text) } }
}

/// A table of rows of the job's `list`, each with its index there, or `None` without rows.
/// `describe` gives the cells before the figures, and `titles` are their titles.
pub fn table<'a, T: 'a>(
    list: &str,
    rows: impl Iterator<Item = (usize, &'a T)> + Clone,
    titles: &[&str],
    describe: impl Fn(usize, &T) -> Markup,
    groups: &[&[Field<T>]],
) -> Option<Markup> {
    rows.clone().next()?;
    let is_shown = |field: &&Field<T>| field.is_shown(rows.clone().map(|(_, row)| field.value(row)));
    let fields: Vec<_> = groups.iter().copied().flatten().filter(is_shown).collect();
    Some(html! {
        div.scroll { table {
            thead { tr {
                @for title in titles { th.text scope="col" { (title) } }
                @for field in &fields { th scope="col" title=(field.meaning) { (field.short_title) } }
            } }
            tbody { @for (index, row) in rows { tr {
                (describe(index, row))
                @for field in &fields { (cell(&format!("/{list}/{index}"), field, row)) }
            } } }
        } }
    })
}

fn with_commas(digits: &str) -> String {
    digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}
