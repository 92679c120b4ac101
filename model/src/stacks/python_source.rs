//! Whether a Python thread's own functions could end another's wait, going by their source.

use std::collections::HashSet;

/// Parts of the names of calls that communicate or wake a thread, and whole names of such calls.
const ACTIVE_PARTS: [&str; 14] = [
    "send",
    "recv",
    "barrier",
    "bcast",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "all_to_all",
    "cancel",
    "backward",
    "notify",
    "release",
];
const ACTIVE_NAMES: [&str; 7] = ["put", "put_nowait", "set", "set_result", "start", "startall", "submit"];
/// How the statements begin with which a logger may finish.
const CLOSING: [&str; 9] =
    ["print(", "log", "self.log", "sys.std", "return", "pass", "except", "finally:", ")"];

/// A line of code, without blank lines and comments.
struct Line<'a> {
    number: u32,
    indent: usize,
    text: &'a str,
}

impl Line<'_> {
    fn defines(&self) -> Option<&str> {
        Some(
            self.text
                .strip_prefix("async ")
                .unwrap_or(self.text)
                .strip_prefix("def ")?
                .split('(')
                .next()?
                .trim(),
        )
    }

    /// The names of the functions and methods that the line calls.
    fn calls(&self) -> impl Iterator<Item = &str> {
        let before = self.text.split_inclusive('(').filter_map(|piece| piece.strip_suffix('('));
        before.filter_map(|text| text.rsplit(|it: char| !it.is_alphanumeric() && it != '_').next())
    }
}

/// The lines that the first of these introduces.
fn body<'a>(lines: &'a [Line<'a>]) -> &'a [Line<'a>] {
    let is_inside = |line: &&Line| line.indent > lines[0].indent || line.text.starts_with(')');
    &lines[1..=lines[1..].iter().take_while(is_inside).count()]
}

/// Whether the function that is at this `line` of the `source` does nothing after its loop, and neither it nor what it
/// calls in the same file communicates or wakes a thread.
pub fn is_passive_python(source: &str, function: &str, line: u32) -> bool {
    let lines = source.lines().zip(1..).map(|(text, number)| Line {
        number,
        indent: text.len() - text.trim_start().len(),
        text: text.trim(),
    });
    let lines = Vec::from_iter(lines.filter(|it| !it.text.is_empty() && !it.text.starts_with('#')));
    let Some(here) = lines.iter().position(|it| it.number == line) else { return false };
    let name = function.rsplit('.').next().unwrap_or(function);
    // A lambda or a comprehension.
    if name.starts_with('<') {
        return !can_act(&lines[here..=here], &lines);
    }
    let encloses = |&start: &usize| start + body(&lines[start..]).len() >= here;
    let Some(start) = (0..=here).rev().filter(|&it| lines[it].defines() == Some(name)).find(encloses) else {
        return false;
    };
    let is_loop = |&it: &usize| ["while ", "for "].iter().any(|word| lines[it].text.starts_with(word));
    let outermost_loop = (start..=here).filter(is_loop).find(encloses).unwrap_or(here);
    let whole = &lines[start..=start + body(&lines[start..]).len()];
    let mut after = whole.iter().skip(outermost_loop + body(&lines[outermost_loop..]).len() + 1 - start);
    after.all(|it| CLOSING.iter().any(|word| it.text.starts_with(word))) && !can_act(whole, &lines)
}

fn can_act(code: &[Line], file: &[Line]) -> bool {
    let (mut left, mut seen) = (Vec::from_iter(code.iter().flat_map(Line::calls)), HashSet::new());
    while let Some(name) = left.pop() {
        if !seen.insert(name) {
            continue;
        }
        let plain = name.to_lowercase();
        if ACTIVE_NAMES.contains(&&*plain) || ACTIVE_PARTS.iter().any(|part| plain.contains(part)) {
            return true;
        }
        for start in (0..file.len()).filter(|&it| file[it].defines() == Some(name)) {
            left.extend(file[start..=start + body(&file[start..]).len()].iter().flat_map(Line::calls));
        }
    }
    false
}
