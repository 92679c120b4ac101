//! A job's report as one web page. The page has no script, and its security policy lets it load nothing.

mod chart;
mod sections;
mod table;

use gputally_api::fields::Efficiency;
use gputally_proto::v1::Job;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::view::text::{counted, escaped, time};
use crate::view::verdict::Severity;
use crate::view::{self, tree};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub fn page(job: &Job) -> String {
    let whole = if job.window_seconds.is_some() { ", over the whole job" } else { "" };
    let processes = if job.local_ranks > 0 { "Ranks" } else { "Processes" };
    let not_merged = job
        .nodes
        .first()
        .map(|_| html! { p.faint { "Timelines are not merged; each node's own page has one." } });
    let overview = [
        ("Stacks".to_owned(), sections::stacks(job)),
        ("Efficiency".to_owned(), efficiency(job)),
        ("Nodes".to_owned(), sections::nodes(job)),
        (format!("Timeline{whole}"), chart::timeline(job).or(not_merged)),
        (format!("{processes}{whole}"), sections::processes(job)),
    ];
    let costs = view::costs::tables(job).map(|(title, list, first, rows)| {
        (format!("{title}{whole}"), sections::costs(job, list, first, rows))
    });
    let details = [
        (format!("Totals{whole}"), sections::totals(job)),
        ("Allocation".to_owned(), sections::allocation(job)),
        ("Device time".to_owned(), sections::device_time(job)),
        ("Device data".to_owned(), sections::device_data(job)),
        (format!("Regions{whole}"), sections::regions(job)),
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
                @for (title, body) in overview.into_iter().chain(costs).chain(details) {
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

/// Sets text between backquotes as code.
fn prose(text: &str) -> Markup {
    if !text.matches('`').count().is_multiple_of(2) {
        return html! { (text) };
    }
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn heading(job: &Job) -> Markup {
    html! {
        header {
            h1 { "Job " (escaped(&job.id)) " " small { "on " (escaped(&job.hostname)) } }
            p.command { code { (escaped(&job.command)) } }
            p.faint {
                @if let Some(start) = job.start_time { "Started " (time(start)) "; " }
                (view::report::outline(job))
                @if let Some(facts) = view::report::scheduler_facts(job) { "; " (escaped(&facts)) }
            }
            @for label in view::report::labels(job) { p.faint { (escaped(&label)) } }
        }
    }
}

fn verdict(job: &Job) -> Markup {
    let Some(verdict) = &job.verdict else { return html! {} };
    let severity = match view::verdict::severity(job) {
        Severity::Bad => "bad",
        Severity::Poor => "poor",
        Severity::Neutral => "plain",
        Severity::Good => "good",
    };
    let sentence = |text: &str| {
        let (text, first) =
            (escaped(text), text.chars().next().is_some_and(|first| first.is_ascii_lowercase()));
        if first { format!("{}{}.", text[..1].to_uppercase(), &text[1..]) } else { text + "." }
    };
    html! {
        section #verdict class=(severity) {
            h2 { (view::verdict::kind(job).replace('_', " ")) }
            p { (prose(&sentence(&verdict.reason))) }
            @for group in view::verdict::groups(job) { p.group { strong { (group.lead) " " } (escaped(&group.text)) } }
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
    let nodes = tree::nodes(job);
    (!nodes.is_empty()).then(|| {
        html! {
            table.tree {
                @for node in &nodes {
                    tr.root[node.depth == 0] {
                        th scope="row" style={ "--depth:" (node.depth) } { (node.field.title) }
                        td data-json=(node.field.path) { (format!("{:.2}", node.value)) }
                        td.wide { div.bar { i.level style=(chart::width(node.value)) {} } }
                        td.hint { (node.field.meaning) }
                    }
                }
            }
            p.faint {
                "1 is ideal, and each is the product of those under it."
                @if Efficiency::OFFLOAD.value(job).is_some() {
                    " Where the GPUs are kept busy, a low offload figure is no loss."
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::view::tests::{job_with_totals_and_a_label, merged_job};

    #[test]
    fn every_total_and_label_is_on_the_page() {
        let (job, expected) = job_with_totals_and_a_label();
        let page = page(&job);
        for words in expected {
            assert!(page.split("<tr>").any(|row| words.iter().all(|word| row.contains(word))), "{words:?}");
        }
        assert!(page.contains("&lt;b&gt;train") && !page.contains('\x1b'));
    }

    #[test]
    fn the_gpus_of_two_nodes_stay_apart_in_the_allocation_and_every_table() {
        let page = page(&Job { allocation: Some(Default::default()), ..merged_job() });
        for name in [">…tition-node1/GPU-5e1f0c30…<", ">…tition-node2/GPU-5e1f0c30…<"] {
            assert_eq!(page.matches(name).count(), 3, "{name}");
        }
    }
}
