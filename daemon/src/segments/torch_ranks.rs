//! Notices the ranks of `torch.distributed`. On gloo they call no runtime that the shim measures.

use crate::os::{Discovery, Environment, ExitWatch, Pid, ProcessInfo, Stat};

/// Wrappers and workers are never nested deeper than this.
const GENERATIONS: usize = 8;

/// A process that is a rank of `torch.distributed`.
pub(crate) struct TorchRank {
    pub process: ProcessInfo,
    pub watch: ExitWatch,
    /// The rank and the number of ranks.
    pub rank: (Option<u32>, Option<u32>),
}

/// The rank that a process is, or that it is a worker of: a data loader's workers have their rank's variables.
/// Nothing is given for one that is `known`.
pub(super) fn find(pid: Pid, known: impl Fn(Pid) -> bool) -> Option<TorchRank> {
    let with_variables = |pid: Pid| Some((pid, pid.read("environ").ok()?));
    let first = with_variables(pid)?;
    let rank = Some(Environment(&first.1).rank()).filter(|(rank, _)| rank.is_some())?;
    let line = std::iter::successors(Some(first), |(pid, _)| with_variables(Stat::of(*pid)?.parent));
    let line =
        Vec::from_iter(line.take(GENERATIONS).take_while(|(_, bytes)| Environment(bytes).rank() == rank));
    if line.iter().any(|(pid, _)| known(*pid)) {
        return None;
    }
    let (pid, bytes) = line.iter().rfind(|(pid, bytes)| is_rank(*pid, Environment(bytes)))?;
    let (watch, environment) = (ExitWatch::open(*pid), Environment(bytes));
    let run = environment.get("GPUTALLY_RUN").and_then(|tag| tag.parse().ok());
    let process = ProcessInfo { run, discovery: Some(Discovery::Sweep), ..ProcessInfo::of(*pid)? };
    (environment.get("GPUTALLY_LEVEL") != Some("off")).then_some(TorchRank { process, watch, rank })
}

/// PyTorch's launchers set `LOCAL_RANK`, which shows a rank early. Under others only gloo's threads do.
fn is_rank(pid: Pid, environment: Environment) -> bool {
    if environment.number("LOCAL_RANK").is_some() {
        let has_torch =
            |maps: Vec<u8>| maps.split(|&byte| byte == b'\n').any(|line| line.ends_with(b"/libtorch_cpu.so"));
        return pid.read("maps").is_ok_and(has_torch);
    }
    pid.threads()
        .take(256)
        .any(|id| pid.read_line(&format!("task/{id}/comm")).is_ok_and(|name| name == b"gloo_tcp_loop\n"))
}
