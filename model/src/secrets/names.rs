//! Which names of options, variables and fields stand for a secret.

/// When a name's value is a secret.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Secrecy {
    Always,
    /// Unless it is a path, as in `--private-key node.pem`.
    UnlessPath,
    /// Unless it is a path or a small number, as in `--pass 2`.
    UnlessPlain,
    /// Only if it looks generated.
    IfRandom,
}

/// Every name that stands for a secret contains one of these.
const STEMS: &str = "pass pw secret token key auth cred bearer cookie jwt pat sig psk";
const PASSWORDS: [&str; 4] = ["password", "passwd", "passphrase", "secret"];
/// The last word of a name that tells about a secret, and does not hold it.
const ABOUT: &str = "budget count dim dir dropout encoding endpoint env expiry fd field file filename format header \
    id ids idx index len length level limit method mode name path policy prefix prompt provider ratio size stdin \
    timeout ttl type uri url var";
/// What comes before "token" where that is a piece of a language model's text.
const TEXT_TOKENS: &str = "audio blank boi bos class cls d end eod eoi eos eot first image initializer input instance last n output \
    mask max min modifier new next num pad padding per placeholder sep separator special start stop think trigger \
    unk video";
/// What comes before "pass" where that is no password.
const OTHER_PASSES: &str =
    "backward band by com encom first forward high low multi one over second single sur two";
/// What comes before "key" where that opens something, and where it only looks something up.
const SECRET_KEYS: &str = "access account admin anthropic api app application auth aws azure client comet consumer \
    encryption gemini hf hmac kaggle licence license master neptune ngc openai private secret session shared \
    signing storage subscription wandb";
const LOOKUP_KEYS: &str = "answer cache column data foreign group image index input json label metric output \
    partition primary prompt public reward sort target text";

pub(super) fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

pub(super) fn secrecy(name: &str) -> Option<Secrecy> {
    let lower = name.to_ascii_lowercase();
    if !STEMS.split(' ').any(|stem| lower.contains(stem)) {
        return None;
    }
    let words = words(name);
    let (last, earlier) = words.split_last()?;
    let before = earlier.last().map_or("", String::as_str);
    let is_password = |word: &String| PASSWORDS.iter().any(|it| word.trim_end_matches('s').ends_with(it));
    let is_variable = !name.starts_with('-') && !name.bytes().any(|byte| byte.is_ascii_lowercase());
    Some(match last.as_str() {
        _ if has(ABOUT, last) => return None,
        _ if words.iter().any(is_password) => Secrecy::Always,
        "token" if has(TEXT_TOKENS, before) => return None,
        "key" if has(LOOKUP_KEYS, before) => return None,
        "key" | "keys" if has(SECRET_KEYS, before) => Secrecy::UnlessPath,
        "key" if is_variable => Secrecy::UnlessPlain,
        "authorization" | "bearer" | "cookie" | "jwt" | "psk" => Secrecy::Always,
        "tokens" if has(SECRET_KEYS, before) => Secrecy::UnlessPlain,
        word if word
            .strip_suffix("pass")
            .is_some_and(|kind| has(OTHER_PASSES, if kind.is_empty() { before } else { kind })) =>
        {
            return None;
        }
        word if word.ends_with("pass") => Secrecy::UnlessPlain,
        "pw" | "pwd" | "auth" | "credential" | "credentials" | "creds" => Secrecy::UnlessPlain,
        "pat" if is_variable => Secrecy::UnlessPlain,
        "key" | "keys" | "pat" | "sig" | "signature" => Secrecy::IfRandom,
        word if word.ends_with("token") => Secrecy::Always,
        word if word.strip_suffix("key").is_some_and(|kind| has(SECRET_KEYS, kind)) => Secrecy::UnlessPath,
        _ if earlier.iter().any(|word| word == "token" || word == "key") => Secrecy::IfRandom,
        _ => return None,
    })
}

/// Whether an option such as `--no-password` takes no value, so that the next word is something else.
pub(super) fn is_switch(name: &str) -> bool {
    words(name).first().is_some_and(|first| has("ask no prompt skip without", first))
}

/// The words of `db.adminPassword2` or `--api_key`, in lower case and without digits.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut was_lower) = (String::new(), false);
    for letter in name.chars() {
        if was_lower && letter.is_ascii_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_ascii_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
        was_lower = letter.is_ascii_lowercase();
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}
