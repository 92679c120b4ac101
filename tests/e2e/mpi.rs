//! Real MPI programs under both MPIs.

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::Mpi::{Mpich, Open};
use crate::support::*;

const HPCC_INPUT: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";

pub fn cases() -> Vec<Trial> {
    let python = Need::Tool("venv/bin/python");
    vec![
        case!(imbalance_is_measured(Open, &[]), Open.need()),
        case!(imbalance_is_measured(Open, &["pthread"]), Open.need()),
        case!(imbalance_is_measured(Mpich, &[]), Mpich.need()),
        case!(imbalance_is_measured(Mpich, &["pthread"]), Mpich.need()),
        case!(every_family_is_forwarded_and_counted_once(Open), Open.need()),
        case!(every_family_is_forwarded_and_counted_once(Mpich), Mpich.need()),
        case!(mpi4py_is_measured(Open, "imported"), Open.need(), python),
        case!(mpi4py_is_measured(Open, "embedded"), Open.need(), python),
        case!(mpi4py_is_measured(Mpich, "imported"), Mpich.need(), python),
        case!(another_profiling_tool_still_works(Open), Open.need()),
        case!(another_profiling_tool_still_works(Mpich), Mpich.need()),
        case!(each_private_library_keeps_its_own_mpi),
        case!(the_rank_is_the_innermost_launchers),
        case!(lammps_is_measured, Open.need(), Need::Program("lmp")),
        case!(hpcc_is_measured, Open.need(), Need::Program("hpcc")),
        case!(the_table_matches_the_real_header, Mpich.need()),
    ]
}

fn imbalance_is_measured(mpi: Mpi, arguments: &[&str]) {
    let (job, finished) = measure(mpi.launch(2, mpi.compile("workloads/imbalance.c", &[])).args(arguments));
    let accounts = finished.accounts();
    let shares: Vec<_> =
        accounts.iter().map(|own| 1.0 - number(&own["mpi"]) / number(&own["span"])).collect();
    let (mean, best) = ((shares[0] + shares[1]) / 2.0, shares[0].max(shares[1]));

    let efficiency = &job["efficiency"];
    assert_near("load balance", number(&efficiency["mpiLoadBalance"]), mean / best, 0.02);
    assert_near("communication", number(&efficiency["mpiCommunication"]), best, 0.03);
    assert_near("parallel", number(&efficiency["parallel"]), mean, 0.03);
    // The ranks leave `MPI_Init` at different times, which moves the true value a little.
    assert_near("load balance", number(&efficiency["mpiLoadBalance"]), 0.75, 0.1);
    for own in &accounts {
        let row = items(&job["processes"]).iter().find(|row| row["rank"] == own["rank"]).unwrap();
        assert_near("MPI time", number(&row["host"]["mpiSeconds"]), number(&own["mpi"]), 0.05);
    }
}

fn every_family_is_forwarded_and_counted_once(mpi: Mpi) {
    let directory = scratch();
    let program = mpi.compile("workloads/mpi_families.c", &[]);
    let (job, finished) = measure(mpi.launch(2, program).arg(directory.path().join("file")));
    let calls: f64 = finished.accounts().iter().map(|own| number(&own["calls"])).sum();
    assert_eq!(number(&job["host"]["mpiCalls"]), calls);
}

fn mpi4py_is_measured(mpi: Mpi, how: &str) {
    let library = if mpi == Open { "libmpi.so.40" } else { "libmpi.so.12" };
    // mpi4py's wheel asks for MPICH by its upstream name, which Debian changes.
    let directory = scratch();
    let debians = finish(Command::new("cc").arg("-print-file-name=libmpich.so.12")).succeeded().stdout;
    std::os::unix::fs::symlink(debians.trim(), directory.path().join("libmpi.so.12")).unwrap();
    let mut command = mpi.launch(2, tools("venv/bin/python"));
    command.arg(repo("tests/workloads/mpi_script.py")).args([how, library]).env("MPI4PY_LIBMPI", library);
    let (job, finished) = measure(command.env("LD_LIBRARY_PATH", directory.path()));
    assert_eq!(finished.stdout, "{\"total\": 3}\n".repeat(2));
    assert_eq!(number(&job["host"]["mpiCalls"]), 100.0, "{job:#}");
}

fn another_profiling_tool_still_works(mpi: Mpi) {
    let tool = mpi.compile("workloads/pmpi_tool.c", &["-shared", "-fPIC"]);
    let (job, finished) =
        measure(mpi.launch(2, mpi.compile("workloads/imbalance.c", &[])).env("LD_PRELOAD", tool));
    assert_eq!(finished.stdout.matches("{\"toolBarriers\": 1}").count(), 2, "{finished:?}");
    assert_eq!(number(&job["host"]["mpiCalls"]), 2.0);
}

fn each_private_library_keeps_its_own_mpi() {
    let [first, second] = ["-DANSWER=1", "-DANSWER=2"].map(|answer| {
        let stub = compile("workloads/stub_mpi.c", &["-shared", "-fPIC", answer]);
        compile("workloads/plugins.c", &["-shared", "-fPIC", "-DPLUGIN", stub.to_str().unwrap()])
    });
    let (job, finished) =
        measure(Command::new(compile("workloads/plugins.c", &["-ldl"])).args([&first, &second, &first]));
    assert_eq!(finished.stdout, "1\n2\n1\n");
    assert_eq!(number(&job["host"]["mpiCalls"]), 3.0);

    let own = compile("workloads/stub_mpi.c", &["-shared", "-fPIC", "-DANSWER=3"]);
    let flags = ["-DWRAPS", "-rdynamic", "-Wl,--no-as-needed", own.to_str().unwrap(), "-ldl"];
    let (job, finished) = measure(Command::new(compile("workloads/plugins.c", &flags)).arg(&second));
    assert_eq!((finished.stdout.as_str(), number(&job["host"]["mpiCalls"])), ("13\n", 1.0));
}

fn the_rank_is_the_innermost_launchers() {
    for (variables, expected) in [
        ("RANK=0 WORLD_SIZE=4 PMI_RANK=1 PMI_SIZE=2", "[1,2]"),
        ("RANK=3 WORLD_SIZE=4 PMI_RANK=1 PMI_SIZE=2 TORCHELASTIC_RUN_ID=a", "[3,4]"),
        ("RANK=3 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "[3,4]"),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6", "[5,6]"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", "[0,null]"),
    ] {
        let mut command = Command::new("env");
        command.args(variables.split(' ')).arg(compile_serial("workloads/harms.c")).arg("plain");
        let (job, _) = measure_with(gputally(), &command);
        assert_eq!(
            format!("[{},{}]", job["processes"][0]["rank"], job["totalRanks"]),
            expected,
            "{variables}"
        );
    }
}

#[track_caller]
fn assert_two_busy_ranks(job: &Value) {
    let rows = items(&job["processes"]);
    assert_eq!(rows.iter().map(|row| number(&row["rank"])).collect::<Vec<_>>(), [0.0, 1.0], "{job:#}");
    for row in rows {
        assert!(
            number(&row["host"]["mpiCalls"]) > 100.0 && number(&row["host"]["usefulSeconds"]) > 0.0,
            "{row:#}"
        );
    }
    assert!((0.0..1.0).contains(&number(&job["efficiency"]["mpiParallel"])));
}

fn lammps_is_measured() {
    let mut command = Open.launch(2, "lmp");
    command.args(["-log", "none", "-in"]).arg(repo("tests/workloads/lammps.in")).env("OMP_NUM_THREADS", "1");
    let energy =
        |run: &Finished| run.stdout.lines().find(|line| line.starts_with("energy")).unwrap().to_owned();
    let (job, measured) = measure(&command);
    assert_eq!(energy(&measured), energy(&finish(&mut command).succeeded()));
    assert_two_busy_ranks(&job);
}

fn hpcc_is_measured() {
    let directory = scratch();
    let smaller = |line: &str| match line.split_whitespace().nth(1) {
        Some("Ns") => "200 Ns\n".to_owned(),
        Some("Ps") => "1 Ps\n".to_owned(),
        _ => format!("{line}\n"),
    };
    let input: String = std::fs::read_to_string(HPCC_INPUT).unwrap().lines().map(smaller).collect();
    std::fs::write(directory.path().join("hpccinf.txt"), input).unwrap();
    let (job, _) = measure(Open.launch(2, "hpcc").current_dir(directory.path()));
    assert!(std::fs::read_to_string(directory.path().join("hpccoutf.txt")).unwrap().contains("Success=1"));
    assert_two_busy_ranks(&job);
}

pub struct Row {
    pub name: String,
    /// The call's names in Fortran, with that of `mpif.h` first. They are all in the row without `_c`.
    pub fortran: Vec<String>,
    arguments: usize,
    pub kind: String,
    /// Empty for a call that is not modelled.
    pub effect: String,
}

impl Row {
    pub fn is_timed(&self) -> bool {
        !self.effect.contains("Persistent")
            && !["FreeRequest", "Rename", "AddHandler", "Abort"].contains(&self.effect.as_str())
    }
}

/// The shim's table of calls, read from its source, with a row for each name in C.
pub fn table() -> Vec<Row> {
    let source = std::fs::read_to_string(repo("shim/src/mpi/calls.rs")).unwrap();
    let rows = source.lines().filter(|line| line.starts_with("    MPI_")).flat_map(|line| {
        let (name, rest) = line.trim().split_once(": ").unwrap();
        let stem = name.to_lowercase();
        let (arguments, rest) = rest.split_once(", ").unwrap();
        let rest = rest.trim_end_matches(';');
        let (rest, effect) = rest.split_once(" => ").unwrap_or((rest, ""));
        let (kind, forms) = rest.rsplit_once(", ").unwrap();
        let (has_large, suffixes) = match forms {
            "BASIC" => (false, "_ _f08_"),
            "BUFFER" => (false, "_ _f08_ _f08ts_"),
            "COUNTED" => (true, "_ _f08_ _f08ts_ _f08ts_large_"),
            "FILE" => (true, "_ _f08_ _f08ts_"),
            "RECENT" => (true, "_ _f08ts_ _f08ts_large_"),
            "DETACH" => (true, "_ _f08_ _f08_large_"),
            "ALLOCATE" => (true, "_ _cptr_ _f08_ _f08_large_"),
            _ => panic!("unknown forms in {line}"),
        };
        let row = |name, fortran| Row {
            name,
            fortran,
            arguments: arguments.parse().unwrap(),
            kind: kind.into(),
            effect: effect.into(),
        };
        let fortran = suffixes.split(' ').map(|suffix| format!("{stem}{suffix}")).collect();
        [Some(row(name.to_owned(), fortran)), has_large.then(|| row(format!("{name}_c"), Vec::new()))]
    });
    rows.flatten().collect()
}

/// The arguments that the shim reads for an effect, and what their declarations may say.
fn modelled_arguments(effect: &str, count: usize) -> Vec<(usize, &'static [&'static str])> {
    const COMM: &[&str] = &["MPI_Comm comm"];
    const NEW_COMM: &[&str] = &["MPI_Comm *"];
    const REQUEST: &[&str] = &["MPI_Request *", "MPI_Request array"];
    const TAG: &[&str] = &["tag"];
    let (family, detail) = effect.split_once('(').unwrap_or((effect, ""));
    let has_request =
        !family.ends_with("Probe") && (detail.contains("Immediate") || detail.contains("Persistent"));
    let last = count.saturating_sub(1 + usize::from(has_request));
    let mut read: Vec<(usize, &[&str])> = match family {
        "Send" => vec![(3, &["int dest"]), (4, TAG), (5, COMM)],
        "Receive" => vec![(3, &["int source"]), (4, TAG), (5, COMM)],
        "Exchange" => vec![
            (3, &["int dest"]),
            (4, TAG),
            (count - 4, &["int source"]),
            (count - 3, TAG),
            (count - 2, COMM),
        ],
        "Probe" | "MatchedProbe" => vec![(0, &["int source"]), (1, TAG), (2, COMM)],
        "Collective" => vec![(last, COMM)],
        "Rooted" => vec![(last - 1, &["int root"]), (last, COMM)],
        "Create" | "Duplicate" => vec![(0, &["MPI_Comm comm", "MPI_Comm old_comm"]), (last, NEW_COMM)],
        "Start" | "Wait" | "Test" => vec![(usize::from(detail != "One)"), REQUEST)],
        "Cancel" | "FreeRequest" => vec![(0, REQUEST)],
        "Free" => vec![(0, NEW_COMM)],
        "Rename" => vec![(0, COMM)],
        "AddHandler" => vec![(0, &["MPI_Comm_errhandler_function *"])],
        "Abort" => vec![(1, &["int errorcode"])],
        _ => Vec::new(),
    };
    read.extend(has_request.then(|| (count - 1, REQUEST)));
    read
}

/// A wrong number of arguments, or a poll's flag in the wrong place, would crash a job.
fn the_table_matches_the_real_header() {
    let mut preprocess = Command::new("mpicc.mpich");
    let header =
        finish(preprocess.args(["-E", "-P", "-xc", "-include", "mpi.h", "/dev/null"])).succeeded().stdout;
    let rows = table();
    assert!(rows.len() > 250);
    for Row { name, arguments, kind, effect, .. } in rows {
        let (_, rest) = header.split_once(&format!("int {name}(")).unwrap_or_else(|| panic!("no {name}"));
        let real: Vec<_> =
            rest.split(')').next().unwrap().split(',').filter(|text| *text != "void").collect();
        assert_eq!(real.len(), arguments, "{name}");
        assert!(!real.iter().any(|argument| argument.contains("double")), "{name}");
        for (position, wanted) in modelled_arguments(&effect, arguments) {
            assert!(wanted.iter().any(|text| real[position].contains(text)), "{name}: {}", real[position]);
        }
        let strings = real.iter().filter(|argument| argument.contains("char")).count();
        if strings > 0 && kind != "Init" {
            assert_eq!(kind, format!("Strings({strings})"), "{name}");
            continue;
        }
        let wanted = if kind.starts_with("Poll") { "int *" } else { "void *" };
        for position in
            kind.split(|letter: char| !letter.is_ascii_digit()).filter_map(|text| text.parse::<usize>().ok())
        {
            assert!(real[position].contains(wanted), "{name}: {}", real[position]);
        }
    }
}
