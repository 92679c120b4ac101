//! Whether a Python thread's own functions could end another's wait, going by their source.

use std::collections::{HashMap, HashSet};

/// The calls that a logger makes, and the keywords that a parenthesis may follow. Any other call may act.
const HARMLESS: &str = "print sleep wait is_set time ctime asctime strftime localtime gmtime monotonic perf_counter \
    now isoformat timedelta total_seconds getLogger debug info warning error log open write flush format dumps \
    tqdm trange refresh set_description set_postfix getpid gethostname Get_rank Get_size get_rank get_world_size Wtime \
    memory_allocated memory_reserved str repr int float round len min max sum abs range count enumerate \
    if elif while not and or in return";
/// How the statements begin that reach beyond their function.
const OUTWARD: [&str; 8] = ["global ", "nonlocal ", "with ", "async ", "raise", "yield", "await ", "del "];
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
        let signature = self.text.strip_prefix("async ").unwrap_or(self.text).strip_prefix("def ")?;
        Some(signature.split('(').next()?.trim())
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.text.split(is_separator)
    }

    /// The names of the functions and methods that the line calls.
    fn calls(&self) -> impl Iterator<Item = &str> {
        let before = self.text.split_inclusive('(').filter_map(|piece| piece.strip_suffix('('));
        before.filter_map(|text| text.rsplit(is_separator).next()).filter(|name| !name.is_empty())
    }

    /// Whether the line changes what another thread can see, waits at a barrier, or calls something that has no name.
    fn reaches_out(&self) -> bool {
        let assigns_to_object = |statement: &str| {
            statement.split_once('=').is_some_and(|(target, value)| {
                let is_comparison = value.starts_with('=') || target.ends_with(['<', '>', '!']);
                let is_argument = target.matches('(').count() > target.matches(')').count();
                target.contains(['.', '[']) && !is_comparison && !is_argument
            })
        };
        let is_outward = |statement: &str| {
            OUTWARD.iter().any(|word| statement.starts_with(word)) && !statement.starts_with("with open(")
        };
        let mut statements = self.text.split(';').flat_map(|it| it.split(": ")).map(str::trim);
        statements.any(|it| is_outward(it) || assigns_to_object(it))
            || ["](", ")(", ".wait()"].iter().any(|it| self.text.contains(it))
    }
}

fn is_separator(letter: char) -> bool {
    !letter.is_alphanumeric() && letter != '_'
}

/// The source without its comments, and with only the fields in braces left of its strings.
fn without_text(source: &str) -> String {
    let (mut code, mut rest) = (String::new(), source);
    let (mut quote, mut braces) = (None::<&str>, 0_usize);
    while let Some(letter) = rest.chars().next() {
        let mark =
            ["\"\"\"", "'''", "\"", "'"].into_iter().find(|&mark| rest.starts_with(quote.unwrap_or(mark)));
        let mut length = letter.len_utf8();
        match (quote, letter) {
            (_, '\n') => {
                quote = quote.filter(|mark| mark.len() > 1);
                braces = 0;
                code.push(letter);
            }
            (None, '#') => length = rest.find('\n').unwrap_or(rest.len()),
            (None, '"' | '\'') => (quote, length) = (mark, mark.map_or(1, str::len)),
            (Some(own), _) if mark.is_some() => (quote, braces, length) = (None, 0, own.len()),
            (Some(_), '\\') if rest[1..].starts_with(['"', '\'', '\\']) => length = 2,
            (Some(_), '{' | '}') => {
                braces = if letter == '{' { braces + 1 } else { braces.saturating_sub(1) };
                code.push(' ');
            }
            (Some(_), _) if braces == 0 => {}
            _ => code.push(letter),
        }
        rest = &rest[length..];
    }
    code
}

/// The lines that the first of these introduces.
fn body<'a>(lines: &'a [Line<'a>]) -> &'a [Line<'a>] {
    let is_inside = |line: &&Line| line.indent > lines[0].indent || line.text.starts_with(')');
    &lines[1..=lines[1..].iter().take_while(is_inside).count()]
}

/// Whether the function that is at this `line` of the `source` does nothing after its loop, and neither it nor what it
/// calls in the same file does more than log.
pub fn is_passive_python(source: &str, function: &str, line: u32) -> bool {
    let source = without_text(source);
    // A thread can release such a program by ending.
    if [".is_alive(", ".join(timeout"].iter().any(|poll| source.contains(poll)) {
        return false;
    }
    let lines = source.lines().zip(1..).map(|(text, number)| Line {
        number,
        indent: text.len() - text.trim_start().len(),
        text: text.trim(),
    });
    let lines = Vec::from_iter(lines.filter(|it| !it.text.is_empty()));
    let Some(here) = lines.iter().position(|it| it.number == line) else { return false };
    let name = function.rsplit('.').next().unwrap_or(function);
    // A lambda or a comprehension.
    if name.starts_with('<') {
        return !can_act(&lines[here..=here], None, &lines);
    }
    let encloses = |&start: &usize| start + body(&lines[start..]).len() >= here;
    let Some(start) = (0..=here).rev().filter(|&it| lines[it].defines() == Some(name)).find(encloses) else {
        return false;
    };
    let is_loop = |&it: &usize| ["while ", "for "].iter().any(|word| lines[it].text.starts_with(word));
    let outermost_loop = (start..=here).filter(is_loop).find(encloses).unwrap_or(here);
    let whole = &lines[start..=start + body(&lines[start..]).len()];
    let mut after = whole.iter().skip(outermost_loop + body(&lines[outermost_loop..]).len() + 1 - start);
    let outermost = (0..=start).filter(|&it| lines[it].defines().is_some()).find(encloses);
    after.all(|it| CLOSING.iter().any(|word| it.text.starts_with(word)))
        && !can_act(whole, outermost.map(|it| &lines[it]), &lines)
}

fn is_active(name: &str) -> bool {
    let plain = name.to_lowercase();
    ACTIVE_NAMES.contains(&&*plain) || ACTIVE_PARTS.iter().any(|part| plain.contains(part))
}

/// `header` defines the function that holds the `code`. A call of one of its parameters is judged by what callers pass.
fn can_act(code: &[Line], header: Option<&Line>, file: &[Line]) -> bool {
    let mut functions = HashMap::<_, Vec<_>>::new();
    for (start, name) in file.iter().enumerate().filter_map(|(start, line)| Some((start, line.defines()?))) {
        functions.entry(name).or_default().push(body(&file[start..]));
    }
    let has_bar = file.iter().any(|line| line.text.contains("tqdm"));
    let (mut left, mut seen) = (vec![code], HashSet::new());
    while let Some(code) = left.pop() {
        if code.iter().any(Line::reaches_out) {
            return true;
        }
        for name in code.iter().filter(|line| line.defines().is_none()).flat_map(Line::calls) {
            let is_harmless = HARMLESS.split(' ').any(|it| it == name) || has_bar && name == "update";
            let names = match header.filter(|it| it.words().skip(2).any(|word| word == name)) {
                _ if is_active(name) => return true,
                Some(header) => passed_to(header, file),
                None if is_harmless || functions.contains_key(name) => vec![name],
                None => return true,
            };
            if names.is_empty() || names.iter().copied().any(is_active) {
                return true;
            }
            let own = names.into_iter().filter(|&it| seen.insert(it)).filter_map(|it| functions.get(it));
            left.extend(own.flatten());
        }
    }
    false
}

/// The words in the calls of the function that `header` defines, and in what is assigned to those words.
/// There are none if a call goes on past its line.
fn passed_to<'a>(header: &Line, file: &'a [Line]) -> Vec<&'a str> {
    let name = header.defines();
    let calls =
        file.iter().filter(|it| it.number != header.number && it.words().any(|word| Some(word) == name));
    if calls.clone().any(|it| it.text.matches('(').count() != it.text.matches(')').count()) {
        return Vec::new();
    }
    let words = HashSet::<_>::from_iter(calls.flat_map(Line::words).filter(|&word| Some(word) != name));
    let values =
        file.iter().filter_map(|line| line.text.split_once('=').filter(|it| words.contains(it.0.trim())));
    values.flat_map(|(_, value)| value.split(is_separator)).chain(words.iter().copied()).collect()
}
