//! The verdicts that follow from efficiency: computing, or else the largest loss.

use std::time::Duration;

use super::words::{count, devices, percent, time};
use super::{DeviceUse, Evidence, Hosts, Kind, Shares, Thresholds, Verdict};
use crate::additive::share;

/// Keeps a sum of shares that is at a threshold from rounding to just under it.
const ROUNDING: f64 = 1e-9;
/// Threads wait for a CPU for a smaller share of their time than this on any busy node.
const MIN_STARVED: f64 = 0.2;
/// A smaller difference between two devices' sampled shares is noise.
const MIN_DELAY: f64 = 0.03;

/// A shorter job may be mostly its launcher's start.
const LONG_JOB: Duration = Duration::from_secs(2);

/// `None` without the figures.
pub(super) fn judge(evidence: &Evidence, thresholds: &Thresholds) -> Option<Verdict> {
    let verdict = if evidence.devices.is_empty() {
        without_devices(&evidence.hosts, thresholds)?
    } else {
        let each = evidence.devices.iter().map(|device| Some((device, device.shares?)));
        Devices::new(each.collect::<Option<_>>()?).judge(&evidence.hosts, thresholds)
    };
    Some(Verdict { reason: format!("over {}, {}", time(evidence.window), verdict.reason), ..verdict })
}

/// How the reason ends that [`too_little`] gives.
pub(super) const TOO_LITTLE: &str = "were measured";

/// Why a `measured` time says nothing of a job of this `length`, if it is some but too little.
pub fn too_little(measured: Duration, length: Duration) -> Option<String> {
    let least = (length / 20).min(Duration::from_secs(1)).max(length / 100);
    (!measured.is_zero() && measured < least && length >= LONG_JOB)
        .then(|| format!("only {} of {} {TOO_LITTLE}", time(measured), time(length)))
}

fn lost(loss: f64, kind: Kind, reason: String, advice: &str) -> Verdict {
    Verdict { loss: Some(loss), ..Verdict::new(kind, reason, advice) }
}

fn without_devices(hosts: &Hosts, thresholds: &Thresholds) -> Option<Verdict> {
    let useful = hosts.time.shares().useful?;
    let queued = hosts.cpu_shares().map_or(0.0, |(_, queued)| queued);
    let verdict = match useful + ROUNDING >= thresholds.computing_from {
        true => useful_hosts(hosts, useful),
        false => host_loss(hosts)?,
    };
    // Every state's time includes its part of the waiting for a CPU.
    let on_cpu = 1.0 - queued;
    let is_starved = useful * on_cpu + ROUNDING < thresholds.computing_from
        && queued > verdict.loss.unwrap_or(0.0) * on_cpu
        && queued >= MIN_STARVED;
    Some(if is_starved { cpu_starved(queued, queued) } else { verdict })
}

/// Time outside every runtime is useful, unless the job sleeps through it.
fn useful_hosts(hosts: &Hosts, useful: f64) -> Verdict {
    let seen = format!("{} of the host time was", percent(useful));
    match hosts.cpu_shares().map(|(running, queued)| running + queued) {
        Some(awake) if awake < useful / 2.0 => {
            let reason =
                format!("its processes slept or waited for I/O for {} of the time", percent(1.0 - awake));
            lost(1.0 - awake, Kind::Underused, reason, "see what they wait for")
        }
        None if hosts.cpu.is_some() => {
            let reason = format!("{seen} outside every runtime, but its use of CPUs was not sampled");
            Verdict::new(Kind::Unknown, reason, "let the job run for longer")
        }
        _ => Verdict::new(Kind::Computing, format!("{seen} useful"), ""),
    }
}

fn cpu_starved(loss: f64, queued: f64) -> Verdict {
    let reason = format!("its threads were ready but had no CPU for {} of their time", percent(queued));
    let advice = "give it more cores or fewer threads, and check its binding and CPU quota";
    lost(loss, Kind::CpuStarved, reason, advice)
}

/// The share of the main lanes' time that went to compiling kernels.
pub(super) fn compiling(hosts: &Hosts) -> f64 {
    share(hosts.time.gpu_compile, hosts.main_lanes()).unwrap_or(0.0)
}

fn compiling_kernels(loss: f64, hosts: &Hosts) -> Verdict {
    let reason = format!("the hosts spent {} of the time compiling kernels", percent(compiling(hosts)));
    let advice = "compile kernels ahead of time, or keep the runtime's cache between runs";
    lost(loss, Kind::HostBound, reason, advice)
}

fn host_loss(hosts: &Hosts) -> Option<Verdict> {
    let host = &hosts.time;
    let of_all = |part| share(part, host.states().total());
    let (uneven, communication) = mpi_losses(hosts);
    let (serial, barriers) = (of_all(host.openmp_serial_idle)?, of_all(host.openmp_imbalance)?);
    let imbalance = uneven + serial + barriers;
    let (scheduling, runtime) = (of_all(host.openmp_scheduling)?, of_all(host.gpu_runtime)?);
    Some(if of_all(host.gpu_compile)? > (runtime / 2.0).max(scheduling).max(imbalance + communication) {
        compiling_kernels(runtime, hosts)
    } else if scheduling.max(runtime) > imbalance + communication {
        let (loss, place, advice) = if scheduling > runtime {
            (scheduling, "OpenMP's scheduling", "use larger chunks, or fewer and larger tasks")
        } else {
            (runtime, "a GPU runtime that ran nothing", "see which calls it is in with `gputally ps`")
        };
        lost(loss, Kind::HostBound, format!("{} of the host time went to {place}", percent(loss)), advice)
    } else if communication > imbalance || uneven >= serial + barriers {
        by_mpi(hosts, imbalance, communication)
    } else {
        let (loss, place, advice) = if serial > barriers {
            (serial, "outside parallel regions", "parallelise the serial parts, or use fewer threads")
        } else {
            let advice = "share the iterations out evenly, and do less inside locks and critical sections";
            (barriers, "at barriers and locks", advice)
        };
        let reason = format!("OpenMP's threads waited {place} for {} of the host time", percent(loss));
        lost(imbalance, Kind::Imbalanced, reason, advice)
    })
}

/// What the ranks lose to imbalance, and to communication.
fn mpi_losses(hosts: &Hosts) -> (f64, f64) {
    hosts.mpi.mean().map_or((0.0, 0.0), |mean| {
        let best = hosts.mpi.best_rank.max(mean);
        (best - mean, 1.0 - best)
    })
}

fn by_mpi(hosts: &Hosts, imbalance: f64, communication: f64) -> Verdict {
    let Some(mean) = hosts.mpi.mean() else {
        let reason =
            "its time went to MPI, but no process was seen to start MPI, so ranks cannot be compared";
        return Verdict::new(Kind::Unknown, reason, "see what the report lists under \"Not seen\"");
    };
    if communication > imbalance {
        let bound = if communication < 0.99 { "at least " } else { "" };
        let reason = format!("every rank was in MPI for {bound}{} of the time", percent(communication));
        let advice = "send fewer and larger messages, overlap them with work, or use fewer ranks";
        return lost(communication, Kind::CommunicationBound, reason, advice);
    }
    let reason = format!(
        "the others waited in MPI for {}, which was outside MPI for {} of the time against a mean of {}",
        hosts.straggler.map_or("one rank".into(), |who| who.to_string()),
        percent(1.0 - communication),
        percent(mean),
    );
    let advice = "share the work out more evenly, or see what slows that rank";
    Verdict {
        culprits: hosts.straggler.into_iter().collect(),
        ..lost(imbalance, Kind::Imbalanced, reason, advice)
    }
}

/// At least one device, each with its shares.
struct Devices<'a> {
    all: Vec<(&'a DeviceUse, Shares)>,
    /// The sampled device whose process keeps arriving last at NCCL's collectives, while it lacks work.
    latest: Option<(&'a DeviceUse, Shares, f64)>,
}

impl<'a> Devices<'a> {
    /// A device that waits in a collective is busy to the driver, so sampled shares hide most such waits. They are
    /// taken to be what a device is busier than the latest rank's, for no longer than that rank lags.
    fn new(all: Vec<(&'a DeviceUse, Shares)>) -> Self {
        let mut devices = Self { all, latest: None };
        let mean = devices.mean(|shares| shares.kernel);
        let each = devices.all.iter().filter_map(|&(device, shares)| Some((device, shares, device.late?)));
        // A rank that waits for another for longer than it lags does not set the pace. The rank that waits least
        // may be on another communicator, so it holds others up only by as much as it lags or has more work.
        let waits_least = each.clone().min_by(|a, b| a.1.collective.total_cmp(&b.1.collective));
        let held_up = |shares: Shares| {
            waits_least.map_or(0.0, |(_, other, late)| {
                (shares.collective - other.collective).min(other.kernel - mean + late)
            })
        };
        let each = each.filter(|&(_, shares, late)| late > held_up(shares));
        let delay = |&(_, shares, late): &(_, Shares, f64)| late.min(mean - shares.kernel);
        devices.latest =
            each.filter(|it| delay(it) >= MIN_DELAY).max_by(|a, b| delay(a).total_cmp(&delay(b)));
        if let Some((_, latest, late)) = devices.latest {
            for (_, shares) in devices.all.iter_mut().filter(|(device, _)| device.late.is_some()) {
                let waited = (shares.kernel - latest.kernel).min(late - shares.collective).max(0.0);
                (shares.kernel, shares.collective) = (shares.kernel - waited, shares.collective + waited);
            }
        }
        devices
    }

    fn mean(&self, part: impl Fn(&Shares) -> f64) -> f64 {
        self.all.iter().map(|(_, shares)| part(shares)).sum::<f64>() / self.all.len() as f64
    }

    /// The device with the least of `part`, and how much it has.
    fn least(&self, part: impl Fn(&Shares) -> f64) -> (&DeviceUse, f64) {
        let all = self.all.iter().map(|(device, shares)| (*device, part(shares)));
        all.fold((self.all[0].0, f64::INFINITY), |least, next| if next.1 < least.1 { next } else { least })
    }

    fn judge(&self, hosts: &Hosts, thresholds: &Thresholds) -> Verdict {
        let kernel = self.mean(|shares| shares.kernel);
        let source = match self.all.iter().find(|(device, _)| device.is_sampled) {
            Some((device, _)) if device.late.is_some() => " (sampled, and with short waits for peers)",
            Some(_) => " (sampled)",
            None => "",
        };
        let on = count(self.all.len(), "device");
        let ran = format!("kernels ran for {} of the time on {on}{source}", percent(kernel));
        if kernel + ROUNDING >= thresholds.computing_from {
            return Verdict::new(Kind::Computing, ran, "");
        }
        let (collective, idle) = (self.least(|shares| shares.collective).1, self.least(idle_share).1);
        let copy = self.mean(|shares| shares.copy);
        let imbalance = 1.0 - kernel - copy - collective - idle;
        if imbalance >= collective.max(copy).max(idle) {
            self.imbalanced(imbalance, thresholds)
        } else if collective >= copy.max(idle) {
            let reason = format!("{ran}, and collectives for at least {} on each", percent(collective));
            let advice =
                "overlap collectives with kernels, use fewer and larger ones, or check the interconnect";
            lost(collective, Kind::CommunicationBound, reason, advice)
        } else if copy >= idle {
            let advice = "keep data on the device, use pinned memory, and overlap copies with kernels";
            lost(copy, Kind::TransferBound, format!("{ran}, and copies alone for {}", percent(copy)), advice)
        } else {
            starved(&ran, idle, hosts)
        }
    }

    fn imbalanced(&self, loss: f64, thresholds: &Thresholds) -> Verdict {
        let advice = "share the work out more evenly, or see what slows that one: its input, its CPU cores or its device";
        let blame = |device: &DeviceUse, reason| Verdict {
            culprits: device.user.into_iter().collect(),
            ..lost(loss, Kind::Imbalanced, reason, advice)
        };
        if let Some((device, shares, late)) = self.latest {
            let reason = format!(
                "the others waited for {}, which was behind them in NCCL's collectives for {} of the time, \
                 and whose device was busy for {} against a mean of {} (sampled)",
                device.user.map_or_else(|| format!("the process on {}", device.id), |who| who.to_string()),
                percent(late),
                percent(shares.busy()),
                percent(self.mean(Shares::busy)),
            );
            return blame(device, reason);
        }
        let unused = self.all.iter().filter(|(_, shares)| shares.busy() < thresholds.idle_below);
        let unused: Vec<_> = unused.map(|(device, _)| *device).collect();
        if !unused.is_empty() {
            let (some, all) = (unused.len(), self.all.len());
            let reason = format!("{some} of its {all} devices went unused: {}", devices(&unused));
            return lost(loss, Kind::Imbalanced, reason, "ask for fewer devices, or give each rank its own");
        }
        // The last to reach a collective spends least in it. Without collectives the busiest sets the pace.
        let (latest, in_collectives) = self.least(|shares| shares.collective);
        let mean = self.mean(|shares| shares.collective);
        let (device, place, own, mean) = if mean - in_collectives >= loss / 2.0 {
            (latest, "in collectives", in_collectives, mean)
        } else {
            let (busiest, idle) = self.least(idle_share);
            // Under NCCL the busiest device may be the one that waits longest.
            if busiest.late.is_some() {
                let (least, most) = (percent(self.least(Shares::busy).1), percent(1.0 - idle));
                let reason =
                    format!("its devices were busy for between {least} and {most} of the time (sampled)");
                let advice = "see what keeps the least busy ones without work";
                return lost(loss, Kind::Imbalanced, reason, advice);
            }
            (busiest, "busy", 1.0 - idle, self.mean(Shares::busy))
        };
        let who = device.user.filter(|who| who.rank.is_some());
        let reason = format!(
            "the others waited for {} was {place} for {} of the time against a mean of {}",
            who.map_or_else(|| format!("{}, which", device.id), |who| format!("{who}, whose device")),
            percent(own),
            percent(mean),
        );
        blame(device, reason)
    }
}

fn idle_share(shares: &Shares) -> f64 {
    (1.0 - shares.busy()).max(0.0)
}

/// Every device lacked work for `idle` of the time. What the hosts did, when they were not in the
/// GPU runtime, says why.
fn starved(ran: &str, idle: f64, hosts: &Hosts) -> Verdict {
    let in_runtime = share(hosts.time.gpu_runtime, hosts.main_lanes()).unwrap_or(0.0);
    let and_ran = |verdict: Verdict| Verdict { reason: format!("{ran}, and {}", verdict.reason), ..verdict };
    if compiling(hosts) > idle / 2.0 {
        return and_ran(compiling_kernels(idle, hosts));
    }
    if let Some((_, queued)) = hosts.cpu_shares().filter(|&(_, queued)| queued > MIN_STARVED.max(idle / 2.0))
    {
        return and_ran(cpu_starved(idle, queued));
    }
    let (uneven, communication) = mpi_losses(hosts);
    if uneven + communication > (1.0 - in_runtime) / 2.0 {
        return and_ran(by_mpi(hosts, uneven, communication));
    }
    let host_bound = |cause: String| {
        let advice =
            "prepare input ahead and in parallel, launch larger kernels, or move more work to the device";
        lost(idle, Kind::HostBound, format!("{ran}, and {cause}"), advice)
    };
    // Time in the runtime beyond the devices' busy time is overhead, of launches above all.
    if in_runtime - (1.0 - idle) > idle / 2.0 {
        return host_bound(format!("the hosts spent {} of it in the GPU runtime", percent(in_runtime)));
    }
    let Some(busy) = share(hosts.busy, hosts.sampled) else {
        let reason = format!("{ran}, but the hosts were not sampled, so the cause is unknown");
        return Verdict::new(Kind::Unknown, reason, "let the job run for longer");
    };
    if busy >= 0.5 {
        return host_bound(format!(
            "the hosts were busy on the CPU or with I/O for {} of the rest",
            percent(busy)
        ));
    }
    let reason = format!("{ran}, and the hosts slept for {} of the rest", percent(1.0 - busy));
    lost(idle, Kind::Underused, reason, "give it more work at once, share its devices, or use smaller ones")
}
