//! The page's sections. A section with nothing to show is `None`.

use gputally_api::fields::job::TOTALS;
use gputally_api::fields::shares::{State, gpu_bar, process_bar, region_bar};
use gputally_api::fields::{Efficiency, job_device, rows};
use gputally_api::wire::decode_job_stacks;
use gputally_proto::v1::{Cost, Job, JobDevice, NodePart, Process, Region};
use maud::{Markup, html};

use super::chart::{GpuName, bar, gpu_names, legend, process_name, width};
use super::table::{cell, table};
use crate::view::text::{escaped, known};
use crate::view::{self, allocation, ps};

pub fn stacks(job: &Job) -> Option<Markup> {
    const OPEN_STACKS: usize = 3;
    let stacks = decode_job_stacks(job)?;
    Some(html! {
        p.faint { (view::stacks::outline(&stacks)) " Your own code is in bold." }
        @for (index, stack) in stacks.groups.iter().enumerate() {
            details.stack open[index < OPEN_STACKS && stack.is_programs()] {
                summary { (escaped(&view::stacks::title(stack))) }
                @for (line, is_own) in view::stacks::lines(stack, true) { code.own[is_own] { (escaped(&line)) } }
            }
        }
    })
}

pub fn nodes(job: &Job) -> Option<Markup> {
    let describe = |_, node: &NodePart| html! { th scope="row" { (escaped(&node.name)) } td.text { (view::nodes::own_verdict(node)) } };
    let groups = [rows::NODE, Efficiency::SUMMARY];
    table("nodes", job.nodes.iter().enumerate(), &["Node", "Own verdict"], describe, &groups)
}

pub fn processes(job: &Job) -> Option<Markup> {
    let describe = |_, process: &Process| {
        html! {
            th scope="row" title={ "PID " (process.pid) } { (process_name(process)) }
            td.text {
                (escaped(ps::process_state(process)))
                @if let Some(call) = ps::last_call(process) { ", last call " (escaped(call)) }
            }
            td.wide { (bar(State::HOST, process_bar(process))) }
        }
    };
    Some(html! {
        (legend(State::HOST, ps::measured(job).map(|(_, process)| process_bar(process))))
        (table("processes", ps::measured(job), &["", "State", "Time by state"], describe, &[rows::PROCESS])?)
        @if job.processes.iter().any(|it| it.host.and_then(|host| host.openmp).is_some_and(|it| it.worker_seconds > 0.0)) {
            p.faint { "Times are summed over OpenMP's threads, so they can exceed the elapsed time." }
        }
        @if let Some(note) = view::report::unlisted_note(job) { p.faint { (note) } }
    })
}

pub fn costs(job: &Job, list: &str, title: &str, all: &[Cost]) -> Option<Markup> {
    let has_sites = all.iter().any(|row| row.place.is_some());
    let has_spread = job.process_count > 1;
    let describe = |_, row: &Cost| {
        html! {
            th.name scope="row" { (escaped(&view::costs::name(row))) }
            @if has_sites { td.name.text { (escaped(&view::costs::site(row))) } }
            @if has_spread { td.text { (view::costs::slowest(job, row.spread)) } }
        }
    };
    let titles = [Some(title), has_sites.then_some("Called from"), has_spread.then_some("Slowest")];
    let titles: Vec<_> = titles.into_iter().flatten().collect();
    Some(html! {
        (table(list, all.iter().enumerate(), &titles, describe, &[rows::COST, rows::if_several(job, rows::COST_SPREAD)])?)
        @if let Some(note) = view::costs::note(all.iter()) { p.faint { (note) } }
    })
}

pub fn totals(job: &Job) -> Option<Markup> {
    known(TOTALS, job).next()?;
    Some(html! {
        table.list { @for field in known(TOTALS, job) {
            tr { th scope="row" { (field.title) } (cell("", field, job)) td.hint { (field.meaning) } }
        } }
    })
}

pub fn allocation(job: &Job) -> Option<Markup> {
    job.allocation.as_ref()?;
    let names = gpu_names(job);
    let describe = |index: usize, gpu: &JobDevice| html! { (heading(&names[index])) td.text { (allocation::usage(job, gpu)) } };
    Some(html! {
        div.narrow { (table("devices", job.devices.iter().enumerate(), &["Device", "Use"], describe, &[]).unwrap_or_default()) }
        @for note in allocation::notes(job) { p.faint { (escaped(&note)) } }
    })
}

fn heading(name: &GpuName) -> Markup {
    html! { th scope="row" title=(name.full) { (name.short) } }
}

pub fn device_time(job: &Job) -> Option<Markup> {
    let names = gpu_names(job);
    let describe = |index: usize, gpu: &JobDevice| {
        let GpuName { full, short } = &names[index];
        html! {
            th scope="row" { (short) small.faint { (escaped(&gpu.name)) } @if full != short { small.faint { (full) } } }
            td.wide { (bar(State::DEVICE, gpu_bar(gpu))) }
        }
    };
    Some(html! {
        (legend(State::DEVICE, job.devices.iter().map(gpu_bar)))
        (table("devices", job.devices.iter().enumerate(), &["Device", "Time by state"], describe, &[job_device::TIME])?)
    })
}

pub fn device_data(job: &Job) -> Option<Markup> {
    let (names, groups) = (gpu_names(job), [job_device::DATA, job_device::COPY_DETAILS]);
    Some(html! {
        (table("devices", job.devices.iter().enumerate(), &["Device"], |index, _| heading(&names[index]), &groups)?)
        p.faint {
            @if job.devices.iter().any(|gpu| job_device::ENERGY.value(gpu).is_some()) {
                "Energy is an estimate: each moment's energy is split among the processes on the GPU, by their use."
            } @else {
                "Energy is unknown: no driver gave a reading."
            }
        }
    })
}

pub fn regions(job: &Job) -> Option<Markup> {
    let longest = job.regions.iter().map(|region| region.elapsed_seconds).fold(f64::MIN_POSITIVE, f64::max);
    let describe = |_, region: &Region| {
        html! {
            th scope="row" { (escaped(&view::regions::name(region))) @if region.open { " " span.faint { "open" } } }
            td.wide { div style=(width(region.elapsed_seconds / longest)) { (bar(State::HOST, region_bar(region))) } }
            td.text { (view::costs::slowest(job, region.spread)) }
        }
    };
    let groups = [
        rows::REGION,
        rows::if_several(job, rows::REGION_SPREAD),
        rows::REGION_EFFICIENCY,
        &[Efficiency::GPU],
    ];
    Some(html! {
        (legend(State::HOST, job.regions.iter().map(region_bar)))
        (table("regions", job.regions.iter().enumerate(), &["", "Length, and time by state", "Slowest"], describe, &groups)?)
    })
}
