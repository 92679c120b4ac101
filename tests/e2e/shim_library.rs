//! What the shim shows to the loader: any surprise here reaches every process of every job.

use std::collections::BTreeSet;
use std::process::Command;

use libtest_mimic::Trial;

use crate::support::*;

const IMPORTS: &str = "__cxa_atexit __errno_location clock_gettime dl_iterate_phdr getauxval getenv \
    pthread_setcancelstate sigfillset";

/// The loader leaves these null where no library has them.
const WEAK_IMPORTS: &str = "dladdr dlclose dlerror dlopen dlsym pthread_create pthread_detach pthread_getspecific \
    pthread_key_create pthread_key_delete pthread_setspecific __libc_dlopen_mode __libc_dlsym GOMP_parallel \
    __asan_init _r_debug";

/// The compiler imports these as it sees fit.
const BUILT_IN: &str = "bcmp memcmp memcpy memmove memset strlen";

/// None is a name by which a program could probe for an optional library.
const EXPORTS: &str = "clGetLayerInfo clInitLayer clInitLayerWithProperties InitializeInjection \
    rocprofiler_configure rocprofiler_set_api_table ompt_start_tool __gmon_start__ _dl_debug_addr _exit _Exit \
    gputally_region_begin gputally_region_end gputally_thread_observe gputally_read_totals InitializeInjectionNvtx2 \
    gputally_startup_lock gputally_startup_unlock gputally_startup_waiting ncclProfiler_v4 ncclProfiler_v5";

pub fn cases() -> Vec<Trial> {
    let binutils = Need::Program("readelf");
    vec![
        case!(it_exports_only_its_hooks, binutils),
        case!(it_imports_only_unversioned_basics, binutils),
        case!(it_needs_only_libc, binutils),
    ]
}

fn names(list: &str) -> BTreeSet<String> {
    list.split_whitespace().map(str::to_owned).collect()
}

fn symbols(which: &str) -> BTreeSet<String> {
    let mut list = Command::new("nm");
    names(&finish(list.args(["-D", "--format=just-symbols", which]).arg(shim())).succeeded().stdout)
}

fn it_exports_only_its_hooks() {
    assert_eq!(symbols("--defined-only"), names(EXPORTS));
}

fn it_imports_only_unversioned_basics() {
    assert_eq!(&symbols("--undefined-only") - &names(BUILT_IN), &names(IMPORTS) | &names(WEAK_IMPORTS));
}

fn it_needs_only_libc() {
    let headers =
        finish(Command::new("readelf").arg("-dlW").arg(shim()).env("LC_ALL", "C")).succeeded().stdout;
    let needed =
        headers.lines().filter(|line| line.contains("(NEEDED)")).filter_map(|line| line.split('[').nth(1));
    assert_eq!(needed.collect::<Vec<_>>(), ["libc.so.6]"]);
    assert!(headers.contains("NODELETE"), "{headers}");
    for unwanted in ["(VERNEED)", "TEXTREL", " TLS ", " RWE "] {
        assert!(!headers.contains(unwanted), "{unwanted} in {headers}");
    }
}
