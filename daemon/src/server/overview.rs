//! The node as an operator sees it, for readers within this process.

use gputally_proto::v1 as pb;

use super::access::Caller;
use super::messages;
use crate::handles::Handles;
use crate::snapshot::Snapshot;

/// The node, and the snapshot's devices in its order.
pub fn overview(handles: &Handles, snapshot: &Snapshot) -> (pb::Node, Vec<pb::Device>) {
    let caller = &Caller::ROOT;
    let devices = snapshot.devices.iter().map(|device| messages::device(snapshot, device, caller));
    (messages::node(handles, snapshot, caller), devices.collect())
}
