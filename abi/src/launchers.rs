//! The variables in which launchers give a process its rank.

use core::ffi::CStr;

/// Each launcher's variables for the rank and for the number of ranks, innermost launcher first.
const LAUNCHERS: [(&CStr, &CStr); 8] = [
    (c"OMPI_COMM_WORLD_RANK", c"OMPI_COMM_WORLD_SIZE"),
    (c"MV2_COMM_WORLD_RANK", c"MV2_COMM_WORLD_SIZE"),
    (c"PMI_RANK", c"PMI_SIZE"),
    (c"PALS_RANKID", c"PMI_SIZE"),
    PYTORCH,
    (c"FLUX_TASK_RANK", c"FLUX_JOB_SIZE"),
    // A batch script has `SLURM_NTASKS` too, but runs alone.
    (c"PMIX_RANK", c"SLURM_STEP_NUM_TASKS"),
    (c"SLURM_PROCID", c"SLURM_STEP_NUM_TASKS"),
];

/// Scripts and clusters set these too, so they come before an MPI's only under torchrun itself.
const PYTORCH: (&CStr, &CStr) = (c"RANK", c"WORLD_SIZE");

/// A process's rank, and the number of ranks if the launcher says, from two ways to read its variables.
pub fn rank<N>(
    is_set: impl Fn(&CStr) -> bool,
    number: impl Fn(&CStr) -> Option<N>,
) -> Option<(N, Option<N>)> {
    let torchrun = is_set(c"TORCHELASTIC_RUN_ID").then_some(PYTORCH);
    torchrun.into_iter().chain(LAUNCHERS).find_map(|(rank, size)| Some((number(rank)?, number(size))))
}
