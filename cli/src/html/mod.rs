//! A job's report as one web page. It has no script, and its policy lets it load nothing.

mod chart;
mod figure;
mod tables;

use gputally_proto::v1::Job;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::figure::{At, fraction};
use crate::view::text::{counted, escaped, time};
use crate::view::verdict::Tone;
use crate::view::{self, tree};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub fn page(job: &Job) -> String {
    let job = &*view::nodes::with_placed_devices(job);
    let whole = if job.window_seconds.is_some() { ", over the whole job" } else { "" };
    let sections = [
        ("Efficiency".to_owned(), efficiency(job)),
        ("Nodes".to_owned(), tables::nodes(job)),
        (format!("Timeline{whole}"), chart::timeline(job).or_else(|| unmerged(job))),
        (
            format!("{}{whole}", if job.local_ranks > 0 { "Ranks" } else { "Processes" }),
            tables::processes(job),
        ),
        ("Devices".to_owned(), tables::devices(job)),
        ("Transfers".to_owned(), tables::transfers(job)),
        ("Energy".to_owned(), tables::energy(job)),
        (format!("Regions{whole}"), tables::regions(job)),
    ];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "gputally: " (escaped(&job.id)) }
                link rel="icon" href="data:,";
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { main {
                (heading(job))
                (verdict(job))
                @for (title, body) in sections {
                    @if let Some(body) = body { section { h2 { (title) } (body) } }
                }
                @if !job.unseen.is_empty() {
                    section #unseen {
                        h2 { "Not seen" }
                        ul { @for gap in &job.unseen { li { (prose(&escaped(&gap.description))) } } }
                    }
                }
                footer { "gputally " (env!("CARGO_PKG_VERSION")) ". A dash is a figure that is unknown or does not apply." }
            } }
        }
    };
    page.into_string() + "\n"
}

fn unmerged(job: &Job) -> Option<Markup> {
    (!job.nodes.is_empty())
        .then(|| html! { p.faint { "Timelines are not merged; each node's own page has one." } })
}

/// What stands between backquotes is set as code.
fn prose(text: &str) -> Markup {
    if !text.matches('`').count().is_multiple_of(2) {
        return html! { (text) };
    }
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn heading(job: &Job) -> Markup {
    let facts = view::allocation::facts(job);
    html! {
        header {
            h1 { "Job " (escaped(&job.id)) " " small { "on " (escaped(&job.hostname)) } }
            p.command { code { (escaped(&job.command)) } }
            p.faint {
                @if let Some(start) = job.start_time { "Started " (time(start)) "; " }
                (view::report::outline(job))
                @if !facts.is_empty() { "; " (facts.trim()) }
            }
        }
    }
}

fn verdict(job: &Job) -> Markup {
    let Some(verdict) = &job.verdict else { return html! {} };
    let tone = match view::verdict::tone(job) {
        Tone::Bad => "bad",
        Tone::Poor => "poor",
        Tone::Plain => "plain",
        Tone::Good => "good",
    };
    let sentence = |text: &str| {
        let (text, first) =
            (escaped(text), text.chars().next().is_some_and(|first| first.is_ascii_lowercase()));
        if first { format!("{}{}.", text[..1].to_uppercase(), &text[1..]) } else { text + "." }
    };
    html! {
        section #verdict class=(tone) {
            h2 { (view::verdict::kind(job).replace('_', " ")) }
            p { (prose(&sentence(&verdict.reason))) }
            @if !verdict.advice.is_empty() { p { strong { "Try: " } (prose(&escaped(&verdict.advice))) "." } }
            @if let Some(ids) = view::verdict::idle_devices(job) { p { strong { "Idle: " } (escaped(&ids)) } }
            @if !job.unseen.is_empty() {
                p.faint {
                    "The figures have " (counted(job.unseen.len() as u64, "gap", "gaps")) ": see "
                    a href="#unseen" { "what was not seen" } "."
                }
            }
        }
    }
}

fn efficiency(job: &Job) -> Option<Markup> {
    let (nodes, at) = (tree::nodes(&job.efficiency?), At::root().field("efficiency"));
    (!nodes.is_empty()).then(|| {
        html! {
            table.tree {
                @for node in &nodes {
                    tr.root[node.depth == 0] {
                        th scope="row" style={ "--depth:" (node.depth) } { (node.name) }
                        (at.cell(node.field, Some(node.value), fraction))
                        td.wide { div.bar { i.level style={ "width:" (format!("{:.1}%", node.value * 100.0)) } {} } }
                        td.hint { (node.hint) }
                    }
                }
            }
            p.faint {
                "1 is ideal, and each is the product of those under it."
                @if nodes.iter().any(|node| node.field == "deviceOffload") {
                    " Where the GPUs are kept busy, a low offload figure is no loss."
                }
            }
        }
    })
}
