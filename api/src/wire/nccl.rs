//! Which NCCL operations a process has entered.

use gputally_model::nccl_state::{NcclCollective, NcclCommunicator};
use gputally_proto::v1 as pb;

pub(super) fn communicator(communicator: &NcclCommunicator) -> pb::NcclCommunicator {
    let NcclCommunicator {
        id,
        ref name,
        rank,
        size,
        entered,
        waited_past,
        ref recent,
        same_as,
        has_open_message,
        is_captured,
        is_freed,
    } = *communicator;
    let recent = recent.iter().map(|&NcclCollective { ref operation, count, ref element, root }| {
        pb::NcclCollective { operation: operation.to_string(), count, element: element.to_string(), root }
    });
    pb::NcclCommunicator {
        id,
        name: name.to_string(),
        rank,
        size,
        entered,
        waited_past,
        recent: recent.collect(),
        same_as,
        open_message: has_open_message,
        captured: is_captured,
        freed: is_freed,
    }
}

pub(super) fn decode_communicator(communicator: &pb::NcclCommunicator) -> NcclCommunicator {
    let pb::NcclCommunicator {
        id,
        ref name,
        rank,
        size,
        entered,
        waited_past,
        ref recent,
        same_as,
        open_message,
        captured,
        freed,
    } = *communicator;
    let recent = recent.iter().map(|&pb::NcclCollective { ref operation, count, ref element, root }| {
        NcclCollective { operation: operation.as_str().into(), count, element: element.as_str().into(), root }
    });
    NcclCommunicator {
        id,
        name: name.as_str().into(),
        rank,
        size,
        entered,
        waited_past,
        recent: recent.collect(),
        same_as,
        has_open_message: open_message,
        is_captured: captured,
        is_freed: freed,
    }
}
