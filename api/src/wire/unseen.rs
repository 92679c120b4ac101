//! A sentence for each gap in a job's figures.

use std::time::Duration;

use gputally_abi::codes::Status;
use gputally_model::report::{Adapter, Dropped, Gap};
use gputally_proto::v1::{Unseen, UnseenKind as Kind};

/// The kind of a gap, and its sentence.
pub fn unseen(gap: &Gap) -> Unseen {
    let (kind, description) = match gap {
        Gap::NoRuntime => (
            Kind::NoRuntime,
            "No process used a runtime that gputally measures. One that only asks what devices there are, ran \
             briefly on GCC's OpenMP runtime, is linked statically, was started without the shim's \
             variables, has a seccomp filter of its own, or has a very low limit on open files or file size looks the same. \
             With GPUTALLY_DEBUG=1, the shim says why it stands down."
                .to_owned(),
        ),
        Gap::RanksElsewhere { here, total } => (
            Kind::RanksElsewhere,
            format!("The figures cover {here} of {total} ranks; the others were not seen on this node."),
        ),
        Gap::Adapter { adapter, processes: count } => (Kind::Adapter, of_adapter(adapter, *count)),
        Gap::Dropped { what, count } => (Kind::Dropped, format!("{}: {count}.", dropped(*what))),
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

fn dropped(what: Dropped) -> &'static str {
    match what {
        Dropped::Threads => "Threads whose calls are in no figure",
        Dropped::Devices => "Devices whose work is in no figure",
        Dropped::VendorRecords => "Records that the vendor's library dropped, whose work is in no figure",
        Dropped::Intervals => "Device intervals that were lost, so that counts are exact but times estimated",
        Dropped::CommandTimes => "Device commands without times, which are counted but in no busy time",
        Dropped::Regions => "Begins of regions that had no name, or for which there was no room",
        Dropped::UnmatchedRegions => "Regions that were ended without having begun",
        Dropped::RegionNames => "Names of regions that were too long, and were shortened",
        Dropped::RegionCommands => {
            "Device commands that were launched in regions, but are in no region's figures"
        }
        Dropped::RegionVisits => "Entries into regions that are counted but not timed",
        Dropped::RegionIntervals => {
            "Device intervals that came too fast, so that regions' times are estimated"
        }
        Dropped::RegionDevices => "Devices that a region's figures leave out for lack of room",
        Dropped::PinnedAllocations => "Pinned allocations whose bytes are in no figure",
    }
}

fn processes(count: u64) -> String {
    format!("{count} {}", if count == 1 { "process" } else { "processes" })
}

fn seconds(time: Duration) -> String {
    format!("{:.3} s", time.as_secs_f64().max(0.001))
}

fn clause(reason: &str) -> &str {
    reason.trim_end_matches('.')
}
