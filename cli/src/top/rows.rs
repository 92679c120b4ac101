//! A table that can be sorted, filtered and scrolled, and keeps its selection while its rows change.

use std::cmp::Ordering;

use gputally_api::fields::Field;
use gputally_api::text::shortened;
use itertools::Itertools;
use ratatui::prelude::*;
use unicode_width::UnicodeWidthStr;

use crate::view::text::{ABSENT, escaped, figure};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// As wide as its text, up to this many columns.
    Text(usize),
    /// Text that is never cut: the GPUs' short names.
    Name,
    /// Set right, and sorted with the largest first.
    Figure,
    /// A figure that is sorted with the smallest first.
    Ordinal,
    /// Takes the room that is left, and at least this much.
    Rest(usize),
}

pub struct Column {
    pub title: &'static str,
    pub kind: Kind,
    /// The column is left out of a narrower table.
    pub min_table_width: u16,
}

pub const fn column(title: &'static str, kind: Kind, min_table_width: u16) -> Column {
    Column { title, kind, min_table_width }
}

/// Draws a cell's lines, given its width and its height.
type Painter<'a> = Box<dyn Fn(usize, usize) -> Vec<Line<'static>> + 'a>;

#[derive(Default)]
pub struct Cell<'a> {
    text: String,
    /// The sort key. Cells without one sort by their text.
    value: Option<f64>,
    style: Style,
    painter: Option<Painter<'a>>,
}

impl<'a> Cell<'a> {
    pub fn text(text: &str) -> Self {
        Self { text: escaped(text), ..Self::default() }
    }

    pub fn figure(value: Option<f64>, show: impl FnOnce(f64) -> String) -> Self {
        Self { text: value.map_or_else(|| ABSENT.to_owned(), show), value, ..Self::default() }
    }

    pub fn field<T>(field: &Field<T>, message: &T) -> Self {
        Self::figure(field.value(message), |value| figure(field.unit, value))
    }

    pub fn painted(painter: impl Fn(usize, usize) -> Vec<Line<'static>> + 'a) -> Self {
        Self { painter: Some(Box::new(painter)), ..Self::default() }
    }

    pub fn sorted_by(self, value: Option<f64>) -> Self {
        Self { value, ..self }
    }

    pub fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }
}

pub struct Row<'a> {
    pub key: String,
    /// More words that the filter finds the row by, besides its cells.
    pub tags: String,
    pub cells: Vec<Cell<'a>>,
}

#[derive(Default)]
pub struct List {
    pub filter: String,
    /// An index into the table's columns.
    sorted_by: usize,
    is_reversed: bool,
    /// This field and those below are updated at each drawing.
    sortable: Vec<usize>,
    keys: Vec<String>,
    cursor: usize,
    /// Whether the cursor follows its row. Until the user moves it, the cursor stays on the first line.
    follows_row: bool,
    offset: usize,
    page: usize,
}

impl List {
    pub fn selected(&self) -> Option<&str> {
        self.keys.get(self.cursor).map(String::as_str)
    }

    pub fn step(&mut self, by: isize) {
        self.cursor = self.cursor.saturating_add_signed(by).min(self.keys.len().saturating_sub(1));
        self.follows_row = true;
    }

    pub fn turn_page(&mut self, by: isize) {
        self.step(by * self.page.cast_signed());
    }

    pub fn sort_by_next(&mut self, by: isize) {
        let at = self.sortable.iter().position(|&index| index == self.sorted_by).unwrap_or(0).cast_signed();
        let next = (at + by).checked_rem_euclid(self.sortable.len().cast_signed());
        self.sorted_by = next.map_or(0, |next| self.sortable[next.cast_unsigned()]);
        (self.is_reversed, self.follows_row) = (false, false);
    }

    pub fn reverse(&mut self) {
        (self.is_reversed, self.follows_row) = (!self.is_reversed, false);
    }

    fn descends(&self, columns: &[Column]) -> bool {
        (columns[self.sorted_by].kind == Kind::Figure) != self.is_reversed
    }

    fn arrange(&mut self, columns: &[Column], rows: &mut Vec<Row>) {
        let words = self.filter.to_lowercase();
        rows.retain(|row| {
            let text = row.cells.iter().map(|cell| &cell.text).chain([&row.tags]).join(" ").to_lowercase();
            words.split_whitespace().all(|word| text.contains(word))
        });
        rows.sort_by(|one, other| {
            let (one, other) = (&one.cells[self.sorted_by], &other.cells[self.sorted_by]);
            let order = match (one.value, other.value) {
                (Some(one), Some(other)) => one.total_cmp(&other),
                // Unknown values come last either way.
                (Some(_), None) => return Ordering::Less,
                (None, Some(_)) => return Ordering::Greater,
                (None, None) => one.text.cmp(&other.text),
            };
            if self.descends(columns) { order.reverse() } else { order }
        });
        let kept = rows.iter().position(|row| Some(row.key.as_str()) == self.selected());
        self.cursor =
            if self.follows_row { kept.unwrap_or(self.cursor).min(rows.len().saturating_sub(1)) } else { 0 };
        self.keys = rows.iter().map(|row| row.key.clone()).collect();
    }

    /// The lines for `area`: the titles, and then rows that are `height` lines each. `empty` is what stands
    /// there without any rows, and where the filter leaves none.
    pub fn lines(
        &mut self,
        columns: &[Column],
        mut rows: Vec<Row>,
        area: Rect,
        height: usize,
        has_focus: bool,
        empty: [&'static str; 2],
    ) -> Vec<Line<'static>> {
        let empty = empty[usize::from(!rows.is_empty())];
        let layout = layout(columns, &rows, area.width);
        let shown = layout.iter().map(|&(index, _)| index);
        self.sortable = shown.filter(|&it| !matches!(columns[it].kind, Kind::Rest(_))).collect();
        self.arrange(columns, &mut rows);
        self.page = (usize::from(area.height.saturating_sub(1)) / height).max(1);
        let earliest = (self.cursor + 1).saturating_sub(self.page);
        self.offset = self.offset.clamp(earliest, self.cursor).min(rows.len().saturating_sub(self.page));

        let mark = if self.descends(columns) { "▼" } else { "▲" };
        let titles = layout.iter().map(|&(index, width)| {
            let mark = if has_focus && index == self.sorted_by { mark } else { " " };
            let title = columns[index].title.to_uppercase();
            match columns[index].kind {
                Kind::Figure | Kind::Ordinal => format!("{title:>width$}{mark}"),
                _ => format!("{:1$}", title + mark, width + 1),
            }
        });
        let titles = format!(" {:1$}", titles.collect::<String>(), area.width.into());
        let style = if has_focus { Style::new().reversed() } else { Style::new().underlined() };
        let mut lines = vec![Line::from(titles).style(style)];
        lines.extend(rows.is_empty().then(|| empty.into()));
        for (place, row) in rows.iter().enumerate().skip(self.offset).take(self.page) {
            lines.extend(row_lines(row, columns, &layout, height, has_focus && place == self.cursor));
        }
        lines
    }

    /// The range of visible rows, if some are scrolled out of view.
    pub fn visible_range(&self) -> Option<String> {
        let (first, all) = (self.offset + 1, self.keys.len());
        (all > self.page).then(|| format!("{first}-{} of {all}", self.offset + self.page))
    }
}

/// The index and width of each column that is shown. A space follows each, and one comes before the first.
fn layout(columns: &[Column], rows: &[Row], width: u16) -> Vec<(usize, usize)> {
    let shown = columns.iter().enumerate().filter(|(_, column)| column.min_table_width <= width);
    let natural = shown.map(|(index, column)| {
        let widest = rows.iter().map(|row| row.cells[index].text.width()).max().unwrap_or(0);
        let width = match column.kind {
            Kind::Text(max) => widest.min(max).max(column.title.len()) + 1,
            Kind::Name | Kind::Figure | Kind::Ordinal => widest.max(column.title.len()),
            Kind::Rest(min) => min,
        };
        (index, width)
    });
    let (mut layout, width): (Vec<_>, _) = (natural.collect(), usize::from(width));
    let used: usize = layout.iter().map(|(_, width)| width + 1).sum();
    for _ in width..used {
        let texts =
            layout.iter_mut().filter(|(at, width)| matches!(columns[*at].kind, Kind::Text(_)) && *width > 8);
        texts.max_by_key(|(_, width)| *width).into_iter().for_each(|(_, width)| *width -= 1);
    }
    let rest = layout.iter_mut().find(|(index, _)| matches!(columns[*index].kind, Kind::Rest(_)));
    rest.into_iter().for_each(|(_, own)| *own += width.saturating_sub(used));
    layout
}

fn row_lines(
    row: &Row,
    columns: &[Column],
    layout: &[(usize, usize)],
    height: usize,
    is_selected: bool,
) -> Vec<Line<'static>> {
    let mut lines = vec![Line::from(" "); height];
    if is_selected {
        lines[height - 1] = Line::from(">").bold();
    }
    for &(index, width) in layout {
        let cell = &row.cells[index];
        let mut own = cell.painter.as_ref().map(|paint| paint(width, height)).unwrap_or_default();
        if own.is_empty() {
            let text = shortened(cell.text.trim_end(), width);
            let is_right = matches!(columns[index].kind, Kind::Figure | Kind::Ordinal);
            let indent = if is_right { width.saturating_sub(text.width()) } else { 0 };
            own = vec![Line::default(); height];
            own[height - 1] = Span::styled(" ".repeat(indent) + &text, cell.style).into();
        }
        for (line, own) in lines.iter_mut().zip(own) {
            let padding = " ".repeat((width + 1).saturating_sub(own.width()));
            line.spans.extend(own.spans.into_iter().chain([padding.into()]));
        }
    }
    lines
}
