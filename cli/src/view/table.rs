//! A text table whose columns fit the page.

use std::fmt;

use gputally_api::fields::{Field, names};
use gputally_api::text::shortened;
use gputally_proto::v1::JobDevice;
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
    fn title(self) -> String {
        match self {
            Self::Text(title) | Self::Rest(title) | Self::Figure(title) | Self::Optional(title) => {
                title.to_uppercase()
            }
            Self::Gpu => "DEVICE".to_owned(),
            Self::Node => "NODE".to_owned(),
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

/// Rows are added first. Further columns then take one cell for each row.
pub struct Table {
    indent: &'static str,
    columns: Vec<(Column, Vec<String>)>,
    /// The text under each row.
    notes: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(indent: &'static str, columns: [Column; N]) -> Self {
        Self { indent, columns: columns.map(|column| (column, Vec::new())).into(), notes: Vec::new() }
    }

    /// A table with a row for each of a job's GPUs.
    pub fn of_gpus(indent: &'static str, gpus: &[JobDevice]) -> Self {
        let mut table = Self::new(indent, [Column::Gpu]);
        gpus.iter().for_each(|gpu| table.row([names::gpu(gpu)]));
        table
    }

    pub fn row<const N: usize>(&mut self, cells: [String; N]) {
        self.columns.iter_mut().zip(cells).for_each(|((_, column), cell)| column.push(escaped(&cell)));
        self.notes.push(Vec::new());
    }

    /// Adds text under the last row.
    pub fn note(&mut self, text: String) {
        self.notes.last_mut().into_iter().for_each(|notes| notes.push(text.clone()));
    }

    pub fn column(mut self, column: Column, cells: impl IntoIterator<Item = String>) -> Self {
        self.columns.push((column, cells.into_iter().map(|cell| escaped(&cell)).collect()));
        self
    }

    /// Adds a column for each field that is worth showing.
    pub fn fields<'a, T: 'a>(
        self,
        fields: &[Field<T>],
        rows: impl IntoIterator<Item = &'a T> + Clone,
    ) -> Self {
        fields.iter().fold(self, |table, field| {
            table.field(field, rows.clone().into_iter().map(|row| field.value(row)))
        })
    }

    /// As [`Self::fields`], for rows that each total several messages.
    pub fn totals<'a, T: 'a>(
        self,
        fields: &[Field<T>],
        rows: impl Iterator<Item = &'a Vec<T>> + Clone,
    ) -> Self {
        fields.iter().fold(self, |table, field| table.field(field, rows.clone().map(|row| field.total(row))))
    }

    fn field<T>(self, field: &Field<T>, values: impl Iterator<Item = Option<f64>>) -> Self {
        let values: Vec<_> = values.collect();
        if !field.is_shown(values.iter().copied()) {
            return self;
        }
        self.column(
            Column::Figure(field.short_title),
            values.into_iter().map(|value| figure(field.unit, value)),
        )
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
            let cells = [vec![column.title()], cells].concat();
            (*column, cells.iter().map(|cell| cell.width()).max().unwrap_or(0).min(WIDTH), cells)
        });
        let mut layout: Vec<_> = measured.collect();
        let total = self.indent.len() + layout.iter().map(|(_, width, _)| width + GAP.len()).sum::<usize>();
        if total > WIDTH + GAP.len() && !has_short_names {
            return self.layout(true);
        }
        for _ in WIDTH + GAP.len()..total {
            let texts = layout
                .iter_mut()
                .filter(|(column, width, _)| column.shrink_order().is_some() && *width > MIN_TEXT_WIDTH);
            if let Some((_, width, _)) =
                texts.max_by_key(|(column, width, _)| (column.shrink_order(), *width))
            {
                *width -= 1;
            }
        }
        layout
    }

    /// Splits columns that are still too wide into blocks. Each repeats those that tell the rows apart.
    fn blocks<'a>(&self, layout: &'a [LaidOut]) -> Vec<Vec<&'a LaidOut>> {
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
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layout, under_titles) = (self.layout(false), self.notes.first().map(|_| Vec::new()));
        for (number, block) in self.blocks(&layout).into_iter().enumerate() {
            for (line, notes) in under_titles.iter().chain(&self.notes).enumerate() {
                let padded = block.iter().map(|(column, width, cells)| {
                    let cell = shortened(&cells[line], *width);
                    let padding = " ".repeat(width.saturating_sub(cell.width()));
                    if column.shrink_order().is_some() { cell + &padding } else { padding + &cell }
                });
                writeln!(out, "{}{}", self.indent, padded.collect::<Vec<_>>().join(GAP).trim_end())?;
                for note in notes.iter().filter(|_| number == 0) {
                    out.write_str(&paragraph(&format!("{}{GAP}", self.indent), note))?;
                }
            }
        }
        Ok(())
    }
}
