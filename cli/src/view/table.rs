//! Columns that fit the page.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use super::text::{ABSENT, WIDTH, escaped, paragraph, shortened};

const GAP: &str = "  ";
const NARROWEST_TEXT: usize = 10;

#[derive(Clone, Copy)]
pub enum Column {
    /// Set left, and shortened where the table is too wide.
    Text(&'static str),
    /// Text that is shortened before any other.
    Rest(&'static str),
    /// Set right.
    Figure(&'static str),
    /// A figure, left out where no row has one.
    Optional(&'static str),
}

pub struct Table<const N: usize> {
    indent: &'static str,
    columns: [Column; N],
    /// The headings, then each row with the notes under it.
    rows: Vec<([String; N], Vec<String>)>,
}

impl<const N: usize> Table<N> {
    pub fn new(indent: &'static str, columns: [Column; N]) -> Self {
        let heading = |(Column::Text(name)
                       | Column::Rest(name)
                       | Column::Figure(name)
                       | Column::Optional(name))| name.to_owned();
        Self { indent, columns, rows: vec![(columns.map(heading), Vec::new())] }
    }

    pub fn row(&mut self, cells: [String; N]) {
        self.rows.push((cells.map(|cell| escaped(&cell)), Vec::new()));
    }

    /// Adds text under the last row.
    pub fn note(&mut self, text: String) {
        if let Some((_, notes)) = self.rows.last_mut() {
            notes.push(text);
        }
    }

    /// Whether any row has a figure.
    pub fn has_figures(&self) -> bool {
        (0..N).any(|index| !self.is_text(index) && self.is_filled(index))
    }

    fn is_text(&self, index: usize) -> bool {
        matches!(self.columns[index], Column::Text(_) | Column::Rest(_))
    }

    fn is_filled(&self, index: usize) -> bool {
        self.rows[1..].iter().any(|(cells, _)| cells[index] != ABSENT)
    }

    /// The index and width of each column that is shown.
    fn layout(&self) -> Vec<(usize, usize)> {
        let shown = (0..N)
            .filter(|&index| !matches!(self.columns[index], Column::Optional(_)) || self.is_filled(index));
        let widest =
            |index: usize| self.rows.iter().map(|(cells, _)| cells[index].width()).max().unwrap_or(0);
        let mut layout: Vec<_> = shown.map(|index| (index, widest(index).min(WIDTH))).collect();
        let total = self.indent.len() + layout.iter().map(|(_, width)| width + GAP.len()).sum::<usize>();
        for _ in WIDTH + GAP.len()..total {
            let texts =
                layout.iter_mut().filter(|(index, width)| self.is_text(*index) && *width > NARROWEST_TEXT);
            let turn = |index: usize, width| (matches!(self.columns[index], Column::Rest(_)), width);
            if let Some((_, width)) = texts.max_by_key(|(index, width)| turn(*index, *width)) {
                *width -= 1;
            }
        }
        layout
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = self.layout();
        for (cells, notes) in &self.rows {
            let padded = layout.iter().map(|&(index, width)| {
                let cell = shortened(&cells[index], width);
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if self.is_text(index) { cell + &padding } else { padding + &cell }
            });
            writeln!(out, "{}{}", self.indent, padded.collect::<Vec<_>>().join(GAP).trim_end())?;
            for note in notes {
                out.write_str(&paragraph(&format!("{}{GAP}", self.indent), note))?;
            }
        }
        Ok(())
    }
}
