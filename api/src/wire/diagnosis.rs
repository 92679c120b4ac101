//! Who waits for whom.

use gputally_model::process_facts::Place;
use gputally_model::verdict::{Diagnosis, DiagnosisKind, WaitGroup};
use gputally_proto::v1 as pb;

use super::convert::{Wire, messages};

messages! {
    Place => pb::Place { function, file, line, module, address };
    WaitGroup => pb::WaitGroup {
        ranks, pids, description, call, operation, communicator, peer, tag, number, place, is_culprit: culprit
    };
}

/// A diagnosis. A merge makes its own from the evidence, so there is no way back.
pub fn diagnosis(Diagnosis { kind, groups, omitted_processes, culprit_ranks }: &Diagnosis) -> pb::Diagnosis {
    let kind = match kind {
        DiagnosisKind::Deadlock => pb::DiagnosisKind::Deadlock,
        DiagnosisKind::CollectiveMismatch => pb::DiagnosisKind::CollectiveMismatch,
        DiagnosisKind::CollectiveHung => pb::DiagnosisKind::CollectiveHung,
        DiagnosisKind::DevicesSpin => pb::DiagnosisKind::DevicesSpin,
        DiagnosisKind::PeerGone => pb::DiagnosisKind::PeerGone,
        DiagnosisKind::BlockerStill => pb::DiagnosisKind::BlockerStill,
        DiagnosisKind::BlockerAtWork => pb::DiagnosisKind::BlockerAtWork,
        DiagnosisKind::BlockerWaits => pb::DiagnosisKind::BlockerWaits,
        DiagnosisKind::Matched => pb::DiagnosisKind::Matched,
        DiagnosisKind::Incomplete => pb::DiagnosisKind::Incomplete,
    };
    pb::Diagnosis {
        kind: kind.into(),
        groups: groups.encode(),
        omitted_processes: *omitted_processes,
        culprit_ranks: culprit_ranks.clone(),
    }
}

/// A place in a program.
pub fn decode_place(place: &pb::Place) -> Place {
    Place::decode(place)
}
