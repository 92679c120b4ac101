//! The nodes of a merged report.

use gputally_api::fields::{Efficiency, rows};
use gputally_proto::v1::NodePart;

use super::table::Column::{Node, Text};
use super::table::Table;
use super::text::{INDENT, or_absent};

pub(super) fn table<'a>(nodes: impl IntoIterator<Item = &'a NodePart>) -> String {
    let table = Table::new(INDENT, nodes).column(Node, |node| &node.name);
    table.fields(rows::NODE).fields(Efficiency::SUMMARY).column(Text("Own verdict"), own_verdict).to_string()
}

pub fn own_verdict(node: &NodePart) -> String {
    if !node.problem.is_empty() {
        return "(no report)".to_owned();
    }
    or_absent(node.verdict, |_| node.verdict().as_str_name().trim_start_matches("VERDICT_KIND_").to_owned())
}
