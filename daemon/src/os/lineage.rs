//! A process's ancestors, and the launcher among them.

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::process::{Pid, ProcessKey, Stat};

/// No launcher is further up than this.
const GENERATIONS: usize = 16;
/// Nor is a worker's rank further up than this.
const NEAR: usize = 4;

/// Whether a process's name is that of a program which starts ranks. `mpirun.mpich` is one too.
pub(crate) fn is_launcher(command: &str) -> bool {
    const NAMES: &str = "mpirun mpiexec orterun orted prterun prted prte hydra_pmi_proxy torchrun pt_elastic";
    NAMES.split(' ').any(|name| command.split('.').next() == Some(name))
}

/// Whether a process starts ranks. torchrun goes by Python's name at first, and in older releases for good.
fn starts_ranks(pid: Pid, stat: &Stat) -> bool {
    let is_torchrun = |line: Vec<u8>| {
        let script = line.split(|&byte| byte == 0).skip(1).find(|word| !word.starts_with(b"-"));
        let name = script.and_then(|path| path.rsplit(|&byte| byte == b'/').next());
        matches!(name, Some(b"torchrun" | b"torch.distributed.run" | b"torch.distributed.launch"))
    };
    is_launcher(&stat.command)
        || stat.command.starts_with("python") && pid.read("cmdline").is_ok_and(is_torchrun)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The nearest ancestors, from the parent.
    pub ancestors: Vec<ProcessKey>,
    /// The outermost launcher that the process is, or descends from.
    pub launcher: Option<ProcessKey>,
    /// The process is a launcher itself.
    pub is_launcher: bool,
}

impl Lineage {
    pub(super) fn of(pid: Pid, stat: &Stat) -> Self {
        let parent =
            |child: Pid| Some(child).filter(|pid| pid.0 != 0).and_then(|pid| Some((pid, Stat::of(pid)?)));
        let above = std::iter::successors(parent(stat.parent), |(_, stat)| parent(stat.parent));
        let above: Vec<_> = above.take(GENERATIONS).collect();
        let line: Vec<_> =
            [(pid, stat)].into_iter().chain(above.iter().map(|(pid, stat)| (*pid, stat))).collect();
        let by_name = line.iter().rfind(|(pid, stat)| starts_ranks(*pid, stat));
        // A program may call torchrun's library, which makes each rank the leader of a session.
        let by_rank = || {
            let leader = line.iter().position(|(pid, _)| pid.0 == stat.session)?;
            let environment = Pid(stat.session).read("environ").ok()?;
            Environment(&environment).get("TORCHELASTIC_RUN_ID").and(line.get(leader + 1))
        };
        Self {
            is_launcher: by_name.is_some() && starts_ranks(pid, stat),
            ancestors: above.iter().take(NEAR).map(|(pid, stat)| stat.key(*pid)).collect(),
            launcher: by_name.or_else(by_rank).map(|(pid, stat)| stat.key(*pid)),
        }
    }
}
