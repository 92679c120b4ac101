//! MPI from Fortran, through each binding of both MPIs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use crate::mpi::{Row, table};
use crate::support::Mpi::{Mpich, Open};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let (open, mpich, gfortran) = (Open.need(), Mpich.need(), Need::Program("gfortran"));
    vec![
        case!(a_binding_counts_as_c_does(Open, &["-DMPIF"]), open, gfortran),
        case!(a_binding_counts_as_c_does(Open, &["-DMODULE"]), open, gfortran),
        case!(a_binding_counts_as_c_does(Open, &["-DF08"]), open, gfortran),
        case!(a_binding_counts_as_c_does(Mpich, &["-DMPIF"]), mpich, gfortran),
        case!(a_binding_counts_as_c_does(Mpich, &["-DMODULE"]), mpich, gfortran),
        case!(a_binding_counts_as_c_does(Mpich, &["-DF08"]), mpich, gfortran),
        case!(a_binding_counts_as_c_does(Mpich, &["-DF08", "-DLARGE"]), mpich, gfortran),
        case!(a_late_private_plugin_is_measured(Open, ["mpi_pready_", "mpi_send_f08ts_"]), open, gfortran),
        case!(
            a_late_private_plugin_is_measured(Mpich, ["mpi_win_allocate_cptr_", "mpi_send_f08_"]),
            mpich,
            gfortran
        ),
        case!(a_serial_library_is_measured_under_c_names, gfortran),
        case!(every_name_is_real_and_forwards_all_its_words, open, mpich, gfortran),
    ]
}

fn a_binding_counts_as_c_does(mpi: Mpi, binding: &[&str]) {
    // How often a poll is repeated is a matter of chance.
    let calls_but_polls = |program| {
        let directory = scratch();
        let (job, finished) = measure(mpi.launch(2, program).arg(directory.path().join("file")));
        let sum = |key| finished.accounts().iter().map(|own| number(&own[key])).sum::<f64>();
        assert_eq!(number(&job["host"]["mpiCalls"]), sum("calls"));
        assert_eq!(number(&job["localRanks"]), 2.0);
        for row in items(&job["processes"]) {
            let outside = ["startupSeconds", "shutdownSeconds"].map(|key| number(&row["totals"][key]));
            assert!(outside.iter().all(|&seconds| seconds > 0.0), "{row:#}");
        }
        sum("calls") - sum("polls")
    };
    assert_eq!(
        calls_but_polls(mpi.compile_fortran("workloads/mpi_families.F90", binding)),
        calls_but_polls(mpi.compile("workloads/mpi_families.c", &[]))
    );
}

fn a_late_private_plugin_is_measured(mpi: Mpi, lacking: [&str; 2]) {
    let plugin = mpi.compile_fortran("workloads/fortran_plugin.f90", &["-shared", "-fPIC"]);
    let host = mpi.compile("workloads/fortran_host.c", &["-ldl"]);
    let (job, finished) = measure(mpi.launch(1, host).arg(plugin).args(lacking));
    assert_eq!(finished.stdout, "0 0 0\n");
    assert_eq!(number(&job["host"]["mpiCalls"]), 2.0);
}

fn a_serial_library_is_measured_under_c_names() {
    let library = compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]);
    let program = compile_with("gfortran", "workloads/fortran_serial.f90", &[library.to_str().unwrap()]);
    let daemon = Daemon::start();
    let mut running = Running::start(&mut daemon.injected(program));
    daemon.process_when(running.pid(), |row| row["threads"][0]["call"] == "MPI_Recv");
    running.send_line("");
    assert!(running.wait().success());

    let row = daemon.process_when(running.pid(), |row| row["state"] == "PROCESS_STATE_EXITED");
    assert_eq!(number(&row["host"]["mpiCalls"]), 1.0);
    assert!(number(&row["totals"]["startupSeconds"]) > 0.49, "{row:#}");
}

fn output(command: &mut Command) -> String {
    finish(command).succeeded().stdout
}

/// The words after `flag` on the command line that `mpif90` gives the compiler.
fn flags(mpi: Mpi, flag: &str) -> Vec<String> {
    let line = output(Command::new(mpi.fortran_compiler()).arg("-show"));
    line.split_whitespace().filter_map(|word| Some(word.strip_prefix(flag)?.to_owned())).collect()
}

fn defined_by(mpi: Mpi) -> BTreeSet<String> {
    let symbols = |library| {
        let mut locate = Command::new(mpi.fortran_compiler());
        let path = output(locate.arg(format!("-print-file-name=lib{library}.so")));
        output(Command::new("nm").args(["-D", "--defined-only", "--format=just-symbols", path.trim()]))
    };
    let libraries = flags(mpi, "-l").into_iter().filter(|library| library.starts_with("mpi"));
    libraries.map(symbols).collect::<String>().lines().map(str::to_owned).collect()
}

/// A dummy argument of a subroutine.
#[derive(Clone, Debug)]
struct Dummy {
    name: String,
    kind: String,
}

/// The subroutines that a compiled module declares, by their symbols. In gfortran's format an entry is
/// `NUMBER 'name' 'module' 'label' SCOPE ((attributes) () (TYPE …) SCOPE 0 (DUMMIES) …)`.
fn interfaces(module: &Path) -> BTreeMap<String, Vec<Dummy>> {
    let text = output(Command::new("gzip").arg("-dc").stdin(std::fs::File::open(module).unwrap()));
    let spaced = text.replace('(', " ( ").replace(')', " ) ");
    let words: Vec<_> = spaced.split_whitespace().collect();
    let starts_entry = |at: &usize| {
        words[at + 1..at + 4].iter().all(|word| word.starts_with('\'')) && words[at + 5..at + 7] == ["(", "("]
    };
    let entries: BTreeMap<_, _> =
        (0..words.len() - 7).filter(starts_entry).map(|at| (words[at], at)).collect();
    let after = |at: usize, pattern: &[&str]| {
        at + words[at..].windows(pattern.len()).position(|found| found == pattern).unwrap() + pattern.len()
    };
    let name = |at: usize| words[at + 1].trim_matches('\'').to_owned();
    let dummy = |number: &&str| {
        let at = entries[number];
        Dummy { name: name(at), kind: words[after(at, &[")", "(", ")", "("])].to_owned() }
    };
    let subroutines = entries.values().filter(|&&at| {
        let attributes = &words[at..after(at, &[")"])];
        attributes.contains(&"SUBROUTINE") && attributes.contains(&"BODY")
    });
    let dummies = |at| {
        let first = after(at, &["UNKNOWN", "(", ")", ")"]) + 3;
        words[first..].iter().take_while(|&&word| word != ")").map(dummy).collect()
    };
    subroutines.map(|&at| (name(at) + "_", dummies(at))).collect()
}

/// The arguments of each of the shim's Fortran names, by the real MPIs' own modules.
fn declared(mpi: Mpi) -> BTreeMap<String, Vec<Dummy>> {
    let directories = flags(mpi, "-I");
    let modules = ["mpi.mod", "mpi_f08.mod"].map(|module| {
        directories
            .iter()
            .map(|directory| Path::new(directory).join(module))
            .find(|path| path.exists())
            .unwrap()
    });
    modules.iter().flat_map(|module| interfaces(module)).collect()
}

/// A wrong number of arguments, or a poll's flag in the wrong place, would crash a job. So each name is
/// called with as many words as the real modules declare, in front of a library that checks them all.
fn every_name_is_real_and_forwards_all_its_words() {
    let defined = &defined_by(Open) | &defined_by(Mpich);
    let declared = [Open, Mpich].map(declared);
    let (mut library, mut calls, mut ends, mut counted) = (String::new(), String::new(), String::new(), 0.0);
    for row @ Row { fortran, kind, effect, .. } in table().iter().filter(|row| !row.fortran.is_empty()) {
        let stem = &fortran[0];
        let is_form = |name: &&String| {
            name.strip_prefix(stem)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with("f08") || rest == "cptr_")
        };
        assert_eq!(defined.iter().filter(is_form).collect::<BTreeSet<_>>(), fortran.iter().collect());

        for name in fortran {
            let mut found: Vec<_> = declared.iter().filter_map(|module| module.get(name)).collect();
            if found.is_empty() {
                // MPICH's `mpi` module leaves out the calls with buffers, and only MPICH has these.
                assert!(name.starts_with("mpi_isendrecv"), "no module declares {name}");
                found.push(&declared[1][&format!("{name}f08ts_")]);
            }
            let strings = |dummies: &[Dummy]| dummies.iter().filter(|one| one.kind == "CHARACTER").count();
            let words = found[0].len() + strings(found[0]);
            for dummies in found {
                assert_eq!(dummies.len() + strings(dummies), words, "{name}");
                assert!(dummies.last().unwrap().name.starts_with("ierr"), "{name}: {dummies:?}");
                if let Some(flag) = kind.strip_prefix("Poll(") {
                    let flag = &dummies[flag.trim_end_matches(')').parse::<usize>().unwrap()];
                    assert!(["flag", "outcount"].contains(&flag.name.as_str()), "{name}: {flag:?}");
                }
            }
            let list = |item: &dyn Fn(usize) -> String, by| (0..words).map(item).collect::<Vec<_>>().join(by);
            let parameters = list(&|index| format!("int *a{index}"), ", ");
            let checks = list(&|index| format!("a{index} == cells + {index}"), " && ");
            writeln!(library, "void {name}({parameters}) {{ assert({checks}); puts(__func__); }}").unwrap();
            let call = format!(
                "{{ void {name}({parameters}); {name}({}); }}\n",
                list(&|index| format!("cells + {index}"), ", ")
            );
            match effect.as_str() {
                "Initialize" | "OpenSession" => calls.insert_str(0, &call),
                "Finish" | "CloseSession" => ends += &call,
                _ => (calls, counted) = (calls + &call, counted + f64::from(row.is_timed())),
            }
        }
    }

    let directory = scratch();
    let build = |name: &str, source: String, flags: &[&str]| {
        let path = directory.path().join(name);
        std::fs::write(path.with_extension("c"), source).unwrap();
        output(Command::new("cc").arg("-o").arg(&path).arg(path.with_extension("c")).args(flags));
        path
    };
    let library = build(
        "library",
        format!("#include <assert.h>\n#include <stdio.h>\nint cells[16];\n{library}"),
        &["-shared", "-fPIC"],
    );
    let main = format!("extern int cells[16];\nint main(void) {{ {calls} {ends} }}");
    let mut program = Command::new(build("program", main, &[library.to_str().unwrap()]));
    let (job, finished) = measure(&program);
    assert_eq!(finished.stdout, output(&mut program));
    assert!(counted > 500.0);
    assert_eq!(number(&job["host"]["mpiCalls"]), counted);
}
