//! The spellings of schedulers' cgroups and variables.

use super::ALL;
use super::slurm::SLURM;
use crate::jobs::cgroups::parts;
use crate::jobs::gpu_list::{GpuList, Numbering};
use crate::os::Environment;

const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const POD: &str = "0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0";

/// The outermost job in a path, with its step and task.
fn read(path: &str) -> String {
    let path = path.replace("{ID}", ID).replace("{POD}", POD).replace("{POD_}", &POD.replace('-', "_"));
    let path = parts(&path);
    let found = (0..path.len()).flat_map(|depth| ALL.map(|it| (depth, it))).find_map(|(depth, scheduler)| {
        let job = format!("{}:{}", scheduler.source, (scheduler.job)(&path[..depth], path[depth])?);
        let (step, task) = (scheduler.step)(path[depth], &path[depth + 1..]);
        Some([Some(job), step, task.map(|task| task.to_string())])
    });
    found.into_iter().flatten().flatten().collect::<Vec<_>>().join(" ").replace(POD, "{POD}")
}

#[test]
fn each_spelling_names_its_job() {
    for (path, expected) in [
        ("/slurm/uid_1000/job_12/step_0/task_3", "slurm:12 0 3"),
        ("/slurm_gpu07/uid_0/job_12/step_extern", "slurm:12 extern"),
        ("/system.slice/slurmstepd.scope/job_12/step_batch/user/task_special", "slurm:12 batch"),
        ("/hpc.slice/gpu07_slurmstepd.scope/job_12/step_interactive/slurm", "slurm:12 interactive"),
        ("/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_3", "slurm:s5K1KKYAYG5D00 0 3"),
        ("/kubepods/pod{POD}/{ID}", "k8s:{POD} 0123456789ab"),
        ("/kubepods/besteffort/pod{POD}/crio-{ID}", "k8s:{POD} 0123456789ab"),
        ("/kubepods.slice/kubepods-pod{POD_}.slice/docker-{ID}.scope", "k8s:{POD} 0123456789ab"),
        (
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{POD_}.slice/crio-{ID}.scope/container",
            "k8s:{POD} 0123456789ab",
        ),
        (
            "/system.slice/containerd.service/kubepods-burstable-pod{POD_}.slice:cri-containerd:{ID}",
            "k8s:{POD} 0123456789ab",
        ),
        ("/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{POD_}.slice", "k8s:{POD}"),
        ("/docker/{ID}/init", "docker:0123456789ab"),
        ("/system.slice/docker-{ID}.scope", "docker:0123456789ab"),
        ("/machine.slice/libpod-{ID}.scope/container", "podman:0123456789ab"),
        ("/libpod_parent/libpod-{ID}", "podman:0123456789ab"),
        ("/site.service/jobid/123[4].server", "pbs:123[4].server"),
        ("/pbs_jobs.service/jobs/501.1/1", "pbs:501"),
        ("/pbs_jobs.service/jobs/501.4/1", "pbs:501[3]"),
        ("/slurm/uid_1000/job_12/step_0+1/task_3", "slurm:12 0+1 3"),
        ("/lsf/cluster1/job.1234.5678.1700000000", "lsf:1234"),
        ("/lsf/cluster1/job.1234[7].5678.1700000000", "lsf:1234[7]"),
        ("/htcondor/condor_var_lib_condor_execute_slot1_10@gpu133", "condor:slot1_10"),
        (
            "/system.slice/htcondor/_scratch_slot2@n1.example.slice/_scratch_slot2@n1.example.scope",
            "condor:slot2",
        ),
        ("/UGE/123.1", "sge:123.1"),
        ("/ocs8012.slice/ocs8012-jobs.slice/ocs8012.123.scope", "sge:123.1"),
        ("/ocs8012.slice/ocs8012-jobs.slice/ocs8012.123.4.scope", "sge:123.4"),
        (
            "/ocs8012.slice/ocs8012-jobs.slice/ocs8012-jobs-123.4.slice/ocs8012.123.4.master.scope",
            "sge:123.4",
        ),
        ("/nomad.slice/share.slice/{POD}.train.v2.scope", "nomad:{POD} train.v2"),
        ("/nomad/{POD}.train", "nomad:{POD} train"),
        ("/pbspro/123.server", "pbs:123.server"),
        (r"/pbspro.slice/pbspro-123\x5b4\x5d.head\x2d1.slice", "pbs:123[4].head-1"),
        ("/user.slice/user@977.service/app.slice/imp-shell-3-fB7z9aQ.service", "flux:fB7z9aQ"),
    ] {
        assert_eq!(read(path), expected, "{path}");
    }
}

#[test]
fn what_only_looks_like_a_job_is_none() {
    for path in [
        "/system.slice/slurmstepd.scope/system",
        "/system.slice/slurmstepd.scope/job_+1",
        "/system.slice/slurmstepd.scope/sILOUKKYAYG5D0",
        "/jenkins/job_12",
        "/slurm/system/job_12",
        "/user.slice/user-1000.slice/session-3.scope",
        "/pbs_jobs.service/jobid/123.server.orphan",
        r"/pbspro.slice/pbspro-1\x1b.slice",
        "/kubepods/burstable/podcast",
        "/machine.slice/libpod-conmon-{ID}.scope",
        "/docker/buildx",
        "/htcondor/daemons.slice",
        "/ci/execute_slot1@n1",
        "/pbs_jobs.service/jobs/501.0",
        "/lsf/cluster1/job.x.1.2",
        "/ci/cluster1/job.1.2.3",
        "/ocs8012-jobs.slice/ocs8012.shepherd.scope",
        "/system.slice/{POD}.train.scope",
        "/system.slice/shell-0-server.service",
    ] {
        assert_eq!(read(path), "", "{path}");
    }
}

#[test]
fn slurmstepds_title_has_the_jobs_number() {
    assert_eq!(
        (SLURM.alias_in_title)(b"slurmstepd: [4711.extern stepmgr]\0\xff").as_deref(),
        Some("slurm:4711")
    );
    assert_eq!((SLURM.alias_in_title)(b"/usr/sbin/slurmstepd\0infinity"), None);
}

#[test]
fn each_scheduler_reads_its_own_environment() {
    for (source, environment, list, numbering) in [
        ("slurm", "SLURM_STEP_GPUS=2\0SLURM_JOB_GPUS=2,3\0CUDA_VISIBLE_DEVICES=0", "2", Numbering::Slurm),
        ("slurm", "SLURM_STEP_ID=0\0SLURM_JOB_GPUS=2,3", "", Numbering::Slurm),
        ("slurm", "SLURM_STEP_ID=4294967290\0SLURM_JOB_GPUS=2,3", "2,3", Numbering::Slurm),
        ("lsf", "CUDA_VISIBLE_DEVICES=0\0CUDA_VISIBLE_DEVICES_ORIG=3", "3", Numbering::Driver),
        ("pbs", "CUDA_VISIBLE_DEVICES=GPU-aa,0", "GPU-aa", Numbering::Unknown),
        ("flux", "CUDA_VISIBLE_DEVICES=0\0ROCR_VISIBLE_DEVICES=5", "5", Numbering::Pci),
        ("flux", "CUDA_VISIBLE_DEVICES=-1", "", Numbering::Pci),
        ("k8s", "NVIDIA_VISIBLE_DEVICES=MIG-aa\0CUDA_VISIBLE_DEVICES=1", "MIG-aa", Numbering::Driver),
        (
            "condor",
            "_CONDOR_AssignedGPUs=GPU-aa, GPU-bb\0CUDA_VISIBLE_DEVICES=0,1",
            "GPU-aa,GPU-bb",
            Numbering::Unknown,
        ),
        ("docker", "NVIDIA_VISIBLE_DEVICES=0:1,nvidia.com/gpu=2", "0:1,nvidia.com/gpu=2", Numbering::Driver),
        ("docker", "NVIDIA_VISIBLE_DEVICES=all", "", Numbering::Driver),
    ] {
        let scheduler = ALL.into_iter().find(|scheduler| scheduler.source == source).unwrap();
        let gpu_list = (scheduler.gpu_list)(Environment(environment.as_bytes()));
        assert_eq!(
            (gpu_list.is_empty(), gpu_list),
            (list.is_empty(), GpuList::of(Some(list), numbering)),
            "{source}"
        );
    }
}

#[test]
fn lsf_lists_its_hosts_with_their_slots() {
    assert_eq!((super::lsf::LSF.nodes)(Environment(b"LSB_MCPU_HOSTS=a 1 b 4 a 3 \0")), Some(2));
}
