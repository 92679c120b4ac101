//! Places in real programs, which are built here.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use tempfile::TempDir;

use super::*;
use crate::os::Pid;

/// `park` prints its process and its return address, and sleeps.
const PARK: &str = r#"#include <stdio.h>
#include <unistd.h>
void park(void) {
    char pid[16] = "";
    if (readlink("/proc/self", pid, 15) > 0) printf("%s %lu\n", pid, (unsigned long)__builtin_return_address(0));
    fflush(stdout);
    pause();
}"#;
const SOLVER: &str = "void park(void);\nvoid solve(void) {\n    park();\n}\n";
const MAIN: &str = "void solve(void);\nint main(void) { solve(); }\n";
const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
/// Moves the debug information of `app` into `app.debug`.
const SPLIT: &str = "objcopy --only-keep-debug --compress-debug-sections app app.debug
    objcopy --strip-all --add-gnu-debuglink=app.debug app";

/// The test binary stands in for `gputally`, and this test for its hidden subcommand.
#[test]
#[ignore = "the other tests run this as their child process"]
fn child() {
    lookup_main();
}

fn places() -> Places {
    let command = || {
        let mut command = Command::new("/proc/self/exe");
        command.args(["--ignored", "--exact", "places::tests::child"]);
        command
    };
    Places { command, ..Places::start() }
}

struct Workshop(TempDir);

struct Parked {
    child: Child,
    process: ProcessInfo,
    address: u64,
}

impl Workshop {
    fn build(script: &str) -> Self {
        let open = std::fs::Permissions::from_mode(0o755);
        let shop = Self(tempfile::Builder::new().permissions(open).tempdir().unwrap());
        for (name, text) in [("park.c", PARK), ("solver.c", SOLVER), ("main.c", MAIN)] {
            std::fs::write(shop.0.path().join(name), text).unwrap();
        }
        shop.sh(&format!("cc -fPIC -c park.c; {script}"));
        shop
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.0);
        command
    }

    fn sh(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn run(&self, command: &str) -> Parked {
        let mut child = self.command(&format!("exec {command}")).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let (pid, address) = line.trim().split_once(' ').expect(command);
        let process = ProcessInfo::of(Pid(pid.parse().unwrap())).unwrap();
        Parked { child, process, address: address.parse().unwrap() }
    }
}

impl Parked {
    /// The answer once the lookup has ended.
    fn place_in(&self, places: &Places) -> Place {
        places.of(&self.process, self.address).unwrap();
        let began = Instant::now();
        while !lock(&places.state).working.is_empty() {
            assert!(began.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(5));
        }
        places.of(&self.process, self.address).unwrap()
    }

    /// The function, the file's name and the line.
    fn place(&self) -> String {
        brief(&self.place_in(&places()))
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn brief(place: &Place) -> String {
    let file = place.file.rsplit('/').next().unwrap();
    format!("{} {file}:{}", place.function, place.line.unwrap_or(0))
}

/// Whether this machine has what a test needs.
fn can(script: &str) -> bool {
    let works = Command::new("sh").args(["-c", script]).output().unwrap().status.success();
    assert!(works || std::env::var_os("CI").is_none(), "`{script}` fails");
    works
}

#[test]
fn a_call_is_found_however_its_program_was_built() {
    let library = "cc -g -fPIC -shared solver.c -o libsolver.so
        cc main.c park.o -rdynamic -L. -lsolver -Wl,-rpath,$PWD -o app";
    let program = |flags| format!("cc {flags} solver.c main.c park.o -o app");
    for (script, module, expected) in [
        (program("-g -fPIE -pie"), "app", "solve solver.c:3"),
        (program("-g -fno-PIE -no-pie"), "app", "solve solver.c:3"),
        (program("-gdwarf-4 -gz"), "app", "solve solver.c:3"),
        (program("-g -gsplit-dwarf"), "app", "solve solver.c:3"),
        (program(""), "app", "solve :0"),
        (program("-s"), "app", " :0"),
        (library.into(), "libsolver.so", "solve solver.c:3"),
        (format!("{library}; strip libsolver.so"), "libsolver.so", "solve :0"),
        (format!("{}; {SPLIT}", program("-g -Wl,--build-id")), "app", "solve solver.c:3"),
        (
            format!("{}; {SPLIT}; mkdir .debug; mv app.debug .debug", program("-g -Wl,--build-id=none")),
            "app",
            "solve solver.c:3",
        ),
    ] {
        let (shop, places) = (Workshop::build(&script), places());
        let parked = shop.run("./app");
        let first = places.of(&parked.process, parked.address).unwrap();
        let place = parked.place_in(&places);
        assert_eq!((&*place.module, &*brief(&place)), (module, expected), "{script}");
        assert_eq!(
            first,
            Place { module: module.into(), address: place.address, ..Place::default() },
            "{script}"
        );
        if place.line.is_some() {
            let line = shop.sh(&format!("addr2line -e {module} {:#x}", place.address));
            assert!(line.contains("solver.c:3"), "{script}: {line}");
        }
    }
}

#[test]
fn names_are_as_the_source_has_them() {
    let cpp = "extern \"C\" void park();\nnamespace grid { void swap(int) { park(); } }\nint main() { grid::swap(1); }";
    let inlined = "void park(void);\nstatic inline void inner(void) { park(); }\nint main(void) { inner(); }";
    let fortran = "module halo\ncontains\nsubroutine swap\ncall park\nend subroutine\nend module\nuse halo\ncall swap\nend";
    let rust = "unsafe extern \"C\" { fn park(); }\nmod grid { pub fn swap() { unsafe { super::park() } } }\nfn main() { grid::swap() }";
    for (compiler, flags, file, source, expected) in [
        ("c++", "-g park.o", "a.cc", cpp, "grid::swap(int) a.cc:2"),
        ("c++", "park.o", "a.cc", cpp, "grid::swap(int) :0"),
        ("cc", "-g -O2 park.o", "a.c", inlined, "inner a.c:2"),
        ("gfortran", "-g -fno-underscoring park.o", "a.f90", fortran, "halo::swap a.f90:4"),
        ("gfortran", "-fno-underscoring park.o", "a.f90", fortran, "halo::swap :0"),
        ("rustc", "-g -Clink-arg=park.o", "a.rs", rust, "a::grid::swap a.rs:2"),
    ] {
        if can(&format!("{compiler} --version")) {
            let shop = Workshop::build(&format!("echo '{source}' >{file}; {compiler} {file} {flags} -o app"));
            assert_eq!(shop.run("./app").place(), expected);
        }
    }
}

#[test]
fn the_mapped_file_is_read_and_not_its_successor() {
    let shop = Workshop::build(
        "cc -g solver.c main.c park.o -o app; cc -g -fPIC -shared solver.c park.o -o libsolver.so
        cc main.c -L. -lsolver -Wl,-rpath,$PWD -o user",
    );
    let (program, library) = (shop.run("./app"), shop.run("./user"));
    shop.sh("rm app libsolver.so; sed -i '1s/^/\\n/' solver.c; cc -g solver.c main.c park.o -o app
        cc -g -fPIC -shared solver.c park.o -o libsolver.so");
    let place = program.place_in(&places());
    assert_eq!((&*place.module, &*brief(&place)), ("app", "solve solver.c:3"));
    // Only a privileged process can open a deleted library.
    let is_privileged = rustix::thread::capabilities(None)
        .unwrap()
        .effective
        .contains(rustix::thread::CapabilitySet::SYS_ADMIN);
    assert_eq!(library.place(), if is_privileged { "solve solver.c:3" } else { " :0" });
}

#[test]
fn ranks_share_a_lookup_but_a_rebuilt_program_gets_its_own() {
    let (shop, places) = (Workshop::build("cc -g solver.c main.c park.o -o app"), places());
    let ranks = [shop.run("./app"), shop.run("./app")];
    let place = ranks[0].place_in(&places);
    assert_eq!(places.of(&ranks[1].process, ranks[1].address).as_ref(), Some(&place));
    assert_eq!(places.of(&ranks[1].process, 8), None);

    let (process, address) = (ranks[0].process.clone(), ranks[0].address);
    drop(ranks);
    assert_eq!(places.of(&process, address), Some(place));
    shop.sh("sed -i '1s/^/\\n/' solver.c; cc -g solver.c main.c park.o -o new; cat new >app");
    assert_eq!(brief(&shop.run("./app").place_in(&places)), "solve solver.c:4");
}

#[test]
fn a_bad_file_costs_only_what_it_would_have_told() {
    let build = "cc -g solver.c main.c park.o -o app";
    let other = "cc -g -O1 solver.c main.c park.o -o app.debug";
    for (damage, expected) in [
        ("yes garbage | head -c 999 >junk; objcopy --update-section .debug_info=junk app".into(), "solve :0"),
        (format!("{SPLIT}; yes garbage | head -c 999 >app.debug"), " :0"),
        (format!("{SPLIT}; {other}"), " :0"),
        (format!("{SPLIT}; rm app.debug; mkfifo app.debug"), " :0"),
        (format!("{SPLIT}; rm app.debug; ln -s app.debug app.debug"), " :0"),
    ] {
        assert_eq!(Workshop::build(&format!("{build}; {damage}")).run("./app").place(), expected, "{damage}");
    }

    let shop = Workshop::build("yes garbage | head -c 9999 >junk");
    let garbage = shop.run(
        r#"python3 -SEc 'import mmap, os, time
m = mmap.mmap(os.open("junk", 0), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)
start = next(line for line in open("/proc/self/maps") if "junk" in line).split("-")[0]
print(os.getpid(), int(start, 16) + 100, flush=True); time.sleep(999)'"#,
    );
    assert_eq!(garbage.place_in(&places()), Place { module: "junk".into(), address: 99, ..Place::default() });
}

#[test]
fn a_long_or_unprintable_name_is_bounded() {
    let name = names::bounded(&format!("\x1b[2J{}/halo.c", "é".repeat(9999)));
    assert!(name.len() <= 512 && name.starts_with("?[2Jé") && name.ends_with("é/halo.c"), "{name}");
}

#[test]
fn files_are_found_in_the_processs_own_mounts() {
    if !can("unshare --map-root-user --mount true") {
        return;
    }
    let shop = Workshop::build(
        "cc -g -fPIC -shared solver.c park.o -o lib.so
        cc -static -g solver.c main.c park.o -Wl,--build-id=0xabcdef01 -o full; mkdir root inner
        cp lib.so libsolver.so; cc main.c -L. -lsolver -Wl,-rpath,$PWD/inner -o app; rm libsolver.so",
    );
    let private = |script| shop.run(&format!("unshare --map-root-user --mount sh -ec '{script}'")).place();
    assert_eq!(
        private("mount -t tmpfs none inner; cp lib.so inner/libsolver.so; exec ./app"),
        "solve solver.c:3"
    );
    let by_id = "mount -t tmpfs none root; strip full -o root/app; cp full root/kept
        mkdir -p root/usr/lib/debug/.build-id/ab; ln -s /kept root/usr/lib/debug/.build-id/ab/cdef01.debug
        mkdir root/proc; ln -s $$ root/proc/self; exec unshare --root=root /app";
    assert_eq!(private(by_id), "solve solver.c:3");
}

#[test]
fn nothing_is_read_that_the_jobs_user_could_not_read() {
    if !rustix::process::geteuid().is_root() {
        return;
    }
    let build = "cc -g solver.c main.c park.o -o app";
    for (setup, expected) in [
        ("true".into(), "solve solver.c:3"),
        ("chmod 711 app".into(), " :0"),
        (SPLIT.into(), "solve solver.c:3"),
        (format!("{SPLIT}; chmod 600 app.debug"), " :0"),
        (format!("{SPLIT}; chmod 600 app.debug; chown 65534 app.debug"), "solve solver.c:3"),
        (format!("{SPLIT}; mkdir -m 700 .debug; mv app.debug .debug"), " :0"),
    ] {
        // A second program is needed, since `setpriv` still has root's capabilities when it starts one.
        let shop = Workshop::build(&format!("{build}; {setup}"));
        assert_eq!(shop.run(&format!("{NOBODY} env ./app")).place(), expected, "{setup}");
    }
}
