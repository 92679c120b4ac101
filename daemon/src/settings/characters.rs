//! Characters that come with text pasted from a web page or a word processor, and pass for plain ones or for none.

const SPACE: &str = "type a plain space in its place";
const DELETE: &str = "delete it";
const HYPHEN: &str = "type a plain hyphen in its place";
const QUOTES: &str = "use straight quotes";

/// A suffix for an error message, which names each such character in the line outside its comment. May be empty.
pub(super) fn describe_unusual(line: &str) -> String {
    const MAX_NAMED: usize = 4;
    let (mut quote, mut named, mut text) = (None, Vec::new(), String::new());
    for (letter, column) in line.chars().zip(1..) {
        match letter {
            '#' if quote.is_none() => break,
            '"' | '\'' if quote.is_none() => quote = Some(letter),
            _ if quote == Some(letter) => quote = None,
            _ => {}
        }
        if let Some((name, fix)) =
            describe(letter).filter(|it| !named.contains(it) && named.len() < MAX_NAMED)
        {
            text += &format!("; column {column} holds {name} (U+{:04X}), so {fix}", u32::from(letter));
            named.push((name, fix));
        }
    }
    text
}

fn describe(letter: char) -> Option<(&'static str, &'static str)> {
    Some(match letter {
        '\t' | ' '..='~' => return None,
        '\u{a0}' => ("a no-break space", SPACE),
        '\u{2007}' | '\u{202f}' => ("a narrow no-break space", SPACE),
        '\u{2000}'..='\u{200a}' | '\u{205f}' | '\u{3000}' => ("a typographic space", SPACE),
        '\u{85}' | '\u{2028}' | '\u{2029}' => {
            ("a Unicode line break", "type a plain line break in its place")
        }
        '\u{200b}' | '\u{2060}' => ("a zero-width space", DELETE),
        '\u{feff}' => ("a byte order mark", DELETE),
        '\u{ad}' => ("a soft hyphen", DELETE),
        '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            ("a mark of text direction", DELETE)
        }
        '\u{2010}'..='\u{2015}' => ("a typographic dash", HYPHEN),
        '\u{2212}' => ("a typographic minus sign", HYPHEN),
        '\u{2018}'..='\u{201f}' | '«' | '»' | '′' | '″' | '´' => ("a typographic quote", QUOTES),
        '…' => ("an ellipsis", "write the value out"),
        '\u{ff01}'..='\u{ff5e}' => ("a full-width character", "type the ASCII one in its place"),
        char::REPLACEMENT_CHARACTER => ("bytes that are not UTF-8", "save the file as UTF-8"),
        '\0' => ("a NUL, as in UTF-16 with no byte order mark", "save the file as UTF-8"),
        _ if letter.is_control() => ("a control character", DELETE),
        // The standard library escapes what does not print.
        _ if letter.escape_debug().len() > 1 => ("an invisible character", DELETE),
        _ => return None,
    })
}
