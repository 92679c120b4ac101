//! Who waits for whom.

use gputally_model::process_facts::Place;
use gputally_model::verdict::{Diagnosis, DiagnosisKind, WaitGroup};
use gputally_proto::v1 as pb;

/// A diagnosis. A merge makes its own from the evidence, so there is no way back.
pub fn diagnosis(Diagnosis { kind, groups, omitted_processes, culprit_ranks }: &Diagnosis) -> pb::Diagnosis {
    let kind = match kind {
        DiagnosisKind::Deadlock => pb::DiagnosisKind::Deadlock,
        DiagnosisKind::CollectiveMismatch => pb::DiagnosisKind::CollectiveMismatch,
        DiagnosisKind::CollectiveHung => pb::DiagnosisKind::CollectiveHung,
        DiagnosisKind::PeerGone => pb::DiagnosisKind::PeerGone,
        DiagnosisKind::BlockerStill => pb::DiagnosisKind::BlockerStill,
        DiagnosisKind::BlockerAtWork => pb::DiagnosisKind::BlockerAtWork,
        DiagnosisKind::BlockerWaits => pb::DiagnosisKind::BlockerWaits,
        DiagnosisKind::Matched => pb::DiagnosisKind::Matched,
        DiagnosisKind::Incomplete => pb::DiagnosisKind::Incomplete,
    };
    pb::Diagnosis {
        kind: kind.into(),
        groups: groups.iter().cloned().map(group).collect(),
        omitted_processes: *omitted_processes,
        culprit_ranks: culprit_ranks.clone(),
    }
}

fn group(group: WaitGroup) -> pb::WaitGroup {
    let WaitGroup {
        ranks,
        pids,
        description,
        call,
        operation,
        communicator,
        peer,
        tag,
        number,
        place: at,
        is_culprit,
    } = group;
    let (call, operation, place) = (call.to_string(), operation.to_string(), at.as_ref().map(place));
    pb::WaitGroup {
        ranks,
        pids,
        description,
        call,
        operation,
        communicator,
        peer,
        tag,
        number,
        place,
        culprit: is_culprit,
    }
}

pub(super) fn place(Place { function, file, line, module, address }: &Place) -> pb::Place {
    let [function, file, module] = [function, file, module].map(ToString::to_string);
    pb::Place { function, file, line: *line, module, address: *address }
}

/// The inverse of `place`.
pub fn decode_place(pb::Place { function, file, line, module, address }: &pb::Place) -> Place {
    let [function, file, module] = [function, file, module].map(|text| text.as_str().into());
    Place { function, file, line: *line, module, address: *address }
}
