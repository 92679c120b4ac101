//! Starts the rank's tables when `MPI_Init` returns.

use core::ffi::{CStr, c_int};

use gputally_abi::mpi::{MAX_RANKS, Phase, Tables};

use super::arguments::SUCCESS;
use super::calls::ROWS;
use super::communicators::mix;
use super::effects::Effect::{Abort, AddHandler, CloseSession, Initialize, Opaque, OpenSession, Rename};
use super::forms::Call;
use super::library::{self, Abi};
use super::rank::Rank;
use crate::os::tasks::Tasks;
use crate::os::{libc, loader};
use crate::process::Process;

/// Runs the outermost `MPI_Init`.
#[cold]
#[inline(never)]
pub fn around<T>(initialize: impl FnOnce() -> T) -> T {
    let unstarted = || Process::existing()?.mpi_tables().filter(|tables| tables.head.phase.get() == 0);
    let abi = unstarted().map(|_| libc::unnoticed(Abi::find));
    let earlier = abi.and_then(Result::ok).and_then(|_| Tasks::now());
    let result = initialize();
    if let Some((tables, _)) = unstarted().zip(abi) {
        // `MPI_Init` may have loaded another implementation.
        match libc::unnoticed(|| start(tables, Abi::find()?, earlier.as_ref())) {
            Ok(None) => {}
            Ok(Some(phase)) | Err(phase) => tables.head.phase.publish(phase as u64),
        }
    }
    result
}

/// Gives `None` if MPI is not initialised after all.
fn start(tables: &'static Tables, abi: Abi, earlier: Option<&Tasks>) -> Result<Option<Phase>, Phase> {
    let (head, [mut is_ready, mut level, mut rank, mut size]) = (&tables.head, [0; 4]);
    // SAFETY: the ABI is known, and this may be asked at any time.
    if !unsafe { library::initialized(&mut is_ready) } || is_ready == 0 {
        return Ok(None);
    }
    if bypasses_wrappers(abi) {
        return Err(Phase::Bypassed);
    }
    let predefined = abi.describe(head);
    // SAFETY: MPI is initialised, and the handle is its own.
    let answered = unsafe {
        library::query_thread(&mut level)
            && library::rank(predefined.world, &mut rank)
            && library::size(predefined.world, &mut size)
    };
    if !answered {
        return Err(Phase::UnknownAbi);
    }
    if size.cast_unsigned() > MAX_RANKS {
        return Err(Phase::TooLarge);
    }
    // These are the lower levels in each ABI.
    head.thread_multiple.set((!matches!(level, 0..=2 | 1024 | 2048)).into());
    head.rank.set(rank.cast_unsigned().into());
    head.launch.set(launch());
    if let Some((earlier, now)) = earlier.zip(Tasks::now()) {
        let started = now.ids().filter(|&id| !earlier.contains(id));
        head.library_threads.iter().zip(started).for_each(|(word, id)| word.set(id.into()));
    }
    Rank(tables).add_predefined(abi, &predefined, rank, size);
    watch_finalize(if abi == Abi::Mpich { predefined.world } else { predefined.own });
    Ok(Some(Phase::Running))
}

/// `MPI_Finalize` first runs the callbacks of `MPI_COMM_SELF`'s attributes, and under MPICH then those of
/// `MPI_COMM_WORLD`'s, which may all still communicate. The first attribute of the `last` of those communicators has
/// its callback run last, so from then on the rank posts nothing.
fn watch_finalize(last: u64) {
    extern "C" fn on_copy(_: u64, _: c_int, _: usize, _: usize, _: usize, is_copied: &mut c_int) -> c_int {
        *is_copied = 0;
        SUCCESS
    }
    extern "C" fn on_delete(_: u64, _: c_int, _: usize, _: usize) -> c_int {
        Rank::running().inspect(|rank| rank.0.head.finalized.set(1));
        SUCCESS
    }

    let mut key = 0;
    // SAFETY: MPI is initialised, the handle is its own, and the shim is never unloaded.
    unsafe { _ = library::new_key(on_copy, on_delete, &mut key, 0) && library::set_attribute(last, key, 0) };
}

/// Whether the program itself communicates under names that are not wrapped, so that counts would be wrong. A
/// profiling tool that is linked statically does, and so does Fortran that is compiled to other names.
fn bypasses_wrappers(abi: Abi) -> bool {
    let is_unseen = |name: &CStr| {
        let name = name.to_bytes();
        let profiled = name.strip_prefix(b"P").or_else(|| name.strip_prefix(b"p"));
        let name = profiled.unwrap_or(name);
        let matters = |effect| {
            !matches!(effect, Opaque | Initialize | OpenSession | CloseSession | Abort | Rename | AddHandler)
        };
        name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b"mpi_"))
            && (0..ROWS).map(Call::of_row).filter(|call| matters(call.effect())).any(|call| {
                let own = call.symbol();
                let Some((stem, ending)) = name.split_at_checked(own.as_ref().len()) else { return false };
                let is_wrapped_ending = matches!(ending, b"_" | b"_c") || ending.starts_with(b"_f08");
                let is_other_fortran = ending == b"__" || ending.is_empty() && stem != own.as_ref();
                // MPICH's `mpif.h` goes on to the wrapped C functions.
                stem.eq_ignore_ascii_case(own.as_ref())
                    && if profiled.is_some() {
                        ending.is_empty() || is_wrapped_ending || is_other_fortran
                    } else {
                        is_other_fortran && abi != Abi::Mpich
                    }
            })
    };
    loader::any(|image| image.is_program() && image.references().any(|(name, _)| is_unseen(name)))
}

/// A hash of the innermost launcher's name for this launch, or 0.
fn launch() -> u64 {
    const NAMES: [&CStr; 4] = [c"PMIX_NAMESPACE", c"PALS_APID", c"FLUX_JOB_ID", c"SLURM_STEP_ID"];
    // Under MPICH, only this tells spawned ranks from their parents.
    let spawned = libc::variable(c"PMI_SPAWNED").filter(|value| *value != c"0");
    let name = NAMES.into_iter().find_map(libc::variable);
    let bytes = name.into_iter().chain(spawned).flat_map(CStr::to_bytes_with_nul);
    bytes.fold(0, |hash, &byte| mix(hash, byte.into()))
}
