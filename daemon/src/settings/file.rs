//! Reads a configuration file, and says on which lines it is wrong.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::characters::describe_unusual;
use super::keys::{names, nearest};
use super::values::Settings;

/// Guards against a path such as `/dev/zero`.
const MAX_FILE_BYTES: usize = 1 << 20;
/// How many characters of a key or value a message quotes.
const MAX_QUOTED: usize = 80;

/// One thing that is wrong with a file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}: {text}", path.display(), line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct Problem {
    path: PathBuf,
    line: Option<usize>,
    text: String,
}

/// A configuration file without problems. The default is an empty one.
#[derive(Debug, Default)]
pub struct File {
    /// The values from the file, and the defaults of the other keys.
    pub settings: Settings,
    path: PathBuf,
    /// Each key's line number, and the description of any unusual characters in that line.
    lines: HashMap<&'static str, (usize, String)>,
}

impl File {
    /// Reads the file, or lists its problems from the top down.
    pub fn read(path: &Path) -> Result<Self, Vec<Problem>> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        let text = match read {
            Ok(..=MAX_FILE_BYTES) => return Self::parse(path, &bytes),
            Ok(_) => "it is over 1 MiB, so it is no configuration file".to_owned(),
            Err(error) => format!("cannot read the configuration file: {error}"),
        };
        Err(vec![Problem { path: path.to_owned(), line: None, text }])
    }

    pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Vec<Problem>> {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
        let file = Self { path: path.to_owned(), ..Self::default() };
        let mut reader = Reader { text: &text, file, problems: Vec::new() };
        match DeTable::parse(&text) {
            Ok(table) => reader.table("", table.get_ref()),
            Err(error) => reader.syntax(&error),
        }
        reader.problems.sort_by_key(|problem| problem.line);
        if reader.problems.is_empty() { Ok(reader.file) } else { Err(reader.problems) }
    }

    /// The problem of a value that is well formed but does not suit this node.
    pub fn problem(&self, key: &str, cause: impl fmt::Display) -> Problem {
        let (line, odd) = self.lines.get(key).cloned().unzip();
        Problem { path: self.path.clone(), line, text: format!("{key}: {cause}{}", odd.unwrap_or_default()) }
    }
}

struct Reader<'a> {
    text: &'a str,
    file: File,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn table(&mut self, prefix: &str, table: &DeTable) {
        let keys = names();
        let sections: Vec<_> = keys.iter().filter_map(|key| Some(key.split_once('.')?.0)).collect();
        for (key, value) in table {
            let name = format!("{prefix}{}", key.get_ref());
            let line = self.line(key.span().start);
            let known = keys.iter().find(|known| **known == name);
            let outcome = match (known, value.get_ref()) {
                (Some(key), _) => self.set(key, line, value),
                (None, DeValue::Table(inner)) if sections.contains(&name.as_str()) => {
                    self.table(&format!("{name}."), inner);
                    Ok(())
                }
                _ if sections.contains(&name.as_str()) => {
                    Err(format!("{name} is a section; write [{name}] on a line of its own"))
                }
                (None, DeValue::Table(_)) => Err(format!(
                    "there is no section [{}]; the nearest is [{}]",
                    truncate(&name),
                    nearest(&name, &sections)
                )),
                (None, _) => Err(unknown_key(&name, nearest(&name, &keys))),
            };
            if let Err(text) = outcome {
                self.report(line, text);
            }
        }
    }

    fn set(&mut self, key: &'static str, line: usize, value: &Spanned<DeValue>) -> Result<(), String> {
        let is_list = self.file.settings.fields().iter().any(|(name, field)| *name == key && field.is_list());
        match value.get_ref() {
            DeValue::Array(items) if is_list => {
                for item in items {
                    let line = self.line(item.span().start);
                    self.set_one(key, line, item).unwrap_or_else(|text| self.report(line, text));
                }
                Ok(())
            }
            DeValue::Table(_) if is_list => Err(format!("{key} takes a list, not a section")),
            _ => self.set_one(key, line, value),
        }
    }

    fn set_one(&mut self, key: &'static str, line: usize, value: &Spanned<DeValue>) -> Result<(), String> {
        let written = self.text.get(value.span()).unwrap_or_default();
        let text = match value.get_ref() {
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(format!("{key} takes one value, not a list or a section"));
            }
            DeValue::String(text) => text.trim().to_owned(),
            _ => written.replace('_', ""),
        };
        let refused = |advice: &str| format!("{key} cannot be {}: {advice}", truncate(written));
        if text.is_empty() {
            return Err(refused("leave the key out to get its default"));
        } else if text.contains(|letter: char| letter.is_control() || letter == char::REPLACEMENT_CHARACTER) {
            return Err(refused("it holds a control character, or bytes that are not UTF-8"));
        }
        self.file.lines.insert(key, (line, describe_unusual(self.written(line))));
        let dir = self.file.path.parent().unwrap_or(Path::new(""));
        let field = self.file.settings.fields().into_iter().find(|(name, _)| *name == key);
        field.map_or(Ok(()), |(_, field)| field.set(&text, dir)).map_err(|advice| refused(&advice))
    }

    fn syntax(&mut self, error: &toml::de::Error) {
        let line = self.line(error.span().map_or(0, |span| span.start));
        let written = self.written(line).trim();
        let value = written.split_once('=').map(|(_, value)| value.split('#').next().unwrap_or(value).trim());
        let advice = match value {
            _ if written.starts_with("```") => "; delete this Markdown fence, and the closing one".to_owned(),
            _ if !describe_unusual(self.written(line)).is_empty() => String::new(),
            Some(value)
                if !value.is_empty() && !value.contains(['"', '\'']) && DeValue::parse(value).is_err() =>
            {
                format!("; put the value in quotes: \"{}\"", truncate(value))
            }
            _ => String::new(),
        };
        self.report(line, format!("`{}` is not valid TOML ({}){advice}", truncate(written), error.message()));
    }

    fn report(&mut self, line: usize, text: String) {
        let text = text + &describe_unusual(self.written(line));
        self.problems.push(Problem { path: self.file.path.clone(), line: Some(line), text });
    }

    fn written(&self, line: usize) -> &str {
        self.text.lines().nth(line - 1).unwrap_or_default()
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}

fn unknown_key(name: &str, nearest: &str) -> String {
    let placed = |name: &str, top: &str| match name.split_once('.') {
        Some((section, key)) => format!("{} in [{}]", truncate(key), truncate(section)),
        None => format!("{} {top}", truncate(name)),
    };
    format!(
        "there is no key {}; the nearest is {}",
        placed(name, "outside a section"),
        placed(nearest, "above the first section")
    )
}

fn truncate(text: &str) -> String {
    text.char_indices().nth(MAX_QUOTED).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
