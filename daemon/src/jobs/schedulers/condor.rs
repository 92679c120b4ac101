//! HTCondor: `htcondor/EXECUTE-DIRECTORY_SLOT@HOST`, with or without `.slice`.

use super::scheduler::{Scheduler, number};
use crate::jobs::gpu_list::{GpuList, Numbering};

/// The cgroup has only the slot's name, which one job after another gets.
pub(super) const CONDOR: Scheduler = Scheduler {
    source: "condor",
    job,
    reuses_names: true,
    marker: Some("_CONDOR_SLOT"),
    gpu_list: |environment| {
        let mut list = GpuList::of(environment.get("_CONDOR_AssignedGPUs"), Numbering::Unknown);
        list.add(GpuList::of(environment.visible_devices(), Numbering::Unknown));
        list
    },
    ..Scheduler::PLAIN
};

fn job(above: &[&str], directory: &str) -> Option<String> {
    let name = directory.split('@').next()?.trim_end_matches(".slice");
    let slot = name.rsplit_once("_slot").filter(|_| above.last().is_some_and(|it| it.contains("condor")))?.1;
    slot.split('_').all(|part| number(part).is_some()).then(|| format!("slot{slot}"))
}
