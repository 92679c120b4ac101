//! A job's tables of what costs most.
//!
//! No table of a running process is kept. All are read and added up now and then, within a share of the daemon's time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use gputally_model::ProcessName;
use gputally_model::costs::{Cost, CostRow, CostTable, Costs, REPORTED};
use gputally_model::process_facts::Place;
use gputally_model::{Additive, Nanos, ProcessNumber};
use serde::{Deserialize, Serialize};

use super::context::PollContext;
use super::process::Process;
use crate::os::{ProcessInfo, ProcessKey, Scale, cpu_time, monotonic};
use crate::places::MappedCode;
use crate::segments::{CallCost, Segment};

/// The most rows that are kept of ended processes' calls, call sites and kernels.
const KEPT: [usize; 3] = [256, 256, 256];
/// The most files of one process that call sites are found in, and the most that one reading looks for.
const MAX_FILES: usize = 32;
const MAX_SEARCHES: usize = 8;
/// Call sites can be named only while a process runs, so a job is read more often for this long after a new one.
const HASTE: Duration = Duration::from_secs(2);
const USUAL_PERIOD: Duration = Duration::from_secs(2);
/// The time between two readings is at least so many times a reading's CPU time: in a job's first
/// haste, in a later one, and otherwise.
const THRIFT: [u32; 3] = [20, 100, 3000];
/// A call site whose function is still unknown after so many readings has none.
const MAX_LOOKUPS: u8 = 30;

/// What is kept of one process between readings.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct CostReader {
    /// By entry: the time for which its calls were open while the job was suspended.
    suspended: BTreeMap<usize, Duration>,
    /// The time up to which the process is measured.
    until: Option<Nanos>,
    #[serde(skip)]
    code: Vec<MappedCode>,
    /// The entries whose call sites have been looked for.
    #[serde(skip)]
    searched: usize,
    /// The most call sites that the segment has shown, and whether they have grown since that was last asked.
    #[serde(skip)]
    sites: (u64, bool),
}

impl CostReader {
    /// Follows each reading of the process. `was_suspended` says that the job was so since the last one.
    pub fn advance(&mut self, segment: &Segment, scale: &Scale, until: Nanos, was_suspended: bool) {
        if segment.site_count() > self.sites.0 {
            self.sites = (segment.site_count(), true);
        }
        if let Some(last) = self.until.replace(until).filter(|_| was_suspended) {
            for (entry, since) in segment.open_calls(scale) {
                let time = self.suspended.entry(entry).or_default();
                *time = time.plus(until.since(last.max(since)));
            }
        }
    }

    /// `None` if the segment has no such tables.
    pub fn read(
        &mut self,
        segment: &Segment,
        scale: &Scale,
        key: ProcessKey,
        name: ProcessName,
    ) -> Option<Costs> {
        let calls = segment.call_costs(scale, self.until?)?;
        self.find_code(&calls, key);
        let (mut functions, mut sites) = (Vec::new(), Vec::new());
        for (entry, CallCost { name, caller, mut cost }) in calls.into_iter().enumerate() {
            cost.time = cost.time.minus(self.suspended.get(&entry).copied().unwrap_or_default());
            let place = caller.and_then(|caller| self.place(caller));
            if name.starts_with("MPI_") {
                sites.push(CostRow::new(Arc::clone(&name), place, cost));
            }
            functions.push(CostRow::new(name, None, cost));
        }
        let kernels = segment.kernel_costs()?.into_iter().map(|(name, cost)| CostRow::new(name, None, cost));
        let table = |rows: Vec<CostRow>| {
            let used = rows.into_iter().filter(|row| row.cost.count > 0);
            let (nameless, rows): (Vec<_>, _) = used.partition(|row| row.name.is_empty());
            CostTable::of_process(name, rows, nameless.into_iter().map(|row| row.cost).reduce(Cost::merge))
        };
        let mut sites = table(sites);
        // A row without a place may hold calls from a place that has its own row in another process.
        if sites.rows.iter().any(|row| row.place.is_none()) {
            sites.other.get_or_insert_default();
        }
        Some(Costs { calls: table(functions), sites, kernels: table(kernels.collect()) })
    }

    /// The next instruction may belong to another line, so a call's place is just before its return address.
    fn place(&self, return_address: u64) -> Option<Place> {
        self.code.iter().find_map(|code| code.place(return_address - 1))
    }

    fn find_code(&mut self, calls: &[CallCost], process: ProcessKey) {
        let (mut maps, mut searches) = (None, 0..MAX_SEARCHES);
        // The last entry may not be filled yet.
        for call in calls.iter().skip(self.searched + 1).take_while(|call| call.cost.count > 0) {
            if let Some(caller) =
                call.caller.filter(|&it| self.code.len() < MAX_FILES && self.place(it).is_none())
            {
                maps = maps.or_else(|| process.pid.read("maps").ok().filter(|_| process.is_running()));
                let Some(maps) = maps.as_ref().filter(|_| searches.next().is_some()) else { return };
                self.code.extend(MappedCode::at(maps, caller - 1));
            }
            self.searched += 1;
        }
    }

    /// The return address of a call site, if the process has its file.
    fn return_address(&self, place: &Place) -> Option<u64> {
        self.code.iter().find_map(|code| code.address(place))?.checked_add(1)
    }
}

/// The search for one call site's function, file and line.
#[derive(Clone)]
struct Lookup {
    best: Place,
    tries: u8,
    /// The process that was asked about, and the site's return address in it. The answer may outlive the process.
    asked: Option<(Box<ProcessInfo>, u64)>,
}

impl Lookup {
    fn new(best: Place) -> Self {
        Self { best, tries: 0, asked: None }
    }
}

#[derive(Clone, Copy)]
struct Readings {
    /// When the job's first call site was seen, and its latest.
    new_sites: Option<(Nanos, Nanos)>,
    /// When the last reading ended, and its CPU time. On a busy node it can take far longer than that.
    last: (Nanos, Duration),
}

impl Readings {
    fn is_due(self, now: Nanos, jobs: usize) -> bool {
        let (thrift, least) = match self.new_sites {
            Some((first, _)) if now.since(first) < HASTE => (THRIFT[0], Duration::ZERO),
            Some((_, latest)) if now.since(latest) < HASTE => (THRIFT[1], Duration::ZERO),
            _ => (THRIFT[2], USUAL_PERIOD),
        };
        let thrift = thrift.saturating_mul(jobs.max(1).try_into().unwrap_or(u32::MAX));
        now.since(self.last.0) >= self.last.1.saturating_mul(thrift).max(least)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct JobCosts {
    ended: Costs,
    /// The report's tables when a process was lost, with whatever that had done by its checkpoint.
    before_loss: Option<Costs>,
    /// The reported call sites, by module and address.
    #[serde(skip)]
    places: HashMap<(Arc<str>, u64), Lookup>,
    /// The report's tables. They are stored with the report.
    #[serde(skip)]
    shown: Arc<Costs>,
    /// A process has ended since the last reading.
    #[serde(skip)]
    has_new_end: bool,
    /// `None` while no process runs, since a scheduler's job may be old before it has one.
    #[serde(skip)]
    readings: Option<Readings>,
}

impl JobCosts {
    pub fn restore(&mut self, shown: &Arc<Costs>) {
        self.shown = Arc::clone(shown);
        let places = shown.sites.rows.iter().filter_map(|row| row.place.clone());
        self.places =
            places.map(|place| ((Arc::clone(&place.module), place.address), Lookup::new(place))).collect();
    }

    pub fn size_estimate(&self) -> usize {
        self.ended.size_estimate() + self.shown.size_estimate()
    }

    /// Takes a process's final tables, or notes that they are lost.
    pub fn retire(&mut self, process: &mut Process, poll: &PollContext) {
        if process.is_missed() {
            self.before_loss = Some(Costs::clone(&self.shown));
        }
        self.has_new_end = true;
        self.ended = Costs::sum([std::mem::take(&mut self.ended), process.costs(poll.clock)], KEPT);
    }

    /// The report's tables, which are read anew if that is due or if they are `final`.
    pub fn update(
        &mut self,
        running: &mut BTreeMap<ProcessNumber, Box<Process>>,
        is_final: bool,
        poll: &PollContext,
    ) -> Arc<Costs> {
        let (start, mut new_sites) = (monotonic(), self.readings.and_then(|it| it.new_sites));
        if running.values_mut().map(|process| std::mem::take(&mut process.cost_reader.sites.1)).max()
            == Some(true)
        {
            new_sites = Some((new_sites.map_or(start, |(first, _)| first), start));
        }
        self.readings = self.readings.map(|readings| Readings { new_sites, ..readings });
        let is_due = if running.is_empty() {
            self.has_new_end
        } else {
            self.readings.is_none_or(|it| it.is_due(start, poll.jobs))
        };
        if !is_final && (!is_due || running.values().any(|process| process.is_missed())) {
            return Arc::clone(&self.shown);
        }
        let began = cpu_time();
        let each = running.values_mut().map(|process| process.costs(poll.clock));
        let mut costs = Costs::sum(std::iter::once(self.ended.clone()).chain(each), REPORTED);
        if let Some(before) = &self.before_loss {
            // Both are lower bounds.
            let before = Costs::sum([before.clone(), Costs::unknown()], REPORTED);
            let tables = [&mut costs.calls, &mut costs.sites, &mut costs.kernels];
            for (table, before) in tables.into_iter().zip([before.calls, before.sites, before.kernels]) {
                if before.total_time() > table.total_time() {
                    *table = before;
                }
            }
        }
        self.name_sites(&mut costs.sites, running, poll);
        self.shown = Arc::new(costs);
        self.has_new_end = false;
        self.readings =
            (!running.is_empty()).then(|| Readings { new_sites, last: (monotonic(), cpu_time() - began) });
        Arc::clone(&self.shown)
    }

    /// Adds the function, file and line of each site for which a lookup has found them.
    fn name_sites(
        &mut self,
        sites: &mut CostTable,
        running: &BTreeMap<ProcessNumber, Box<Process>>,
        poll: &PollContext,
    ) {
        let earlier = std::mem::take(&mut self.places);
        for place in sites.rows.iter_mut().filter_map(|row| row.place.as_mut()) {
            let key = (Arc::clone(&place.module), place.address);
            let known = || self.places.get(&key).or(earlier.get(&key)).cloned();
            let mut lookup = known().unwrap_or_else(|| Lookup::new(place.clone()));
            if lookup.best.function.is_empty() && lookup.tries < MAX_LOOKUPS {
                let holder = running
                    .values()
                    .find_map(|it| Some((&it.identity, it.cost_reader.return_address(place)?)));
                lookup.asked =
                    holder.map(|(process, address)| (Box::new(process.clone()), address)).or(lookup.asked);
                let found =
                    lookup.asked.as_ref().and_then(|(process, address)| poll.places.of(process, *address));
                if let Some(found) = found.filter(|it| it.module == place.module) {
                    lookup.best = Place { address: place.address, ..found };
                }
                lookup.tries += 1;
            } else {
                lookup.asked = None;
            }
            place.clone_from(&lookup.best);
            self.places.insert(key, lookup);
        }
    }
}
