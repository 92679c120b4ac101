//! Bars and the timeline. Both are styled boxes, so that patterns keep their shape at any width.

use gputally_api::fields::names;
use gputally_api::fields::shares::{self, Bar, State};
use gputally_api::text::seconds;
use gputally_proto::v1::{Job, JobDevice, Process, ProcessSlice};
use maud::{Markup, html};

use crate::view::ps;
use crate::view::text::{escaped, joined, percent};

/// A smaller share is too thin to see.
const MIN_SHARE: f64 = 0.002;
const MAX_PROCESS_LANES: usize = 512;
/// With more lanes than this, they are thin and only some are named.
const MAX_NAMED_LANES: usize = 32;

fn class(state: State) -> &'static str {
    match state {
        State::Useful | State::Compute => "work",
        State::GpuRuntime => "api",
        State::Openmp => "openmp",
        State::Mpi | State::Collective => "talk",
        State::Copy => "copy",
        State::Sampled => "sampled",
        State::Unknown => "unknown",
    }
}

pub fn process_name(process: &Process) -> String {
    let name = process
        .rank
        .map_or_else(|| format!("{} {}", process.command, process.pid), |rank| format!("Rank {rank}"));
    escaped(&process.node.as_ref().map_or(name.clone(), |node| format!("{name} on {node}")))
}

/// A GPU's name and its short form, both escaped.
pub struct GpuName {
    pub full: String,
    pub short: String,
}

/// The names of the job's GPUs, in the job's order.
pub fn gpu_names(job: &Job) -> Vec<GpuName> {
    let full: Vec<_> = job.devices.iter().map(|gpu| escaped(&names::gpu(gpu))).collect();
    names::short_gpus(&full).into_iter().zip(full).map(|(short, full)| GpuName { full, short }).collect()
}

/// The style that makes a box this share of its parent's width.
pub fn width(share: f64) -> String {
    format!("width:{:.1}%", share * 100.0)
}

/// A legend of the states that are visible in any of the bars.
pub fn legend(states: [State; 5], bars: impl Iterator<Item = Bar>) -> Markup {
    let largest =
        bars.fold([0.0; 5], |largest: Bar, bar| std::array::from_fn(|index| largest[index].max(bar[index])));
    html! {
        p.legend {
            @for (state, _) in states.into_iter().zip(largest).filter(|&(_, share)| share > MIN_SHARE) {
                span { i class=(class(state)) {} (state) }
            }
            @if states == State::DEVICE { span { i.idle {} "idle" } }
        }
    }
}

pub fn bar(states: [State; 5], shares: Bar) -> Markup {
    let parts: Vec<_> = states.into_iter().zip(shares).filter(|&(_, share)| share > MIN_SHARE).collect();
    let words = joined(parts.iter().map(|&(state, share)| format!("{state} {}", percent(share))));
    let words = words.as_deref().unwrap_or("idle");
    html! {
        div.bar role="img" aria-label=(words) title=(words) {
            @for (state, share) in parts { i class=(class(state)) style=(width(share)) {} }
        }
    }
}

/// One row of the timeline, with the shares of each slice.
struct Lane {
    name: String,
    /// The name as it stands beside the lane.
    label: String,
    slices: Vec<Bar>,
    /// For a GPU, the share of each slice that was measured. The part of that share in no state is idle time.
    measured: Vec<f64>,
}

/// The edges of the slices, in seconds from the first.
struct Axis(Vec<f64>);

pub fn timeline(job: &Job) -> Option<Markup> {
    let ends = job.timeline.iter().scan(0.0, |at, slice| {
        *at += slice.seconds;
        Some(*at)
    });
    let axis = Axis([0.0].into_iter().chain(ends).collect());
    let processes = ps::measured(job).filter(|(_, process)| !process.timeline.is_empty());
    let mut hosts: Vec<_> = processes.map(|(_, process)| process_lane(job, process)).collect();
    let left_out = hosts.drain(hosts.len().min(MAX_PROCESS_LANES)..).count();
    let devices: Vec<_> =
        job.devices.iter().zip(gpu_names(job)).map(|(gpu, name)| device_lane(job, gpu, name)).collect();
    let is_drawn = |index| hosts.iter().chain(&devices).any(|lane| lane.has(index));
    let drawn = job.timeline.iter().enumerate().filter(|&(index, _)| is_drawn(index));
    let coarsest = drawn.map(|(_, slice)| slice.seconds).fold(0.0, f64::max);
    let group = |states, lanes: &[Lane]| {
        let every = if lanes.len() > MAX_NAMED_LANES { 8 } else { 1 };
        html! {
            @if !lanes.is_empty() {
                (legend(states, lanes.iter().flat_map(|lane| lane.slices.iter().copied())))
                div.lanes.thin[every > 1] {
                    @for (index, lane) in lanes.iter().enumerate() {
                        span { @if index % every == 0 { (lane.label) } }
                        div.lane role="img" aria-label=(lane.name) title=(lane.name) {
                            (axis.layers(states, lane))
                        }
                    }
                }
            }
        }
    };
    (axis.length() > 0.0 && hosts.len() + devices.len() > 0).then(|| {
        html! {
            (group(State::HOST, &hosts))
            (group(State::DEVICE, &devices))
            div.lanes { span {} div.axis { (axis.ticks()) } }
            p.faint {
                "Heights are shares of the time, in slices of up to " (seconds(coarsest)) ". "
                "A row is blank where nothing was measured."
                @if left_out > 0 { " Processes that are not drawn: " (left_out) "." }
            }
        }
    })
}

fn process_lane(job: &Job, process: &Process) -> Lane {
    let (mut slices, mut undrawn) = (vec![[0.0; 5]; job.timeline.len()], process.elapsed_seconds());
    let mut draw = |index: usize, own: &ProcessSlice, seconds: f64| {
        let Some(length) = job.timeline.get(index).map(|slice| slice.seconds).filter(|&it| it > 0.0) else {
            return 0.0;
        };
        // The process may have run for only a part of the slice.
        let seconds = seconds.clamp(0.0, length);
        slices[index] = shares::process_slice_bar(own).map(|share| share * seconds / length);
        seconds
    };
    for own in &process.timeline {
        undrawn -= draw(own.slice as usize, own, own.seconds);
    }
    // A process's first slice also holds its time before the daemon first read it. Draw that in the earlier slices.
    if let Some(first) = process.timeline.first() {
        let index = (first.slice as usize).min(job.timeline.len());
        let length = job.timeline.get(index).map_or(0.0, |slice| slice.seconds);
        let mut early = undrawn.min(first.seconds - length);
        for index in (0..index).rev() {
            early -= draw(index, first, early);
        }
    }
    Lane { name: process_name(process), label: process_name(process), slices, measured: Vec::new() }
}

fn device_lane(job: &Job, gpu: &JobDevice, name: GpuName) -> Lane {
    let slices = job.timeline.iter().map(|slice| {
        // A slice from before the job had the GPU lacks it.
        let Some(own) = slice.devices.iter().find(|own| own.device_id == gpu.device_id) else {
            return ([0.0; 5], 0.0);
        };
        let measured = shares::measured(slice, own);
        (shares::gpu_bar(own).map(|share| share * measured), measured)
    });
    let (slices, measured) = slices.unzip();
    Lane { name: name.full, label: name.short, slices, measured }
}

impl Lane {
    fn has(&self, slice: usize) -> bool {
        self.slices[slice].iter().chain(self.measured.get(slice)).any(|&share| share > MIN_SHARE)
    }

    /// The height, in each slice, of the stacked states up to index `top`.
    fn heights(&self, top: usize) -> Vec<f64> {
        self.slices.iter().map(|shares| shares[..=top].iter().sum::<f64>().min(1.0)).collect()
    }
}

impl Axis {
    fn length(&self) -> f64 {
        self.0.last().copied().unwrap_or_default()
    }

    /// Each layer reaches from the bottom to the top of its state, and the lower states are laid over it.
    fn layers(&self, states: [State; 5], lane: &Lane) -> Markup {
        let layer = |class: &str, heights: &[f64]| {
            let (mut points, mut level) = ("0 100%".to_owned(), "100".to_owned());
            for (edge, height) in self.0.iter().zip(heights.iter().chain(&[0.0])) {
                let (x, y) = (100.0 * edge / self.length(), format!("{:.0}", 100.0 - 100.0 * height));
                if y != level {
                    points += &format!(",{x:.2}% {level}%,{x:.2}% {y}%");
                    level = y;
                }
            }
            html! { i class=(class) style={ "clip-path:polygon(" (points) ")" } {} }
        };
        html! {
            @if !lane.measured.is_empty() { (layer("idle", &lane.measured)) }
            @for top in (0..states.len()).rev().filter(|&top| lane.slices.iter().any(|shares| shares[top] > MIN_SHARE)) {
                (layer(class(states[top]), &lane.heights(top)))
            }
        }
    }

    fn ticks(&self) -> Markup {
        let units =
            [(172_800.0, 86_400.0, "d"), (7_200.0, 3_600.0, "h"), (120.0, 60.0, "min"), (1.0, 1.0, "s")];
        let (_, size, unit) =
            units.into_iter().find(|unit| self.length() >= unit.0).unwrap_or((0.0, 0.001, "ms"));
        let length = self.length() / size;
        let power = 10f64.powf((length / 8.0).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|step| length / step <= 8.0);
        let step = step.unwrap_or(10.0 * power);
        html! {
            @for at in (0..=8).map(|tick| f64::from(tick) * step).filter(|at| at / length < 0.92) {
                span style={ "left:" (format!("{:.2}%", 100.0 * at / length)) } { ((at * 1e3).round() / 1e3) " " (unit) }
            }
        }
    }
}

#[test]
fn time_before_a_process_was_first_read_is_drawn_where_it_was_spent() {
    let job = serde_json::json!({
        "timeline": [{"seconds": 1}, {"seconds": 1}, {"seconds": 1}, {"seconds": 1}],
        "processes": [{"elapsedSeconds": 2.5, "timeline": [{"slice": 3, "seconds": 10, "usefulSeconds": 10}]}],
    });
    let job: Job = serde_json::from_value(job).unwrap();
    assert_eq!(process_lane(&job, &job.processes[0]).heights(0), [0.0, 0.5, 1.0, 1.0]);
}
