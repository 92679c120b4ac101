//! PBS: `PREFIX.service/jobid/JOB`, and in older versions `pbspro/JOB` or `PREFIX.slice/PREFIX-JOB.slice`.
//! PBS Professional on cgroup v2 has `pbs_jobs.service/jobs/NUMBER.PART`.

use super::scheduler::{Scheduler, count_hosts, number};
use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::read_root_owned;

pub(super) const PBS: Scheduler = Scheduler {
    source: "pbs",
    job,
    marker: Some("PBS_JOBID"),
    // PBS's cgroups hook writes UUIDs.
    gpu_list: |environment| GpuList::of(environment.visible_devices(), Numbering::Unknown),
    // Only Torque gives the number.
    nodes: |environment| {
        let listed = || count_hosts(read_root_owned(environment.get("PBS_NODEFILE")?)?.split_whitespace());
        environment.number("PBS_NUM_NODES").or_else(listed)
    },
    ..Scheduler::PLAIN
};

fn job(above: &[&str], directory: &str) -> Option<String> {
    let id = match above {
        [.., service, "jobid"] if service.ends_with(".service") => directory.to_owned(),
        [.., "pbs_jobs.service", "jobs"] => {
            match directory.split_once('.').map(|(job, part)| (job, number(part)))? {
                (job, Some(1)) => job.to_owned(),
                // An array's elements follow.
                (job, part) => format!("{job}[{}]", part?.checked_sub(1)?),
            }
        }
        [.., "pbspro"] => directory.to_owned(),
        // Any slice's children are named so, as `user-1000.slice` is.
        [.., slice] if slice.starts_with("pbs") => {
            let rest = directory.strip_prefix(slice.strip_suffix(".slice")?)?;
            unescaped(rest.strip_prefix('-')?.strip_suffix(".slice")?)
        }
        _ => return None,
    };
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_[]".contains(&byte));
    let is_id = is_plain && id.starts_with(|first: char| first.is_ascii_digit());
    (is_id && !id.ends_with(".orphan")).then_some(id)
}

/// A unit's name with systemd's `\xNN` read back.
fn unescaped(name: &str) -> String {
    let mut pieces = name.split("\\x");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let hex = piece.split_at_checked(2);
        match hex.and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => text += &format!("{}{rest}", char::from(byte)),
            None => text += &format!("\\x{piece}"),
        }
    }
    text
}
