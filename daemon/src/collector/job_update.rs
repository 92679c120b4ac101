//! Reads a job's running processes, and makes its report.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::RegionLedger;
use gputally_model::report::pod::Group;
use gputally_model::report::{self, Gap};

use super::context::{PollContext, REPORT_COPIES};
use super::cpu_meter::{CpuContext, CpuPace};
use super::evidence::{Figures, Subject};
use super::job::{Job, count_refusal, measured_pids};
use super::memory::USED_UP;
use super::process_totals::device_gaps;
use super::span_figures::JobContext;
use super::usage::{CurrentUse, UsedDevice};

impl Job {
    /// Reads the running processes and gives the job's report. `pods` are the node's pods that are in any group.
    pub fn update(&mut self, pods: &[Arc<report::Job>], poll: &PollContext) -> Arc<report::Job> {
        let has_new_status = self.exits.fill_in(&mut self.listed, poll.clock.now());
        if let Some(view) = self.view.as_ref().filter(|view| view.ended.is_some() && !has_new_status) {
            return Arc::clone(view);
        }
        let now = poll.clock.wall(poll.clock.now());
        let runs_unmeasured =
            self.ends_by_itself() && self.running.is_empty() && self.unmeasured.any_runs(now);
        let mut view = match &self.view {
            Some(view) if runs_unmeasured && self.has_final_figures && !has_new_status => {
                report::Job::clone(view)
            }
            _ => self.read(pods, has_new_status, poll),
        };
        view.started = self.unmeasured.first_seen.map_or(view.started, |first| first.min(view.started));
        if self.has_final_figures {
            self.add_unmeasured_time(&mut view, runs_unmeasured, now);
        }
        if view.ended.is_some() {
            self.unmeasured.clear();
        }
        self.memory.report = REPORT_COPIES * view.size_estimate();
        let is_grouped = Group::of(&view.labels).is_some();
        let view = self.view.insert(Arc::new(view));
        self.grouped_view = is_grouped.then(|| Arc::clone(view));
        Arc::clone(view)
    }

    /// Keeps the job running in its report while unmeasured processes run, and then ends it with the last of them.
    fn add_unmeasured_time(&self, view: &mut report::Job, is_running: bool, now: SystemTime) {
        let end = self.last_end.max(self.unmeasured.last_seen).unwrap_or(now).max(self.started);
        (view.updated, view.ended) = (now, (!is_running).then_some(end));
        if view.processes.is_empty() {
            view.elapsed = end.duration_since(self.started).unwrap_or_default();
        }
        if is_running {
            view.verdict = self.verdicts.while_unmeasured(self.last_end.unwrap_or(self.started));
        }
    }

    /// The job's report, as if it had no unmeasured processes.
    fn read(&mut self, pods: &[Arc<report::Job>], has_new_status: bool, poll: &PollContext) -> report::Job {
        let was_final = self.has_final_figures && self.ends_by_itself();
        let has_switched = self.usage.ledger.is_suspended() != self.suspension.holds_figures;
        let at_once = has_switched || poll.last || self.running.is_empty();
        self.usage.regions.begin_poll(poll, self.lifecycle.launcher.is_some(), at_once);
        self.usage.devices.iter_mut().for_each(|used| used.now = CurrentUse::default());
        let (mut process_totals, mut members) = (self.ended.clone(), Vec::with_capacity(self.running.len()));
        let (measured, ended_count) = (OnceCell::new(), self.ended_count());
        let meters = self.running.values().map(|process| process.cpu_meter());
        let context = JobContext {
            was_suspended: self.suspension.holds_figures,
            cpu_pace: Some(CpuPace::new(meters, poll.jobs, poll.settings.verdicts.window)),
            cpu: &|| CpuContext {
                measured: Arc::clone(measured.get_or_init(|| measured_pids(&self.listed))),
                ended: ended_count,
            },
        };
        let (mut views, mut memory) = (Vec::with_capacity(self.running.len()), 0);
        for (&process_number, process) in &mut self.running {
            let (before, mapped) = (process.memory(), process.mapped_bytes());
            if self.memory.is_used_up(&self.usage)
                && process.give_up(self.listed.get(&process_number).map(Arc::as_ref), poll.clock.now())
            {
                count_refusal(&mut self.refused, USED_UP.into());
                // The segment lingers, so its pages make no room for the next process.
                self.memory.room = self.memory.room.saturating_sub(mapped);
            }
            let report = process.read(poll, None, &context, &mut self.usage);
            self.memory.processes = (self.memory.processes + process.memory()).saturating_sub(before);
            memory += process.memory();
            process_totals.add(&report.view);
            process_totals.lost += u64::from(process.is_missed() && !process.is_given_up);
            members.extend(report.member);
            self.ranks.add(&report.view, process.rank);
            self.started = self.started.min(report.view.started);
            views.push((process_number, Arc::new(report.view)));
        }
        self.listed.extend(views);
        self.suspendable = None;
        self.memory.processes = memory + self.unmeasured.memory();
        self.lifecycle.name_pod(self.listed.values().filter_map(|it| it.step.name.as_deref()), poll);
        let is_suspended = self.usage.ledger.is_suspended();
        let was_suspended = std::mem::replace(&mut self.suspension.holds_figures, is_suspended);
        self.suspension.seen = poll.clock.now();
        self.usage.sample(poll.inventory, if was_suspended { Duration::ZERO } else { poll.period });
        let registered = self.lifecycle.registration.as_ref().and_then(|it| it.devices.as_ref());
        let until = self.lifecycle.until().and_then(|until| Some(poll.clock.wall(until)).max(self.last_end));
        self.lifecycle.allocation.update(
            registered,
            until.is_none() && !was_suspended && !was_final,
            &mut self.usage,
            poll,
        );
        let timeline = self.usage.ledger.update(poll.clock.now(), members).clone();
        let mut sums = timeline.whole();
        let regions = self.usage.regions.end_poll(poll.clock.now(), sums.elapsed);

        let now = poll.clock.wall(poll.clock.now());
        let ended = match (self.held_open, self.running.is_empty()) {
            (true, _) => poll.last.then_some(now),
            (false, _) if self.lifecycle.is_scheduled() => self.lifecycle.end(poll).and(until),
            (false, empty) => empty.then(|| self.last_end.unwrap_or(now)),
        };
        let ended = ended.map(|ended| ended.max(self.started));
        self.has_final_figures = ended.is_some() && self.ends_by_itself();
        if ended.is_some() {
            self.usage.ledger.end_suspension(poll.clock.now());
            self.suspension.holds_figures = false;
        }
        self.unregistered.unmeasured().for_each(|adapter| process_totals.add_adapter_problem(adapter));
        let mut gaps = process_totals.gaps(&self.ranks, self.refused.as_ref());
        gaps.extend(self.unregistered.gap());
        gaps.extend(device_gaps(&self.usage, &sums, ended.is_none()));
        gaps.extend((!self.unwatched.is_zero()).then_some(Gap::DaemonDown(self.unwatched)));
        gaps.extend(self.lost.iter().cloned().map(Gap::UnreadableCheckpoint));
        if self.running.is_empty() && ended.is_some() {
            self.usage.ledger.release();
            self.usage.regions.ledgers.iter_mut().for_each(RegionLedger::release);
        } else if ended.is_some() {
            gaps.push(Gap::StillRunning(self.running.len() as u64));
        }
        let pinned = process_totals.totals.pinned_bytes.max(process_totals.totals.peak_pinned_bytes);
        self.peak_pinned_bytes = pinned.and(self.peak_pinned_bytes.max(pinned));
        let until = ended.or(until.filter(|_| self.running.is_empty())).unwrap_or(now);
        let suspended = timeline.suspended();
        let lifetime = until.duration_since(self.started).unwrap_or_default().saturating_sub(suspended);
        let allocation = self.lifecycle.allocation.view(lifetime, &self.usage, &mut sums);

        let elapsed = timeline.span().map_or(lifetime, |span| span.length());
        let (local_ranks, total_ranks, nodes) =
            (self.ranks.here(&process_totals), self.ranks.total(&process_totals), self.lifecycle.nodes());
        let totals = report::Totals { peak_pinned_bytes: self.peak_pinned_bytes, ..process_totals.totals };
        let view = &Figures {
            id: &self.id,
            record: self.record,
            uid: self.uid,
            started: self.started,
            ended,
            elapsed,
            timeline: &timeline,
            sums: &sums,
            totals: &totals,
            allocation: allocation.as_ref(),
            gaps: &gaps,
            local_ranks,
            total_ranks,
            nodes,
            is_suspended: is_suspended && ended.is_none(),
            suspended,
            was_signalled: self.was_signalled,
            command_status: self.exits.command.map(|(_, status)| status),
        };
        let costs = self.costs.update(&mut self.running, ended.is_some() || poll.last, poll);
        let (running, listed, usage, lifecycle) = (&self.running, &self.listed, &self.usage, &self.lifecycle);
        let group = Group::of(&lifecycle.labels);
        let peers = pods
            .iter()
            .filter(|pod| group.is_some() && pod.record != self.record && Group::of(&pod.labels) == group);
        let peers = &Vec::from_iter(peers.map(|pod| &**pod));
        let room = self.memory.room.saturating_sub(self.memory.total(usage));
        if !was_final || has_new_status {
            self.verdicts.update(&Subject { view, running, listed, usage, lifecycle, peers, room }, poll);
        }

        let mut resources = self.lifecycle.resources(ended.is_some());
        // Without a cgroup, processes that were killed may have been sampled later here than by the poller.
        if !resources.cpu_from_cgroup {
            resources.cpu = resources.cpu.map(|time| time.max(totals.cpu.running));
        }
        report::Job {
            id: self.id.clone(),
            record: self.record,
            updated: now,
            uid: self.uid,
            command: Arc::clone(&self.command),
            command_line: self.command_line.text.clone(),
            costs,
            started: self.started,
            ended,
            elapsed,
            suspended,
            timeline,
            totals,
            devices: self.usage.devices.iter().map(UsedDevice::view).collect(),
            sums,
            processes: self.listed.values().cloned().collect(),
            unlisted_processes: self.unlisted,
            local_ranks,
            total_ranks,
            alias: self.lifecycle.alias.clone(),
            labels: self.lifecycle.labels.clone(),
            nodes,
            allocation,
            resources,
            gaps,
            regions,
            verdict: Arc::clone(&self.verdicts.verdict),
            stacks: self.verdicts.stacks().cloned(),
        }
    }
}
