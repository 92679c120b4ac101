//! A text table whose columns fit the page.

use std::fmt;

use gputally_api::fields::{Field, names};
use gputally_api::text::shortened;
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::text::{ABSENT, WIDTH, escaped, figure, paragraph};

const GAP: &str = "  ";
const MIN_TEXT_WIDTH: usize = 10;

/// A column's kind and title. A table that is too wide shortens `Rest` first, then `Text`.
#[derive(Clone, Copy)]
pub enum Column {
    /// Set left.
    Text(&'static str),
    /// Set left, and less important than other text.
    Rest(&'static str),
    /// Set right.
    Figure(&'static str),
    /// Set right, and left out if no row has a value.
    Optional(&'static str),
    /// GPU names, which become short names in a table that is too wide.
    Gpu,
    /// Nodes' names, which do the same.
    Node,
}

impl Column {
    fn title(self) -> &'static str {
        match self {
            Self::Text(title) | Self::Rest(title) | Self::Figure(title) | Self::Optional(title) => title,
            Self::Gpu => "Device",
            Self::Node => "Node",
        }
    }

    /// Of the text columns, the one with the highest number is shortened first.
    fn shrink_order(self) -> Option<u8> {
        match self {
            Self::Rest(_) => Some(2),
            Self::Text(_) => Some(1),
            Self::Gpu | Self::Node => Some(0),
            Self::Figure(_) | Self::Optional(_) => None,
        }
    }
}

/// A column with its width and its cells, title first.
type LaidOut = (Column, usize, Vec<String>);

/// A table with a row for each `T`. Each column says how to get its cell from one.
pub struct Table<'a, T> {
    indent: &'static str,
    rows: Vec<&'a T>,
    columns: Vec<(Column, Vec<String>)>,
    /// The text under each row.
    notes: Vec<Vec<String>>,
}

impl<'a, T> Table<'a, T> {
    pub fn new(indent: &'static str, rows: impl IntoIterator<Item = &'a T>) -> Self {
        let rows = Vec::from_iter(rows);
        Self { indent, columns: Vec::new(), notes: vec![Vec::new(); rows.len()], rows }
    }

    pub fn column<Cell: ToString>(mut self, column: Column, mut cell: impl FnMut(&'a T) -> Cell) -> Self {
        self.columns.push((column, self.rows.iter().map(|row| escaped(&cell(row).to_string())).collect()));
        self
    }

    /// Adds lines of text under each row.
    pub fn notes<Lines: IntoIterator<Item = String>>(mut self, lines: impl Fn(&T) -> Lines) -> Self {
        self.notes.iter_mut().zip(&self.rows).for_each(|(notes, row)| notes.extend(lines(row)));
        self
    }

    /// Adds a column for each field that is worth showing.
    pub fn fields(self, fields: &[Field<T>]) -> Self {
        self.totals(fields, std::slice::from_ref)
    }

    /// As [`Self::fields`], for rows that each total several messages.
    pub fn totals<Part>(mut self, fields: &[Field<Part>], parts: fn(&T) -> &[Part]) -> Self {
        for field in fields {
            let value = |row: &T| field.total(parts(row));
            if field.is_shown(self.rows.iter().copied().map(value)) {
                self = self.column(Column::Figure(field.short_title), |row| figure(field.unit, value(row)));
            }
        }
        self
    }

    /// The columns that are shown.
    fn layout(&self, has_short_names: bool) -> Vec<LaidOut> {
        let shown = self.columns.iter().filter(|(column, cells)| {
            !matches!(column, Column::Optional(_)) || cells.iter().any(|cell| cell != ABSENT)
        });
        let measured = shown.map(|(column, cells)| {
            let cells = match column {
                Column::Gpu if has_short_names => names::short_gpus(cells),
                Column::Node if has_short_names => names::short_nodes(cells),
                _ => cells.clone(),
            };
            let cells = [vec![column.title().to_uppercase()], cells].concat();
            (*column, cells.iter().map(|cell| cell.width()).max().unwrap_or(0).min(WIDTH), cells)
        });
        let mut layout: Vec<_> = measured.collect();
        let total = self.indent.len() + layout.iter().map(|(_, width, _)| width + GAP.len()).sum::<usize>();
        if total > WIDTH + GAP.len() && !has_short_names {
            return self.layout(true);
        }
        for _ in WIDTH + GAP.len()..total {
            let can_shrink = |it: &&mut LaidOut| it.0.shrink_order().is_some() && it.1 > MIN_TEXT_WIDTH;
            let first =
                layout.iter_mut().filter(can_shrink).max_by_key(|(it, width, _)| (it.shrink_order(), *width));
            first.into_iter().for_each(|(_, width, _)| *width -= 1);
        }
        layout
    }

    /// Splits columns that are still too wide into blocks. Each repeats those that tell the rows apart.
    fn blocks<'b>(&self, layout: &'b [LaidOut]) -> Vec<Vec<&'b LaidOut>> {
        let keys = layout.iter().position(|(column, ..)| !matches!(column, Column::Optional(_)));
        let (keys, others) = layout.split_at(keys.map_or(0, |last| last + 1));
        let (mut blocks, mut block) = (Vec::new(), Vec::from_iter(keys));
        for column in others {
            let used = block.iter().map(|(_, width, _)| width + GAP.len()).sum::<usize>();
            if self.indent.len() + used + column.1 > WIDTH && block.len() > keys.len() {
                blocks.push(std::mem::replace(&mut block, Vec::from_iter(keys)));
            }
            block.push(column);
        }
        blocks.push(block);
        blocks
    }
}

/// A table without rows prints nothing.
impl<T> fmt::Display for Table<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layout, under_titles) = (self.layout(false), self.notes.first().map(|_| Vec::new()));
        for (number, block) in self.blocks(&layout).into_iter().enumerate() {
            for (line, notes) in under_titles.iter().chain(&self.notes).enumerate() {
                let mut padded = block.iter().map(|(column, width, cells)| {
                    let cell = shortened(&cells[line], *width);
                    let padding = " ".repeat(width.saturating_sub(cell.width()));
                    if column.shrink_order().is_some() { cell + &padding } else { padding + &cell }
                });
                writeln!(out, "{}{}", self.indent, padded.join(GAP).trim_end())?;
                for note in notes.iter().filter(|_| number == 0) {
                    out.write_str(&paragraph(&format!("{}{GAP}", self.indent), note))?;
                }
            }
        }
        Ok(())
    }
}
