//! Samples of real processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Instant;

use rustix::process::Signal;

use super::*;

const PRELUDE: &str = "
import ctypes, fcntl, mmap, os, select, signal, socket, subprocess, sys, threading, time
libc = ctypes.CDLL(None)
def ready(*words): print(os.readlink('/proc/self'), *words, flush=True)
def every(seconds, work):
    while True: work(); time.sleep(seconds)
def deadlock(): lock = threading.Lock(); lock.acquire(); lock.acquire()
";

/// A Python program in a process group and a directory of its own.
struct Program {
    child: Child,
    /// The process that called `ready`, and what it said.
    process: ProcessInfo,
    said: String,
    known: KnownPids,
    _directory: tempfile::TempDir,
}

impl Program {
    fn start(code: &str) -> Self {
        Self::under(&[], code)
    }

    fn under(wrapper: &[&str], code: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new("env");
        command.args(wrapper).args(["python3", "-SEc", &format!("{PRELUDE}{code}")]).current_dir(&directory);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let (pid, said) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let process = ProcessInfo::of(Pid(pid.parse().expect(code))).unwrap();
        Self { child, process, said: said.into(), known: KnownPids::default(), _directory: directory }
    }

    fn sample(&self, previous: Option<&TreeSample>) -> TreeSample {
        TreeSample::take(&self.process, &self.known, previous).unwrap()
    }

    /// The first of a series of changes that is as wanted.
    fn until(&self, what: &str, is_wanted: impl Fn(&ProcessChange) -> bool) -> ProcessChange {
        let (began, mut before) = (Instant::now(), self.sample(None));
        loop {
            sleep(Duration::from_millis(20));
            let now = self.sample(Some(&before));
            let change = now.since(&before);
            if is_wanted(&change) {
                return change;
            }
            assert!(began.elapsed() < Duration::from_secs(30), "{what}: {change:#?}");
            before = now;
        }
    }

    fn settles_on(&self, what: &str, blocked: Blocked) -> ProcessChange {
        self.until(what, |change| {
            change.threads[0].state == ThreadState::Blocked(blocked) && change.threads[0].cpu.is_zero()
        })
    }

    /// The data bytes over a series of samples, which ends when `is_enough` says so of them and its length.
    fn data_bytes(&self, is_enough: impl Fn(u64, Duration) -> bool) -> (u64, Duration) {
        let first = self.sample(None);
        let (mut before, mut bytes) = (first.clone(), 0);
        while !is_enough(bytes, before.at.since(first.at)) {
            sleep(Duration::from_millis(250));
            let now = self.sample(Some(&before));
            bytes += now.since(&before).data_bytes;
            before = now;
        }
        (bytes, before.at.since(first.at))
    }

    fn moves_data(&self, what: &str) {
        let (bytes, _) = self.data_bytes(|bytes, time| bytes >= 200_000 || time > Duration::from_secs(20));
        assert!(bytes >= 200_000, "{what}: {bytes}");
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process_group(Pid(self.child.id()).for_kernel().unwrap(), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Whether this machine lets the tests make these namespaces.
fn can(wrapper: &[&str]) -> bool {
    let works = Command::new("env").args(wrapper).arg("true").status().is_ok_and(|status| status.success());
    assert!(works || std::env::var_os("CI").is_none(), "{wrapper:?} is refused");
    works
}

#[test]
fn each_wait_is_named() {
    use Blocked::*;
    let epoll = "e = select.epoll(); e.register(r, select.EPOLLIN)";
    let listener = "s = socket.create_server(('127.0.0.1', 0))";
    for (blocked, code) in [
        (Lock, "deadlock()"),
        (Timer, "import signal; signal.signal(signal.SIGALRM, print); deadlock()"),
        (Timer, "threading.Event().wait(999)"),
        (Timer, "time.sleep(999)"),
        (Timer, "select.select([], [], [], 999)"),
        (Timer, "select.select([r], [], [], 999)"),
        (Timer, &format!("{epoll}; e.poll(999)")),
        (OwnPipe, "os.read(r, 1)"),
        (OwnPipe, "os.write(w, bytes(1 << 22))"),
        (OwnPipe, "select.select([r], [], [])"),
        (OwnPipe, "p = select.poll(); p.register(r); p.poll()"),
        (OwnPipe, &format!("{epoll}; e.poll()")),
        (OwnPipe, "os.read(os.eventfd(0), 8)"),
        (OwnPipe, "a, b = socket.socketpair(); select.select([a], [], [])"),
        (OwnPipe, "subprocess.check_output(['sleep', '999'])"),
        (Pipe, "os.read(0, 1)"),
        (Pipe, "select.select([r, 0], [], [], 999)"),
        (Pipe, "os.read(os.openpty()[1], 1)"),
        (Pipe, "os.mkfifo('f'); open('f')"),
        (Pipe, "os.mkfifo('f'); os.read(os.open('f', os.O_RDWR), 1)"),
        (Socket, &format!("{listener}; s.accept()")),
        (Socket, &format!("{listener}; {epoll}; e.register(s); e.poll(999)")),
        (Socket, &format!("{listener}; os.read(socket.create_connection(s.getsockname()).detach(), 1)")),
        (Child, "subprocess.run(['sleep', '999'])"),
        (Child, "subprocess.Popen(['sleep', '999']); os.wait()"),
        (Signal, "signal.pause()"),
        (Signal, "libc.ppoll(None, 0, None, None)"),
        (Signal, "signal.sigwait([signal.SIGUSR1])"),
        (FileLock, "a, b = open('f', 'w'), open('f'); fcntl.flock(a, 2); fcntl.flock(b, 2)"),
        (
            SharedMemory,
            "s = (ctypes.c_char * 64).from_buffer(mmap.mmap(-1, 64)); libc.sem_init(s, 1, 0); libc.sem_wait(s)",
        ),
        (Other, "os.read(libc.inotify_init(), 999)"),
    ] {
        Program::start(&format!("r, w = os.pipe(); ready(); {code}")).settles_on(code, blocked);
    }
}

#[test]
fn a_pipe_that_another_process_holds_is_not_the_trees_own() {
    for code in [
        "if os.fork(): time.sleep(999)",
        // A sibling is the writer.
        "if not os.fork(): time.sleep(999)\nif os.fork(): os.close(r); os.close(w); time.sleep(999)",
    ] {
        let program = Program::start(&format!("r, w = os.pipe()\n{code}\nready(); os.read(r, 1)"));
        program.settles_on(code, Blocked::Pipe);
    }
}

#[test]
fn a_wait_for_a_measured_child_proves_nothing() {
    for (code, inside, outside) in [
        ("os.read(r, 1)", Blocked::OwnPipe, Blocked::Pipe),
        ("os.wait()", Blocked::Child, Blocked::Other),
        ("os.waitpid(child, 0)", Blocked::Child, Blocked::Other),
    ] {
        let mut program = Program::start(&format!(
            "r, w = os.pipe(); os.fork() or deadlock(); child = os.fork() or deadlock(); ready(child); {code}"
        ));
        let change = program.settles_on(code, inside);
        assert_eq!(change.threads.iter().filter(|it| it.inner_id.is_none() && it.is_essential).count(), 2);
        program.known = Arc::new([Pid(program.said.parse().unwrap())].into());
        assert_eq!(program.settles_on(code, outside).threads.len(), 2);
    }
}

#[test]
fn a_joined_thread_is_essential_in_any_pid_namespace() {
    let code = "
joined, other = ctypes.c_ulong(), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(joined), None, libc.pause, None)
libc.pthread_create(ctypes.byref(other), None, libc.pause, None)
ready(os.getpid()); libc.pthread_join(joined, None)";
    for wrapper in [&[][..], &["unshare", "--user", "--pid", "--fork"]].into_iter().filter(|it| can(it)) {
        let program = Program::under(wrapper, code);
        let threads = program.settles_on("the join", Blocked::Mutex).threads;
        assert_eq!(threads[0].inner_id, program.said.parse().ok());
        assert_eq!(threads.iter().map(|thread| thread.is_essential).collect::<Vec<_>>(), [true, true, false]);
    }
}

#[test]
fn a_kept_reading_gives_way_when_the_thread_moves_on() {
    let mut program = Program::start(
        "threading.Thread(target=lambda: (os.read(0, 1), deadlock())).start(); ready(); time.sleep(999)",
    );
    let second_is = |state| move |change: &ProcessChange| change.threads[1].state == state;
    program.until("the read", second_is(ThreadState::Blocked(Blocked::Pipe)));
    let before = program.sample(None);
    program.child.stdin.as_ref().unwrap().write_all(b"x").unwrap();
    program.until("the lock", second_is(ThreadState::Blocked(Blocked::Lock)));
    let thread = &program.sample(Some(&before)).since(&before).threads[1];
    assert!(
        thread.state != ThreadState::Blocked(Blocked::Pipe) && thread.sleeps > 0 && !thread.cpu.is_zero()
    );

    rustix::process::kill_process(program.process.pid.for_kernel().unwrap(), Signal::STOP).unwrap();
    program.until("the stop", second_is(ThreadState::Stopped));
    program.child.kill().unwrap();
    program.child.wait().unwrap();
    assert!(TreeSample::take(&program.process, &program.known, Some(&before)).is_err());
}

#[test]
fn ended_threads_and_children_keep_their_cpu_time() {
    let program = Program::start(
        "
def burn():
    while time.thread_time() < 0.15: pass
ready(); os.read(0, 1)
thread = threading.Thread(target=burn); thread.start(); thread.join()
if not os.fork(): burn(); os._exit(0)
os.wait(); burn(); signal.pause()",
    );
    let before = program.sample(None);
    program.child.stdin.as_ref().unwrap().write_all(b"x").unwrap();
    program.settles_on("the end", Blocked::Signal);
    let ended = program.sample(Some(&before)).since(&before).ended_cpu;
    assert!((200..350).contains(&ended.as_millis()), "{ended:?}");
}

#[test]
fn data_in_files_counts() {
    for code in [
        "f = open('part', 'wb', 0); ready(); every(0.1, lambda: f.write(bytes(200_000)))",
        "f = open('part', 'ab', 0); ready(); every(0.1, lambda: f.write(bytes(200_000)))",
        "ready(); every(0.1, lambda: open('part', 'wb').write(bytes(100_000)))",
        "ready(); every(0.1, lambda: os.system('head -c 100000 /dev/zero >part'))",
        "open('in', 'wb').write(bytes(1 << 24)); f = open('in', 'rb', 0); ready(); every(0.001, lambda: f.read(999))",
    ] {
        Program::start(code).moves_data(code);
    }
}

#[test]
fn logs_and_monitoring_do_not_count() {
    let programs = [
        "t = os.openpty(); threading.Thread(target=every, args=(0.01, lambda: os.read(t[0], 999))).start()
work = lambda: os.write(t[1], b'#' * 360)",
        "f = open('events', 'a'); work = lambda: print('INFO alive ' * 20, file=f, flush=True)",
        "work = lambda: print('INFO alive ' * 20, file=open('events', 'a'))",
        "work = lambda: [open('/proc/' + f).read() for f in 'stat meminfo net/dev self/status'.split()]",
        "d = os.open('/proc', os.O_DIRECTORY)
work = lambda: (os.lseek(d, int(time.time() * 1e6) % 999_999, 0), open('/proc/meminfo').read())",
        "work = lambda: (subprocess.run(['ps', '-e', '-o', 'rss='], stdout=subprocess.DEVNULL), time.sleep(0.3))",
    ]
    .map(|code| (code, Program::start(&format!("{code}\nwork(); ready(); every(0.01, work)"))));
    std::thread::scope(|scope| {
        for (code, program) in &programs {
            scope.spawn(move || {
                let (bytes, time) = program.data_bytes(|_, time| time > Duration::from_secs(2));
                assert!(bytes < 4096 * time.as_secs(), "{code}: {bytes}");
            });
        }
    });
}

#[test]
fn data_in_sockets_counts_for_their_owner_alone() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        format!("s = socket.create_connection(('127.0.0.1', {}))", listener.local_addr().unwrap().port());
    let quiet =
        Program::start(&format!("{connect}; l = socket.create_server(('127.0.0.1', 0)); ready(); s.recv(1)"));
    let (_connection, before) = (listener.accept().unwrap(), quiet.sample(None));

    let download = Program::start(&format!("{connect}; ready(); every(0, lambda: s.recv(1 << 20))"));
    let mut stream = listener.accept().unwrap().0;
    std::thread::spawn(move || {
        while stream.write_all(&[0; 50_000]).is_ok() {
            sleep(Duration::from_millis(50));
        }
    });
    download.moves_data("a download");
    drop(download);

    let server = Program::start(
        "s = socket.create_server(('127.0.0.1', 0)); ready(s.getsockname()[1])
while True: c = s.accept()[0]; c.sendall(bytes(50_000)); c.close()",
    );
    let first = server.sample(None);
    for _ in 0..10 {
        TcpStream::connect(format!("127.0.0.1:{}", server.said))
            .unwrap()
            .read_to_end(&mut Vec::new())
            .unwrap();
    }
    let served = server.sample(Some(&first)).since(&first).data_bytes;
    assert!(served > 50_000, "{served}");
    assert!(quiet.sample(Some(&before)).since(&before).data_bytes <= 1);
}

#[test]
fn data_in_another_network_namespace_counts() {
    let wrapper = ["unshare", "--map-root-user", "--net"];
    let code = "
s = socket.socket(); fcntl.ioctl(s, 0x8914, b'lo'.ljust(16, b'\\0') + (1).to_bytes(2, sys.byteorder) + bytes(22))
s.bind(('127.0.0.1', 0)); s.listen(); a = socket.create_connection(s.getsockname()); b = s.accept()[0]
ready(); every(0.05, lambda: (a.send(bytes(30_000)), b.recv(1 << 20)))";
    if can(&wrapper) {
        Program::under(&wrapper, code).moves_data("a transfer");
    }
}
