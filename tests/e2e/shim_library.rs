//! What the shim shows to the loader: any surprise here reaches every process of every job.

use std::collections::BTreeSet;
use std::process::Command;

use libtest_mimic::Trial;

use crate::mpi::table;
use crate::support::*;

const IMPORTS: &str = "__cxa_atexit __errno_location clock_gettime dl_iterate_phdr dladdr dlclose dlerror dlopen dlsym \
    getauxval getenv pthread_create pthread_detach pthread_getspecific pthread_key_create pthread_key_delete pthread_setcancelstate \
    pthread_setspecific GOMP_parallel sigfillset";

/// The compiler imports these as it sees fit.
const BUILT_IN: &str = "bcmp memcmp memcpy memmove memset strlen";

/// Beside the MPI calls.
const EXPORTS: &str = "clGetLayerInfo clInitLayer clInitLayerWithProperties InitializeInjection cuptiSubscribe \
    cuptiSubscribe_v2 cuptiActivityEnable cuptiActivityRegisterCallbacks cuptiActivityRegisterTimestampCallback \
    cuptiFinalize rocprofiler_configure rocprofiler_set_api_table roctracer_open_pool roctracer_open_pool_expl \
    ompt_start_tool __asan_default_options \
    gputally_region_begin gputally_region_end gputally_thread_observe gputally_read_totals InitializeInjectionNvtx2 \
    gputally_startup_lock gputally_startup_unlock gputally_startup_waiting";

pub fn cases() -> Vec<Trial> {
    let binutils = Need::Program("readelf");
    vec![
        case!(it_exports_only_its_hooks, binutils),
        case!(it_imports_only_unversioned_basics, binutils),
        case!(it_needs_only_libc_and_has_no_constructor, binutils),
    ]
}

fn names(list: &str) -> BTreeSet<String> {
    list.split_whitespace().map(str::to_owned).collect()
}

fn symbols(which: &str) -> BTreeSet<String> {
    names(
        &finish(Command::new("nm").args(["-D", "--format=just-symbols", which]).arg(shim()))
            .succeeded()
            .stdout,
    )
}

fn it_exports_only_its_hooks() {
    let mut expected = names(EXPORTS);
    expected.extend(table().into_iter().flat_map(|row| row.fortran.into_iter().chain([row.name])));
    assert_eq!(symbols("--defined-only"), expected);
}

fn it_imports_only_unversioned_basics() {
    assert_eq!(&symbols("--undefined-only") - &names(BUILT_IN), names(IMPORTS));
}

fn it_needs_only_libc_and_has_no_constructor() {
    let headers =
        finish(Command::new("readelf").arg("-dlW").arg(shim()).env("LC_ALL", "C")).succeeded().stdout;
    let needed =
        headers.lines().filter(|line| line.contains("(NEEDED)")).filter_map(|line| line.split('[').nth(1));
    assert_eq!(needed.collect::<Vec<_>>(), ["libc.so.6]", "libdl.so.2]", "libpthread.so.0]"]);
    assert!(headers.contains("NODELETE"), "{headers}");
    for unwanted in ["(INIT)", "(INIT_ARRAY)", "(VERNEED)", "TEXTREL", " TLS ", " RWE "] {
        assert!(!headers.contains(unwanted), "{unwanted} in {headers}");
    }
}
