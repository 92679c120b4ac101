//! Which texts are secrets by their own form.

use std::ops::Range;

use super::names::Secrecy;
use super::{end_of, is_gap};

/// How the tokens of well-known services begin.
const PREFIXES: &str = "AIza AKIA ASIA dapi dckr_pat_ dop_v1_ gho_ ghp_ ghr_ ghs_ ghu_ github_pat_ gldt- glpat- \
    glptt- glrt- gsk_ hf_ hvs. lsv2_ npm_ nvapi- pypi- r8_ rk_live_ sk- sk_live_ sk_test_ wandb_v1_ xai- xapp- \
    xoxa- xoxb- xoxp- ya29.";
/// Generated secrets are at least this long.
const SHORTEST_RANDOM: usize = 16;

pub(super) fn is_secret(value: &str, secrecy: Secrecy) -> bool {
    let is_path = ["/", "./", "../", "~/"].iter().any(|start| value.starts_with(start)) && !is_random(value)
        || [".json", ".pem", ".key", ".txt", ".yaml", ".yml"].iter().any(|end| value.ends_with(end));
    match secrecy {
        _ if ["true", "false", "none", "null"].iter().any(|it| value.eq_ignore_ascii_case(it)) => false,
        Secrecy::Always => true,
        Secrecy::UnlessPath => !is_path,
        Secrecy::UnlessPlain => !is_path && value.parse::<u8>().is_err(),
        Secrecy::IfRandom => !is_path && is_random(value),
    }
}

/// Names that people make up have short words, or no digits among their letters.
fn is_random(text: &str) -> bool {
    let is_mixed =
        |run: &str| run.len() >= 10 && run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
    let is_uuid = text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    text.len() >= SHORTEST_RANDOM && (is_uuid || runs(text).any(is_mixed))
}

fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric())
}

pub(super) fn is_known_token(word: &str) -> bool {
    let is_generated = |rest: &str| is_random(rest) || runs(rest).any(|run| run.len() >= SHORTEST_RANDOM);
    let is_web_token = || word.starts_with("eyJ") && word.matches('.').count() >= 2;
    word.len() > SHORTEST_RANDOM
        && (PREFIXES.split(' ').filter_map(|prefix| word.strip_prefix(prefix)).any(is_generated)
            || is_web_token())
}

/// The credentials of a URL whose authority is at `start`: the password, and the user too if that is a token.
pub(super) fn in_url(text: &str, start: usize) -> Option<Range<usize>> {
    let url = &text[start..end_of(text, start, |letter| is_gap(letter) || letter == '"')];
    let url = url.split("://").next()?;
    let authority = url.split('/').next()?;
    // People do not escape the slashes in a password.
    let is_port = |port: &str| port.bytes().all(|byte| byte.is_ascii_digit());
    let has_password = authority.rsplit_once(':').is_some_and(|(_, rest)| !is_port(rest));
    let end = authority.rfind('@').or_else(|| url.find('@').filter(|_| has_password))?;
    // An image's digest.
    if url[end..].starts_with("@sha256:") {
        return None;
    }
    let user = url[..end].split(':').next()?;
    if is_random(user) || is_known_token(user) {
        return Some(start..start + end);
    }
    (user.len() < end).then_some(start + user.len() + 1..start + end)
}
