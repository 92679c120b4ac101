//! Writes `cli/code-order.ld` from the functions that a daemon calls, first on an idle node and then with jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::daemon::Node;
use crate::support::{compile, finish, gputally, repo, scratch};

/// Long enough for everything that the daemon does once a minute.
const PHASE: Duration = Duration::from_secs(65);
/// The identifiers that a pattern keeps from each end of a long name.
const KEPT_IDENTIFIERS: usize = 5;
const HEAD: &str = "\
/* Written by `make code-order`. Puts the functions that the daemon calls together, those of an idle node first.
   The kernel maps a program's code in blocks of 64 KiB or more, so unused code among them would take memory. */
SECTIONS {
  .text.daemon : {
    *crt*.o(.text)
";

pub fn write() {
    let directory = scratch();
    let [functions, calls] = ["functions", "calls"].map(|name| directory.path().join(name));
    let names = function_names();
    fs::write(&functions, Vec::from_iter(names.keys().map(|offset| format!("{offset:x}"))).join("\n"))
        .unwrap();
    let mut node = Node::with_daemon(|command| {
        command.env("LD_PRELOAD", compile("../bench/trace.c", &["-shared", "-fPIC"]));
        command.env("TRACE_FUNCTIONS", &functions).env("TRACE_CALLS", &calls);
    });
    let (mut script, mut listed) = (HEAD.to_owned(), BTreeSet::new());
    for writers in [0, 32] {
        node.add_writers(writers, 10);
        node.run_for(PHASE);
        let bytes = fs::read(&calls).unwrap();
        let called = bytes.as_chunks().0.iter().flat_map(|&offset| &names[&u64::from_ne_bytes(offset)]);
        let patterns = BTreeSet::from_iter(called.map(|name| pattern(name)));
        script.push_str("    *(\n");
        patterns.difference(&listed).for_each(|pattern| writeln!(script, "      {pattern}").unwrap());
        script.push_str("    )\n");
        listed = patterns;
    }
    fs::write(repo("cli/code-order.ld"), script + "  }\n} INSERT AFTER .text;\n").unwrap();
}

/// The names of the program's functions, by their offsets.
fn function_names() -> BTreeMap<u64, Vec<String>> {
    let symbols = finish(Command::new("nm").arg("--print-size").arg(gputally().get_program())).succeeded();
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for line in symbols.stdout.lines() {
        if let [offset, _, "t" | "T" | "W", name] = Vec::from_iter(line.split(' '))[..] {
            names.entry(u64::from_str_radix(offset, 16).unwrap()).or_default().push(name.to_owned());
        }
    }
    names
}

/// Matches a function's section in other builds too, where the hashes and back references in a Rust name differ.
fn pattern(name: &str) -> String {
    let Some((start, _)) = name.split_once("Cs").filter(|_| name.starts_with("_R")) else {
        return format!(".text*.{}*", name.split('.').next().unwrap());
    };
    let mut identifiers = identifiers(&name[start.len()..]);
    if identifiers.len() > 2 * KEPT_IDENTIFIERS {
        identifiers.drain(KEPT_IDENTIFIERS..identifiers.len() - KEPT_IDENTIFIERS);
    }
    format!(".text*.{start}Cs*{}*", identifiers.join("*"))
}

/// The identifiers in the rest of a mangled name, where each follows its length.
fn identifiers(mut rest: &str) -> Vec<&str> {
    let mut found = Vec::new();
    while let Some(first) = rest.chars().next() {
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let number_end = rest[1..].find(|it: char| !it.is_ascii_alphanumeric()).map(|at| at + 2);
        let skipped = match first {
            // A hash, a counter or a back reference ends with an underscore.
            's' | 'B' => number_end.filter(|&end| end <= 14).unwrap_or(1),
            '1'..='9' => {
                let start = digits + usize::from(rest[digits..].starts_with('_'));
                let end = start + rest[..digits].parse::<usize>().unwrap();
                found.extend(rest.get(start..end));
                end
            }
            '.' => rest.len(),
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
    found
}
