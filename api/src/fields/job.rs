//! The figures of a whole job.

use gputally_proto::v1::Job;

use super::field::Shown::{Always, IfPositive};
use super::field::{SharedMetric, epoch_seconds, fields};

fields! {
    /// A job's totals. Every output lists each one that the job has; `/metrics` lists those that name a metric.
    TOTALS: Job = |job|
    CPU_TIME: "CPU time", Seconds, "/resources/cpuSeconds", job.resources?.cpu_seconds,
        "The job's user and system time", metric("gputally_job_cpu_seconds_total");
    SAMPLED_CPU: "On CPU", Seconds, "/totals/cpuSeconds", job.totals?.cpu_seconds,
        "Time on a CPU while measured", metric("gputally_job_measured_cpu_seconds_total");
    RUN_QUEUE: "CPU wait", Seconds, "/totals/runQueueSeconds", job.totals?.run_queue_seconds,
        "Time that threads were ready to run but had no CPU", metric("gputally_job_run_queue_seconds_total");
    SUSPENDED: "Suspended", Seconds, "/suspendedSeconds", job.suspended_seconds,
        "Time stopped or frozen, which no other figure includes", shown(IfPositive), metric("gputally_job_suspended_seconds_total");
    HOST_MEMORY: "Host memory", Bytes, "/resources/memoryBytes", job.resources?.memory_bytes,
        "The job's host memory now", metric("gputally_job_memory_bytes");
    PEAK_HOST_MEMORY: "Peak host memory", Bytes, "/resources/peakMemoryBytes", job.resources?.peak_memory_bytes,
        "The most host memory at any reading";
    PEAK_PINNED_MEMORY: "Peak pinned memory", Bytes, "/totals/peakPinnedBytes", job.totals?.peak_pinned_bytes,
        "The most pinned host memory held at once", shown(IfPositive);
    THREADS: "Threads", Count, "/totals/threads", job.totals?.threads,
        "Each process's most measured threads at once, added up", shown(IfPositive), metric("gputally_job_threads");
    GPU_LAUNCH: "GPU API launch", Seconds, "/totals/gpuLaunch/seconds", job.totals?.gpu_launch?.seconds,
        "All threads' time in calls that launch kernels";
    GPU_COPY: "GPU API copy", Seconds, "/totals/gpuCopy/seconds", job.totals?.gpu_copy?.seconds,
        "All threads' time in calls that copy, fill or map";
    GPU_SYNC: "GPU API sync", Seconds, "/totals/gpuSync/seconds", job.totals?.gpu_sync?.seconds,
        "All threads' time in calls that wait for a GPU";
    GPU_MEMORY: "GPU API memory", Seconds, "/totals/gpuMemory/seconds", job.totals?.gpu_memory?.seconds,
        "All threads' time in calls that allocate or free";
    GPU_COMPILE: "GPU API compile", Seconds, "/totals/gpuCompile/seconds", job.totals?.gpu_compile?.seconds,
        "All threads' time in calls that compile or load kernels";
    GPU_OTHER: "GPU API other", Seconds, "/totals/gpuOther/seconds", job.totals?.gpu_other?.seconds,
        "All threads' time in other GPU calls";
    STARTUP: "Start-up", Seconds, "/totals/startupSeconds", job.totals?.startup_seconds,
        "The longest time until MPI_Init returned; in no other figure";
    SHUTDOWN: "Shut-down", Seconds, "/totals/shutdownSeconds", job.totals?.shutdown_seconds,
        "The longest time from MPI_Finalize on; in no other figure";
    LOCK_WAIT: "Lock wait", Seconds, "/totals/startupLock/seconds", job.totals?.startup_lock?.seconds,
        "Time spent waiting for the GPU start-up lock";
    LOCK_REQUESTS: "Lock requests", Count, "/totals/startupLock/calls", job.totals?.startup_lock?.calls,
        "Requests for the GPU start-up lock";
    GPU_BUFFER_CALLS: "MPI on GPU buffers", Count, "/totals/mpiDeviceBufferCalls", job.totals?.mpi_device_buffer_calls,
        "MPI calls whose buffer was GPU memory";
}

fields! {
    /// A job's length and size.
    OVERVIEW: Job = |job|
    START_TIME: "Start time", Seconds, "", epoch_seconds(job.start_time),
        "When the job was first seen at work", metric("gputally_job_start_time_seconds");
    VERDICT_START_TIME: "Verdict start time", Seconds, "", epoch_seconds(job.verdict.as_ref()?.since),
        "When the job got its present verdict", metric("gputally_job_verdict_start_time_seconds");
    ELAPSED: "Elapsed", Seconds, "/elapsedSeconds", job.elapsed_seconds, "The time that the figures cover", shown(Always);
    PROCESSES: "Procs", Count, "/processCount", job.process_count,
        "Processes that have used a runtime or a GPU, running or ended";
    RUNNING_PROCESSES: "Running", Count, "/runningProcessCount", job.running_process_count,
        "Running processes that have used a runtime or a GPU", metric("gputally_job_processes");
    UNLISTED_PROCESSES: "Unlisted", Count, "", job.process_count.saturating_sub(job.processes.len() as u64),
        "Earlier processes that count but are not listed";
    RANKS: "Ranks", Count, "/localRanks", job.mpi.map(|_| job.local_ranks),
        "The MPI ranks seen on the node", metric("gputally_job_ranks");
    GPUS_USED: "GPUs", Count, "", job.devices.iter().filter(|device| device.used || !device.allocated).count(),
        "The GPUs that the job has used";
    GPUS_HELD: "GPUs held", Count, "",
        job.allocation.as_ref()?.unconfirmed_devices as usize + job.devices.iter().filter(|it| it.allocated).count(),
        "The GPUs that the job holds, confirmed or not";
}

const WHAT: SharedMetric = ("gputally_job_dropped_total", "what", "What went unmeasured");

fields! {
    /// Counts of what went unmeasured. Reports give these as sentences, in the job's `unseen`.
    DROPPED: Job = |job|
    DROPPED_THREADS: "Dropped threads", Count, "/totals/dropped/threads", job.totals?.dropped?.threads,
        "Threads whose calls are in no figure", series(WHAT, "threads");
    DROPPED_DEVICES: "Dropped devices", Count, "/totals/dropped/devices", job.totals?.dropped?.devices,
        "Devices whose work is in no figure", series(WHAT, "devices");
    DROPPED_RECORDS: "Dropped records", Count, "/totals/dropped/records", job.totals?.dropped?.records,
        "Records that a vendor's library dropped", series(WHAT, "records");
    DROPPED_INTERVALS: "Dropped intervals", Count, "/totals/dropped/intervals", job.totals?.dropped?.intervals,
        "Intervals overwritten before they were read", series(WHAT, "intervals");
    UNTIMED_COMMANDS: "Untimed commands", Count, "/totals/dropped/commandTimes", job.totals?.dropped?.command_times,
        "Commands for which the runtime gave no times", series(WHAT, "command_times");
    DROPPED_PINS: "Dropped pins", Count, "/totals/dropped/pinnedAllocations", job.totals?.dropped?.pinned_allocations,
        "Pinned allocations whose bytes are in no figure", series(WHAT, "pinned_allocations");
    DROPPED_REGIONS: "Dropped regions", Count, "/totals/dropped/regions", job.totals?.dropped?.regions,
        "Region entries that had no name, were lost, or found no room", series(WHAT, "regions");
    UNMATCHED_ENDS: "Unmatched ends", Count, "/totals/dropped/unmatchedRegionEnds", job.totals?.dropped?.unmatched_region_ends,
        "Ends of regions that had not begun", series(WHAT, "unmatched_region_ends");
}

/// The seconds from the job's start to its end, or to `now` while it runs.
pub fn age(job: &Job, now: Option<pbjson_types::Timestamp>) -> Option<f64> {
    Some((epoch_seconds(job.end_time.or(now))? - START_TIME.value(job)?).max(0.0))
}
