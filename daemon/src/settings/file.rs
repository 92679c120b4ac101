//! Reads a configuration file, and says on which lines it is wrong.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Settings;
use super::keys::{names, nearest};

/// Guards against a path such as `/dev/zero`.
const MOST_BYTES: usize = 1 << 20;
/// How much of a key or value a message repeats, in characters.
const QUOTED: usize = 80;

/// One thing that is wrong with a file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problem {
    path: PathBuf,
    line: Option<usize>,
    text: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        write!(out, "{}{line}: {}", self.path.display(), self.text)
    }
}

/// A configuration file without problems. The default is an empty one.
#[derive(Debug, Default)]
pub struct File {
    /// Its keys, and the defaults of the rest.
    pub settings: Settings,
    path: PathBuf,
    lines: HashMap<&'static str, usize>,
}

impl File {
    /// Reads the file, or lists its problems from the top down.
    pub fn read(path: &Path) -> Result<Self, Vec<Problem>> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes));
        let text = match read {
            Ok(..=MOST_BYTES) => return Self::parse(path, &bytes),
            Ok(_) => "it is over 1 MiB, so it is no configuration file".to_owned(),
            Err(error) => format!("cannot read the configuration file: {error}"),
        };
        Err(vec![Problem { path: path.to_owned(), line: None, text }])
    }

    pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Vec<Problem>> {
        let text = decode(bytes);
        let file = Self { path: path.to_owned(), ..Self::default() };
        let mut reader = Reader { text: &text, file, problems: Vec::new() };
        match DeTable::parse(&text) {
            Ok(table) => reader.table("", table.get_ref()),
            Err(error) => reader.syntax(&error),
        }
        reader.problems.sort_by_key(|problem| problem.line);
        if reader.problems.is_empty() { Ok(reader.file) } else { Err(reader.problems) }
    }

    /// For a value that is well formed but does not suit this node.
    pub fn problem(&self, key: &str, cause: impl fmt::Display) -> Problem {
        Problem {
            path: self.path.clone(),
            line: self.lines.get(key).copied(),
            text: format!("{key}: {cause}"),
        }
    }
}

/// Undoes what editors on other systems do. Bytes that are not UTF-8 are harmless in a comment.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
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
                    short(&name),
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
        let written = self.text.get(value.span()).unwrap_or_default();
        let text = match value.get_ref() {
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(format!("{key} takes one value, not a list or a section"));
            }
            DeValue::String(text) => text.trim().to_owned(),
            _ => written.replace('_', ""),
        };
        let refused = |advice: &str| format!("{key} cannot be {}: {advice}", short(written));
        if text.is_empty() {
            return Err(refused("leave the key out to get its default"));
        } else if text.contains(|letter: char| letter.is_control() || letter == char::REPLACEMENT_CHARACTER) {
            return Err(refused("it holds a control character, or bytes that are not UTF-8"));
        }
        self.file.lines.insert(key, line);
        let folder = self.file.path.parent().unwrap_or(Path::new(""));
        let field = self.file.settings.fields().into_iter().find(|(name, _)| *name == key);
        field.map_or(Ok(()), |(_, field)| field.set(&text, folder)).map_err(|advice| refused(&advice))
    }

    fn syntax(&mut self, error: &toml::de::Error) {
        let line = self.line(error.span().map_or(0, |span| span.start));
        let written = self.text.lines().nth(line - 1).unwrap_or_default().trim();
        let value = written.split_once('=').map(|(_, value)| value.split('#').next().unwrap_or(value).trim());
        let advice = match value {
            _ if written.contains(['“', '”', '‘', '’']) => "; use straight quotes".to_owned(),
            _ if written.contains('\u{a0}') => "; the line holds a no-break space".to_owned(),
            Some(value)
                if !value.is_empty() && !value.contains(['"', '\'']) && DeValue::parse(value).is_err() =>
            {
                format!("; put the value in quotes: \"{}\"", short(value))
            }
            _ => String::new(),
        };
        self.report(line, format!("`{}` is not valid TOML ({}){advice}", short(written), error.message()));
    }

    fn report(&mut self, line: usize, text: String) {
        self.problems.push(Problem { path: self.file.path.clone(), line: Some(line), text });
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}

fn unknown_key(name: &str, nearest: &str) -> String {
    let placed = |name: &str, top: &str| match name.split_once('.') {
        Some((section, key)) => format!("{} in [{}]", short(key), short(section)),
        None => format!("{} {top}", short(name)),
    };
    format!(
        "there is no key {}; the nearest is {}",
        placed(name, "outside a section"),
        placed(nearest, "above the first section")
    )
}

fn short(text: &str) -> String {
    text.char_indices().nth(QUOTED).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
