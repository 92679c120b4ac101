//! Masks the passwords and tokens in a command line, before it is kept or shown.

mod names;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::ops::Range;

use self::names::Secrecy;

const MASK: &str = "***";
/// Joins the arguments of a command, none of which can hold it.
const JOINT: char = '\0';
/// The programs that take secrets in ways of their own.
const PROGRAMS: &str = "curl docker login mariadb mongosh mysql mysqldump podman redis-cli sshpass";
const QUOTES: [char; 2] = ['"', '\''];

/// A command for display, with secrets masked, and quotes around words that would otherwise run together.
pub fn command_line(words: &[OsString]) -> String {
    let shown = mask_arguments(words).into_iter().map(|word| match word {
        word if words.len() > 1 && (word.is_empty() || word.contains(char::is_whitespace)) => {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
        word => word,
    });
    shown.collect::<Vec<_>>().join(" ")
}

/// A command's arguments, each with `***` in place of its secrets.
pub fn mask_arguments(arguments: &[OsString]) -> Vec<String> {
    let joined: String = arguments.iter().map(|word| format!("{JOINT}{}", word.to_string_lossy())).collect();
    mask(&joined).split(JOINT).skip(1).map(str::to_owned).collect()
}

/// A command line, or any other text, with `***` in place of its secrets. Masking it again changes nothing.
pub fn mask(text: &str) -> String {
    let mut scanner = Scanner { text, program: None, names_after_login: 0 };
    let (mut masked, mut copied, mut at) = (String::new(), 0, 0);
    while let Some(start) = text[at..].find(is_in_name).map(|offset| at + offset) {
        at = end_of(text, start, |letter| !is_in_name(letter));
        if let Some(secret) = scanner.secret_from(start..at).filter(|secret| !secret.is_empty()) {
            masked.extend([&text[copied..secret.start], MASK]);
            (copied, at) = (secret.end, secret.end);
        }
    }
    masked + &text[copied..]
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-.".contains(letter)
}

/// Whether a word is one or a few short options, as `-su` is, of which the last is one of `letters`.
fn is_bundle_ending_with<const N: usize>(word: &str, letters: [char; N]) -> bool {
    word.strip_prefix('-').is_some_and(|bundle| {
        bundle.len() <= 5
            && bundle.ends_with(letters)
            && bundle.bytes().all(|byte| byte.is_ascii_alphabetic())
    })
}

fn is_gap(letter: char) -> bool {
    letter == JOINT || letter.is_whitespace()
}

/// Where the first character from `start` on is for which `ends` holds, or else the end of the text.
fn end_of(text: &str, start: usize, ends: impl FnMut(char) -> bool) -> usize {
    text[start..].find(ends).map_or(text.len(), |offset| start + offset)
}

struct Scanner<'a> {
    text: &'a str,
    /// The latest program that takes secrets in a way of its own.
    program: Option<&'a str>,
    /// How many more names may be the key of a `login` command, whose options come first.
    names_after_login: u8,
}

impl<'a> Scanner<'a> {
    /// The secret that a name is, or that comes after it.
    fn secret_from(&mut self, span: Range<usize>) -> Option<Range<usize>> {
        let (name, rest) = (&self.text[span.clone()], &self.text[span.end..]);
        if rest.starts_with("://") {
            return values::in_url(self.text, span.end + "://".len());
        } else if values::is_known_token(name) {
            return Some(span);
        } else if name == "-----BEGIN" && rest.split('-').next().is_some_and(|it| it.contains("PRIVATE KEY"))
        {
            return Some(span.start..end_of(self.text, span.end, |it| it == JOINT || QUOTES.contains(&it)));
        }
        if self.names_after_login > 0 {
            self.names_after_login -= 1;
            if self.text[..span.start].ends_with(is_gap) && values::is_secret(name, Secrecy::IfRandom) {
                self.names_after_login = 0;
                return Some(span);
            }
        }
        self.of_program(&span).or_else(|| self.assigned(&span)).or_else(|| self.following(&span))
    }

    /// `NAME=VALUE`, `NAME: VALUE` and `"NAME": "VALUE"`.
    fn assigned(&self, name: &Range<usize>) -> Option<Range<usize>> {
        let (before, after) = (&self.text[..name.start], &self.text[name.end..]);
        let unquoted = after.trim_start_matches(['\\', '"', '\'']);
        let rest = unquoted.trim_start_matches([']', ' ']);
        // A colon after a path names an image's tag or a mount's target.
        let is_header = rest.starts_with(':') && !before.ends_with('/');
        let rest = rest.get(1..).filter(|_| is_header || rest.starts_with('='))?;
        let is_field = unquoted.len() < after.len();
        let is_spaced = is_header || is_field || after.starts_with(' ');
        let rest = if is_spaced { rest.trim_start_matches(' ') } else { rest };
        let secrecy = names::secrecy(&self.text[name.clone()])?;

        let scheme = ["bearer ", "basic ", "token "]
            .into_iter()
            .find(|scheme| rest.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme)));
        let start = self.text.len() - rest.len() + scheme.map_or(0, str::len);
        let value = match self.closer(name.start) {
            _ if is_field => self.word(start, ",}"),
            _ if before.ends_with(['?', '&']) => self.word(start, "&"),
            Some(closer) if !self.text[start..].starts_with(MASK) => {
                start..end_of(self.text, start, |letter| letter == closer || letter == JOINT)
            }
            _ => self.word(start, ""),
        };
        self.judged(value, secrecy)
    }

    /// `--NAME VALUE`, `Bearer VALUE`, and a name and a random text side by side.
    fn following(&self, span: &Range<usize>) -> Option<Range<usize>> {
        let (name, start) = (&self.text[span.clone()], self.next_word(span.end)?);
        let secrecy = match names::secrecy(name)? {
            _ if names::is_switch(name) => return None,
            secrecy if name.starts_with('-') || name == "Bearer" => secrecy,
            _ if name.contains('.') || self.text[..span.start].ends_with(['/', '=']) => return None,
            _ => Secrecy::IfRandom,
        };
        self.judged(self.argument(start)?, secrecy)
    }

    /// Short options, which mean a secret only to some programs.
    fn of_program(&mut self, span: &Range<usize>) -> Option<Range<usize>> {
        let name = &self.text[span.clone()];
        if names::has(PROGRAMS, name) {
            let is_registrys = name == "login" && matches!(self.program, Some("docker" | "podman"));
            let key = self.next_word(span.end).filter(|_| name == "login" && !is_registrys);
            self.program = Some(name);
            self.names_after_login = if self.text[key?..].starts_with('-') { 8 } else { 0 };
            return self.judged(self.argument(key?)?, Secrecy::IfRandom);
        }
        let attached = |option: &str| name.strip_prefix(option).map(|rest| span.end - rest.len());
        let next = || self.argument(self.next_word(span.end)?);
        let value = match (self.program?, name) {
            ("curl", _) if name.starts_with("-u") && self.text[span.end..].starts_with(':') => {
                return Some(self.word(span.end + 1, ""));
            }
            ("curl", _)
                if ["--user", "--proxy-user"].contains(&name) || is_bundle_ending_with(name, ['u', 'U']) =>
            {
                let pair = if self.text[span.end..].starts_with('=') {
                    self.argument(span.end + 1)
                } else {
                    next()
                }?;
                return Some(pair.start + self.text[pair.clone()].find(':')? + 1..pair.end);
            }
            ("login" | "mongosh" | "sshpass", "-p") | ("redis-cli", "-a") => next()?,
            ("mariadb" | "mysql" | "mysqldump" | "sshpass", _) => self.word(attached("-p")?, ""),
            _ => return None,
        };
        // A later -p is another program's.
        self.program = None;
        Some(value)
    }

    fn judged(&self, value: Range<usize>, secrecy: Secrecy) -> Option<Range<usize>> {
        // Quoting a masked script for display puts quotes around its masks, which must not swallow what follows.
        let after_mask = self.text[value.start..].trim_start_matches(['\\', '\'']).strip_prefix(MASK);
        let is_masked = after_mask.is_some_and(|rest| rest.starts_with(r"'\''"));
        (!is_masked && values::is_secret(&self.text[value.clone()], secrecy)).then_some(value)
    }

    /// What ends the argument or the quoted word in which a name comes before any space. The value of such a
    /// name may have spaces, unless the word is a shell's script.
    fn closer(&self, name: usize) -> Option<char> {
        const FURTHEST: usize = 256;
        let mut earlier = self.text[..name].char_indices().rev().take(FURTHEST);
        let (place, opener) = earlier.find(|&(_, letter)| is_gap(letter) || QUOTES.contains(&letter))?;
        let mut before = self.text[..place].trim_end_matches(is_gap).rsplit(is_gap);
        let is_script = before.next().is_some_and(|it| it == "--wrap" || is_bundle_ending_with(it, ['c']));
        (!opener.is_whitespace() && !is_script).then_some(opener)
    }

    /// The start of the word after the one that ends at `end`.
    fn next_word(&self, end: usize) -> Option<usize> {
        let rest = &self.text[end..];
        let next = rest.strip_prefix(JOINT).unwrap_or_else(|| {
            // Lines that are continued, and the lists of Python and JSON.
            let list = ["', ", "\", ", "',", "\","].into_iter().find_map(|comma| rest.strip_prefix(comma));
            list.unwrap_or_else(|| {
                rest.trim_start_matches(' ').trim_start_matches("\\\n").trim_start_matches([' ', '\t'])
            })
        });
        (next.len() < rest.len()).then_some(self.text.len() - next.len())
    }

    /// An option's value, unless the next option is there.
    fn argument(&self, start: usize) -> Option<Range<usize>> {
        let value = match self.text[..start].ends_with(JOINT) {
            true => start..end_of(self.text, start, |letter| letter == JOINT),
            false => self.word(start, ""),
        };
        let text = &self.text[value.clone()];
        let is_option = text.starts_with("--") || text.starts_with('-') && text.len() <= 2;
        (!is_option && !["&&", "||", "|", ">"].contains(&text)).then_some(value)
    }

    /// A word as a shell reads it, which also ends at one of `stops`. Quotes around all of it are left out.
    fn word(&self, start: usize, stops: &str) -> Range<usize> {
        let (mut end, mut quote, mut is_escaped) = (self.text.len(), None, false);
        let mut letters = self.text[start..].char_indices().peekable();
        while let Some((offset, letter)) = letters.next() {
            // A quote with nothing after it closes what began before the word.
            let is_last = letters.peek().is_none_or(|&(_, next)| is_gap(next));
            match letter {
                JOINT => end = start + offset,
                _ if std::mem::take(&mut is_escaped) => continue,
                '\\' if quote != Some('\'') => is_escaped = true,
                _ if quote == Some(letter) => quote = None,
                _ if quote.is_some() => {}
                '"' | '\'' if offset == 0 || !is_last => quote = Some(letter),
                _ if is_gap(letter) || stops.contains(letter) || is_last && "\"';".contains(letter) => {
                    end = start + offset;
                }
                _ => {}
            }
            if end < self.text.len() {
                break;
            }
        }
        let word = &self.text[start..end];
        let bare = word.trim_end_matches([',', ')', ']', '}']);
        let inner = QUOTES.iter().find_map(|&quote| bare.strip_prefix(quote)?.strip_suffix(quote));
        match inner {
            Some(inner) => start + 1..start + 1 + inner.len(),
            None => start..end,
        }
    }
}
