//! Who waits for whom in `torch.distributed` on the CPU.
//!
//! Stacks show that a rank waits, but not in which group or for which peer. So it may wait for any rank.

use super::process::{ProcessEvidence, ProcessState};
use super::wait_for::WaitFor;

/// Adds these waits to the others, and says whether there are any. Beside waits that are followed to their
/// peers, they stay waits for something unknown.
pub(super) fn add_waits(processes: &[ProcessEvidence], wait_for: &mut WaitFor) -> bool {
    let is_in_torch = |process: &&ProcessEvidence| process.state == ProcessState::InTorch;
    let waiters = processes.iter().filter(|process| process.is_waiting());
    let Some(first) = waiters.clone().next().filter(|_| waiters.clone().all(|it| is_in_torch(&it))) else {
        return false;
    };
    let is_live = |process: &&ProcessEvidence| !process.is_auxiliary && !process.has_ended();
    let all_wait = processes.iter().filter(is_live).all(|process| is_in_torch(&process));
    let differ = waiters.clone().any(|it| it.waits != first.waits || it.place != first.place);
    for (process, standing) in processes.iter().zip(&mut wait_for.standings) {
        standing.is_blocker = is_live(&process) && !is_in_torch(&process);
        standing.is_deadlocked = all_wait && differ && is_in_torch(&process);
    }
    if all_wait && !differ {
        wait_for.missing.get_or_insert_with(|| "all are in the same call, which alone proves no hang".into());
    }
    true
}
