//! A sentence for each gap in a job's figures.

use std::time::Duration;

use gputally_abi::codes::Status;
use gputally_model::report::{Adapter, Gap};
use gputally_proto::v1::{Unseen, UnseenKind as Kind};
use strum::EnumMessage;

/// The kind of a gap, and its sentence.
pub fn unseen(gap: &Gap) -> Unseen {
    let (kind, description) = match gap {
        Gap::NoRuntime => (
            Kind::NoRuntime,
            "No process used a runtime that gputally measures (MPI, OpenMP, CUDA, HIP or OpenCL). A process also goes \
             unmeasured if it is linked statically, runs briefly on GCC's OpenMP runtime, lacks gputally's environment \
             variables, has a seccomp filter of its own, or has a very low limit on open files or file size. \
             Set GPUTALLY_DEBUG=1 to have such a process say why."
                .to_owned(),
        ),
        Gap::RanksElsewhere { here, total } => (
            Kind::RanksElsewhere,
            format!("The figures cover {here} of {total} ranks; the others were not seen on this node."),
        ),
        Gap::Adapter { adapter, processes: count } => (Kind::Adapter, of_adapter(adapter, *count)),
        Gap::Dropped { what, count } => (Kind::Dropped, format!("{}: {count}.", what.get_documentation().unwrap_or_default())),
        Gap::LevelStates(count) => (
            Kind::Level,
            format!("{} ran at level states, which leaves out device work; GPUTALLY_LEVEL=full measures it.", processes(*count)),
        ),
        Gap::WithoutShim(count) => (
            Kind::WithoutShim,
            format!("Only a driver saw {}, whose time was not measured from inside.", processes(*count)),
        ),
        Gap::EndedInInit(count) => (
            Kind::EndedInInit,
            format!("{} ended inside MPI_Init, before measuring began.", processes(*count)),
        ),
        Gap::Untraced(device) => (
            Kind::UntracedDevice,
            format!("A process used {device} without tracing it; that work is in no figure. Causes include level states, \
                 an API with no adapter, and a libOpenCL.so without layers, such as the CUDA toolkit's."),
        ),
        Gap::UnknownDeviceTime { device, time, forced } => {
            let why = if *forced { "they came too late to be kept" } else { "they were not all reported" };
            (
                Kind::UnknownDeviceTime,
                format!("For {}, times of work on {device} may be missing: {why}.", seconds(*time)),
            )
        }
        Gap::EstimatedDeviceTime { device, time } => (
            Kind::EstimatedDeviceTime,
            format!(
                "Of the busy time of {device}, {} is a sum of durations, and may be too high.",
                seconds(*time)
            ),
        ),
        Gap::Refused { count, reason } => (
            Kind::RefusedSegments,
            format!("The daemon refused the measurements of {}: {}.", processes(*count), clause(reason)),
        ),
        Gap::DaemonDown(time) => (
            Kind::DaemonDown,
            format!(
                "No daemon was watching for {}. Processes that lived through it lost no host time and no counts; \
                 any that began and ended within it are in no figure, and nor are the driver's samples.",
                seconds(*time)
            ),
        ),
        Gap::NotFoundAgain(count) => (
            Kind::DaemonDown,
            format!("The figures of {} stop at the last checkpoint before the daemon's restart.", processes(*count)),
        ),
        Gap::UnreadableCheckpoint(what) => (
            Kind::DaemonDown,
            format!("Part of the job's checkpoint could not be read at a restart, and what it held is lost: {what}."),
        ),
        Gap::CutShort => (
            Kind::DaemonDown,
            "The figures stop at the job's last checkpoint: the node or the daemon went down while it ran.".to_owned(),
        ),
        Gap::MayHaveMissedProcesses => (
            Kind::MissedProcesses,
            "Some short processes may be in no figure: they started while the daemon was stopped or could not \
             keep up, or their limit on open files was too low to register."
                .to_owned(),
        ),
        Gap::StillRunning(count) => (
            Kind::StillRunning,
            format!("{} outlived the command; the figures stop at the command's end.", processes(*count)),
        ),
    };
    Unseen { kind: kind.into(), description }
}

fn of_adapter(adapter: &Adapter, count: u64) -> String {
    let runtime = adapter.runtime.traits().name;
    let how = match adapter.status {
        Status::Active => "measured",
        Status::Partial => "measured only in part",
        Status::Failed => "not measured",
        Status::SteppedAside => "left to another tool",
    };
    format!("{runtime} was {how} in {}: {}.", processes(count), clause(&adapter.reason))
}

fn processes(count: u64) -> String {
    crate::text::counted(count, "process", "processes")
}

fn seconds(time: Duration) -> String {
    format!("{:.3} s", time.as_secs_f64().max(0.001))
}

fn clause(reason: &str) -> &str {
    reason.trim_end_matches('.')
}

#[cfg(test)]
mod tests {
    use gputally_model::report::{Dropped, Drops};

    use super::*;

    #[test]
    fn each_kind_of_drop_has_a_sentence() {
        let sentence = |what| unseen(&Gap::Dropped { what, count: 2 }).description;
        assert_eq!(sentence(Dropped::Threads), "Threads whose calls are in no figure: 2.");
        for text in Drops::default().iter().map(|(what, _)| sentence(what)) {
            assert!(
                text.starts_with(char::is_uppercase) && !text.contains(['\n']) && !text.contains(".:"),
                "{text}"
            );
        }
    }
}
