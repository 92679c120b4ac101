//! Slurm's host lists: `n[01-04,07],login2`.

use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};

const MAX_NODES: usize = 1 << 16;
/// A host name, a colon and a port.
const MAX_NAME_LEN: usize = 260;

/// The names in order, each once. They keep their ports, and an IPv6 address its brackets.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let (mut names, mut depth) = (Vec::new(), 0);
    let items = list.split(|letter: char| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        depth == 0 && (letter == ',' || letter.is_whitespace())
    });
    for item in items.filter(|item| !item.is_empty()) {
        names.extend(expand_item(item).with_context(|| format!("cannot read \"{item}\" as nodes"))?);
        ensure!(names.len() <= MAX_NODES, "the list has over {MAX_NODES} nodes");
    }
    ensure!(!names.is_empty(), "the list names no node; write it like n[01-04,07],login2");
    Ok(names.into_iter().unique().collect())
}

fn expand_item(item: &str) -> Result<Vec<String>> {
    ensure!(item.len() <= MAX_NAME_LEN || item.contains('['), "it is too long for a name");
    let (mut names, mut rest) = (vec![String::new()], item);
    while !rest.is_empty() {
        let (text, ranges) = rest.split_once('[').map_or((rest, None), |(text, after)| (text, Some(after)));
        ensure!(!text.contains(']'), "a ] has no [");
        let endings;
        (endings, rest) = match ranges.map(|after| after.split_once(']')) {
            None => (vec![String::new()], ""),
            Some(None) => bail!("a [ has no ]; quote the list, to keep it from the shell"),
            Some(Some((address, after))) if address.contains(':') => (vec![format!("[{address}]")], after),
            Some(Some((ranges, after))) => (numbers(ranges)?, after),
        };
        ensure!(names.len() * endings.len() <= MAX_NODES, "it has over {MAX_NODES} nodes");
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        ensure!(
            longest(&names) + text.len() + longest(&endings) <= MAX_NAME_LEN,
            "it is too long for a name"
        );
        names = iproduct!(&names, &endings).map(|(name, end)| format!("{name}{text}{end}")).collect();
    }
    Ok(names)
}

/// A range's numbers are as wide as its first.
fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number =
            |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+') && text.len() <= 10);
        let (from, to) =
            number(first).zip(number(last)).with_context(|| format!("\"{range}\" is no number or range"))?;
        ensure!(from <= to, "the range {range} runs backwards");
        ensure!(all.len() + ((to - from) as usize) < MAX_NODES, "it has over {MAX_NODES} nodes");
        all.extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn lists_expand_as_slurms_do() {
        for (list, names) in [
            ("n[08-10,7],login2", "n08 n09 n10 n7 login2"),
            ("r[1-2]n[9-10].ib:81", "r1n9.ib:81 r1n10.ib:81 r2n9.ib:81 r2n10.ib:81"),
            ("a b\na,,[::1]:81", "a b [::1]:81"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn a_bad_list_is_refused_with_its_cause() {
        for (list, cause) in [
            (" ", "names no node"),
            ("n[1-", "has no ]"),
            ("n1]", "has no ["),
            ("n[]", "no number"),
            ("n[a-c]", "no number"),
            ("n[4-1]", "backwards"),
            ("n[0-4000000000]", "over 65536"),
            ("n[0-999][0-999]", "over 65536"),
        ] {
            let said = format!("{:#}", expand(list).unwrap_err());
            assert!(said.contains(cause), "{list}: {said}");
        }
    }

    #[test]
    fn fuzz_host_lists() {
        let words =
            ["n", "[", "]", ",", "-", "0", "1", "9", "07", "[1-3]", "[8-11,2]", ":", " ", "é", "4294967295"];
        gputally_fuzz::explore(5000, |input| {
            let Ok(names) = expand(&String::from_utf8_lossy(&gputally_fuzz::text(input, &words))) else {
                return;
            };
            assert!((1..=MAX_NODES).contains(&names.len()));
            assert!(names.iter().all(|name| (1..=MAX_NAME_LEN).contains(&name.len())), "{names:?}");
            assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
            if names.iter().all(|name| !name.contains('[')) {
                assert_eq!(expand(&names.join(",")).unwrap(), names);
            }
        });
    }
}
