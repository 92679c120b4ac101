//! The checks of the node's daemon: its configuration, its answer and its sockets.

use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use gputally_daemon::settings::{File, Metrics};
use gputally_daemon::{API_SOCKET, SHIM_SOCKET, Settings};
use gputally_proto::v1 as pb;
use itertools::Itertools;
use rustix::fs::Access;

use super::daemon_link::DaemonLink;
use super::finding::{Finding, Status};
use crate::arguments::Drivers;
use crate::configure;

const RESTART: &str = "restart the daemon, with `systemctl restart gputally`";
/// A healthy daemon collects every second.
const MAX_SNAPSHOT_AGE_SECONDS: i64 = 30;

/// With a bad file, the other checks go on with the defaults.
pub fn configuration(path: Option<&Path>, drivers: &Drivers) -> (Finding, Settings) {
    let read = path.map_or_else(|| Ok(File::default()), File::read).map_err(|all| all.iter().join("; "));
    let with_flags =
        |file: File| configure::with_drivers(&file, drivers).map_err(|error| format!("{error:#}"));
    match (read.and_then(with_flags), path) {
        (Ok(settings), Some(path)) if path.metadata().is_ok_and(|found| found.mode() & 0o004 == 0) => {
            let path = path.display();
            let detail =
                format!("not every user can read {path}, which Slurm's TaskProlog does as the job's owner");
            (Finding::warning(detail, format!("run `chmod o+r {path}`; it holds no secret")), settings)
        }
        (Ok(settings), Some(path)) => {
            let valid = Finding::ok(format!("{} is valid", path.display()));
            (Finding::of_all([valid].into_iter().chain(metrics(&settings.metrics)).collect()), settings)
        }
        (Ok(settings), None) => (Finding::ok("there is no file, so the defaults apply"), settings),
        (Err(problems), _) => (
            Finding::failed(problems, "correct the file, and try it with `gputally daemon --check`"),
            with_flags(File::default()).unwrap_or_default(),
        ),
    }
}

/// A site may want only the devices' series, so missing job series are no fault.
fn metrics(settings: &Metrics) -> Option<Finding> {
    let is_open = |path: &&Path| {
        path.metadata().is_ok_and(|found| found.mode() & 0o004 != 0)
            && path.ancestors().skip(1).all(|up| up.metadata().ok().is_none_or(|it| it.mode() & 0o001 != 0))
    };
    let token = settings.token_file.as_deref().filter(|_| settings.listen.is_some() && !settings.public_jobs);
    let exposed = token.filter(is_open).map(Path::display).map(|path| {
        let detail = format!("every user can read the token in {path}, and with it every job's metrics");
        Finding::warning(detail, format!("run `chmod 600 {path}`, and replace the token"))
    });
    exposed.or(settings.why_jobs_are_hidden().map(Finding::ok))
}

pub fn daemon(runtime_dir: &Path, timeout: Duration) -> (Finding, Option<pb::Node>) {
    let socket = runtime_dir.join(API_SOCKET);
    if socket.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        let detail = format!("none is running at {}, so only `gputally run` measures", socket.display());
        let cure =
            "start it with `systemctl enable --now gputally`, or name its directory with --runtime-dir";
        return (Finding::warning(detail, cure), None);
    }
    match DaemonLink::of_node(runtime_dir, timeout).node() {
        Ok(node) => (check_node(&node, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()), Some(node)),
        Err(error) => (Finding::from_message(&format!("{error:#}"), RESTART), None),
    }
}

fn check_node(node: &pb::Node, now: Duration) -> Finding {
    let mut parts = vec![Finding::ok(format!("version {} answers", node.version))];
    if node.version != env!("CARGO_PKG_VERSION") {
        let detail = format!("it is version {}, and this is {}", node.version, env!("CARGO_PKG_VERSION"));
        parts.push(Finding::warning(detail, RESTART));
    }
    let age = now.as_secs().cast_signed() - node.snapshot_time.unwrap_or_default().seconds;
    if age > MAX_SNAPSHOT_AGE_SECONDS {
        parts.push(Finding::failed(format!("it answers, but last collected {age} s ago"), RESTART));
    }
    if let Some(history) =
        node.history.as_ref().filter(|history| history.state() == pb::HistoryState::Failing)
    {
        let cure = "give the daemon a state directory that it can write to, with room in it";
        parts.push(Finding::failed(history.problem.trim_end_matches('.'), cure));
    }
    let refusals = node.refused_segments.iter();
    for refused in refusals.filter(|refused| refused.cause() == pb::RefusalCause::Version) {
        let detail = format!("it has refused {} of another version's processes", refused.count);
        parts.push(Finding::warning(detail, "give jobs the shim of the daemon's own version"));
    }
    Finding::of_all(parts)
}

pub fn kubernetes(daemon: Option<&pb::Surroundings>) -> Finding {
    let Some(status) = daemon.and_then(|daemon| daemon.kubernetes.as_ref()) else {
        return Finding::skipped("no daemon has found a kubelet");
    };
    let warnings =
        status.problems.iter().map(|it| Finding { status: Status::Warning, ..Finding::from_message(it, "") });
    Finding::of_all(
        warnings.chain([Finding::ok("the kubelet answers, and the NRI plug-in is connected")]).collect(),
    )
}

pub fn sockets(runtime_dir: &Path, daemon_answers: bool) -> Finding {
    let exists =
        |name| !runtime_dir.join(name).symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound);
    if !daemon_answers && !exists(API_SOCKET) && !exists(SHIM_SOCKET) {
        return Finding::skipped("there is no daemon");
    }
    let shown = runtime_dir.display();
    let mut parts = vec![Finding::ok(format!("every user can reach both in {shown}"))];
    let real = runtime_dir.canonicalize().unwrap_or_else(|_| runtime_dir.to_owned());
    let mode = |path: &Path| path.metadata().ok().map(|found| found.mode());
    if mode(&real).is_some_and(|mode| mode & 0o002 != 0) {
        let detail = format!("every user can write in {shown}, and so pose as the daemon");
        parts.push(Finding::failed(detail, format!("run `chmod o-w {shown}`")));
    }
    if let Some(closed) = real.ancestors().find(|dir| mode(dir).is_some_and(|mode| mode & 0o001 == 0)) {
        let closed = closed.display();
        let detail = format!("other users cannot enter {closed}, so their jobs cannot report");
        parts.push(Finding::warning(
            detail,
            format!("run `chmod o+x {closed}`, or choose another runtime_dir"),
        ));
    }
    parts.extend(
        [API_SOCKET, SHIM_SOCKET].into_iter().filter_map(|name| check_socket(&runtime_dir.join(name))),
    );
    Finding::of_all(parts)
}

fn check_socket(socket: &Path) -> Option<Finding> {
    let path = socket.display();
    let chmod = format!("run `chmod 666 {path}`");
    Some(match socket.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Finding::failed(
            format!("{path} is missing"),
            format!("{RESTART}; a container needs the whole directory"),
        ),
        Err(error) => {
            Finding::failed(format!("{path}: {error}"), "let every user enter the directories above it")
        }
        Ok(found) if !found.file_type().is_socket() => {
            Finding::failed(format!("{path} is no socket"), format!("move it, and {RESTART}"))
        }
        Ok(_) if rustix::fs::access(socket, Access::WRITE_OK).is_err() => {
            Finding::failed(format!("you may not connect to {path}"), chmod)
        }
        Ok(found) if found.mode() & 0o002 == 0 => {
            Finding::warning(format!("not every user may connect to {path}"), chmod)
        }
        Ok(_) => return None,
    })
}

#[test]
fn a_daemon_that_answers_can_still_be_unhealthy() {
    let healthy = pb::Node { version: env!("CARGO_PKG_VERSION").into(), ..Default::default() };
    let history = Some(pb::History { state: pb::HistoryState::Failing.into(), problem: "Full.".into() });
    let refused_segments = vec![pb::SegmentRefusal { cause: pb::RefusalCause::Version.into(), count: 2 }];
    for (node, age, expected) in [
        (healthy.clone(), 1, Status::Ok),
        (healthy.clone(), 31, Status::Failed),
        (pb::Node { version: "0.0.1".into(), ..healthy.clone() }, 1, Status::Warning),
        (pb::Node { history, ..healthy.clone() }, 1, Status::Failed),
        (pb::Node { refused_segments, ..healthy }, 1, Status::Warning),
    ] {
        assert_eq!(check_node(&node, Duration::from_secs(age)).status, expected, "{node:?}");
    }
}
