//! Whether the program's code on a thread's stack could end another's wait, going by its calls and stores.

use std::collections::{HashMap, HashSet};

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::walk::Module;
use super::x86::{self, Target};

/// How the names of the languages' own libraries begin.
const LANGUAGE_LIBRARIES: [&str; 10] = [
    "libc.",
    "libc-",
    "libm.",
    "libpthread",
    "librt",
    "libstdc++",
    "libc++",
    "libgcc",
    "libgfortran",
    "[vdso]",
];
/// Parts of the names of their functions that a logger calls: to print, to sleep, and to unwind.
const LOGGING: &str = "printf puts putc fwrite fflush fopen fclose syslog strlen ostream _ZNSo _ZSt4cout _ZSt4cerr \
    _M_widen_init _gfortran_st_write _write_done _gfortran_st_flush _gfortran_flush _character_write _integer_write \
    _real_write sleep 6chrono _gfortran_cpu_time _gfortran_system_clock __throw_ __cxa_ _Unwind_";
/// The whole names of further ones. Functions with similar names set timers or send messages.
const LOGGING_EXACTLY: &str = "time clock clock_gettime gettimeofday timespec_get difftime localtime localtime_r \
    gmtime gmtime_r ctime ctime_r asctime asctime_r strftime _gfortran_date_and_time _gfortran_time_func \
    _gfortran_time8_func getpid gethostname __errno_location __stack_chk_fail abort exit _exit _Exit quick_exit \
    _gfortran_abort _gfortran_exit_i4";
/// Parts of the names of the functions with which a thread polls for another's end.
const POLLING_JOINS: [&str; 3] = ["tryjoin", "timedjoin", "clockjoin"];
/// The functions of MPI that a logger or a watchdog may call.
const LOCAL_MPI: [&str; 4] = ["mpi_wtime", "mpi_comm_rank", "mpi_comm_size", "mpi_abort"];
/// Where `std::endl` is inlined, the code calls this function, and a virtual one of the same library.
const END_OF_LINE: &str = "_M_widen_init";
const MAX_FUNCTIONS: usize = 1024;

pub(super) fn is_language_library(name: &[u8]) -> bool {
    LANGUAGE_LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
}

fn is_for_logging(name: &str) -> bool {
    LOGGING.split(' ').any(|part| name.contains(part))
        || LOGGING_EXACTLY.split(' ').any(|whole| name == whole)
}

#[derive(Clone, Copy, PartialEq)]
enum Import {
    Harmless,
    EndOfLine,
    MayAct,
    PollingJoin,
}

/// Whether the functions at these addresses, and all that they call, keep to their own stack and to the harmless
/// functions of their language. `None` if the code cannot be read.
pub(super) fn is_passive(program: &Module, mut left: Vec<u64>) -> Option<bool> {
    let (imports, mut seen) = (imports(program)?, HashSet::new());
    // A thread can release such a program by ending.
    if imports.values().any(|&it| it == Import::PollingJoin) {
        return Some(false);
    }
    let import = |slot| imports.get(&slot).copied().unwrap_or(Import::MayAct);
    while let Some(address) = left.pop() {
        let function = program.function_at(address)?;
        if !seen.insert(function.start) {
            continue;
        }
        let length = usize::try_from(function.end.wrapping_sub(function.start)).ok()?;
        let code = program.code(function.start, length);
        let (mut called, mut has_computed_call) = (Vec::new(), false);
        for target in x86::exits(code, function.start) {
            match target {
                Target::Code(address) => {
                    match x86::stub_slot(program.code(address, x86::MAX_STUB_BYTES), address) {
                        Some(slot) => called.push(import(slot)),
                        None => left.push(address),
                    }
                }
                Target::Slot(slot) => called.push(import(slot)),
                Target::Computed => has_computed_call = true,
            }
        }
        if called.contains(&Import::MayAct)
            || has_computed_call && !called.contains(&Import::EndOfLine)
            || x86::stores_outside_stack(code)
        {
            return Some(false);
        }
        if seen.len() > MAX_FUNCTIONS {
            return None;
        }
    }
    Some(true)
}

/// The address of each slot that the loader fills with an import, and what that function can do.
fn imports(program: &Module) -> Option<HashMap<u64, Import>> {
    let elf = object::File::parse(program.file).ok()?;
    let of_language = elf.imports().ok()?.flatten().filter(|import| is_language_library(import.library()));
    let of_language = HashSet::<_>::from_iter(of_language.filter_map(|import| import.name().into_name()));
    let symbols = elf.dynamic_symbol_table()?;
    let slots = elf.dynamic_relocations()?.filter_map(|(slot, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let name = symbols.symbol_by_index(index).ok()?.name().ok()?;
        let is_harmless = LOCAL_MPI.contains(&name.to_lowercase().trim_end_matches('_'))
            || of_language.contains(name.as_bytes()) && is_for_logging(name);
        let import = match is_harmless {
            _ if POLLING_JOINS.iter().any(|part| name.contains(part)) => Import::PollingJoin,
            true if name.contains(END_OF_LINE) => Import::EndOfLine,
            true => Import::Harmless,
            false => Import::MayAct,
        };
        Some((slot.wrapping_add(program.bias), import))
    });
    Some(slots.collect())
}

#[cfg(test)]
mod tests {
    use super::is_for_logging;

    #[test]
    fn a_logger_may_print_sleep_and_tell_the_time() {
        let names = "__fprintf_chk clock_nanosleep clock_gettime localtime_r _ZNSt6chrono3_V212steady_clock3nowEv exit";
        assert_eq!(names.split(' ').find(|name| !is_for_logging(name)), None);
    }

    #[test]
    fn functions_that_can_wake_another_thread_are_not_for_logging() {
        let names = "mq_timedsend semtimedop timer_settime timerfd_settime setitimer utimensat sem_timedwait \
            sem_clockwait clock_settime pthread_exit thrd_exit write sem_post";
        assert_eq!(names.split(' ').find(|name| is_for_logging(name)), None);
    }
}
