//! Reads a process's sums by function, call site and kernel.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use gputally_abi::Word;
use gputally_abi::codes::State;
use gputally_abi::costs::{
    CALLS, COSTS_PART, CallEntry, Head, KERNELS, KernelEntry, SYMBOL_WORDS, Tables, call_flag,
};
use gputally_abi::{AnyBits, read::call_name};
use gputally_model::costs::Cost;
use gputally_model::{Additive, Nanos};

use super::mapping::{Segment, at_most};
use super::names::Names;
use crate::os::Scale;

/// One entry of the table of calls.
pub(crate) struct CallCost {
    /// Empty for the calls that found no room.
    pub name: Arc<str>,
    /// The calls' return address, where that was kept.
    pub caller: Option<u64>,
    pub cost: Cost,
}

impl Segment {
    /// Copies a cost table of `length` entries, from entry 0 to the last one in use, whose index is the `mark`.
    fn cost_entries<T: AnyBits>(
        &self,
        offset: usize,
        mark: fn(&Head) -> &Word,
        length: usize,
    ) -> Option<Vec<T>> {
        let start = self.format.costs()?;
        let last = at_most(mark(self.copy::<Head>(start, 1)?.first()?), length - 1);
        self.copy(start + offset, last + 1)
    }

    /// A number that grows with each new call site.
    pub fn site_count(&self) -> u64 {
        self.fixed().header.parts[COSTS_PART].claimed.get().min(CALLS as u64)
    }

    /// The entry of each call that is open, and when the call began.
    pub fn open_calls(&self, scale: &Scale) -> impl Iterator<Item = (usize, Nanos)> {
        self.found_slots().iter().filter_map(|slot| {
            let entry = slot.cost_entry.get();
            let (activity, since) = slot.head().current?;
            let is_open = activity.state() != Some(State::Useful) && slot.cost_entry.get() == entry;
            let entry =
                usize::try_from(entry.checked_sub(1)?).ok().filter(|&entry| entry < CALLS && is_open)?;
            Some((entry, scale.point(since)))
        })
    }

    /// The table of calls, in which those that are open count up to `until`. `None` if the segment has none.
    pub fn call_costs(&self, scale: &Scale, until: Nanos) -> Option<Vec<CallCost>> {
        let entries = self.cost_entries::<CallEntry>(offset_of!(Tables, calls), |head| &head.calls, CALLS)?;
        let mut names = Names::new(self);
        let each = entries.iter().map(|entry| CallCost {
            name: names.get(entry.name()),
            caller: Some(entry.caller.get()).filter(|&caller| caller != 0),
            cost: Cost {
                time: Duration::from_nanos(scale.nanos(entry.ticks.get())),
                count: entry.count.get(),
                untimed: 0,
                bytes: (entry.flags.get() == call_flag::SIZED).then(|| entry.bytes.get()),
            },
        });
        let mut calls: Vec<_> = each.collect();
        // The slots are read last, so that a call which ends meanwhile does not count twice.
        for (entry, since) in self.open_calls(scale) {
            calls
                .get_mut(entry)
                .into_iter()
                .for_each(|call| call.cost.time = call.cost.time.plus(until.since(since)));
        }
        Some(calls)
    }

    /// The kernels that have ended, by name. The name is empty for those that have none, or found no room.
    pub fn kernel_costs(&self) -> Option<Vec<(Arc<str>, Cost)>> {
        let entries =
            self.cost_entries::<KernelEntry>(offset_of!(Tables, kernels), |head| &head.kernels, KERNELS)?;
        let used = entries.iter().filter(|entry| entry.count.get() > 0);
        let range =
            |(word, length): (usize, usize)| word * size_of::<Word>()..word * size_of::<Word>() + length;
        let end = used.clone().map(|entry| range(entry.symbol()).end).max().unwrap_or(0);
        let mut symbols = vec![0; end.min(SYMBOL_WORDS * size_of::<Word>())];
        self.read(self.format.costs()? + offset_of!(Tables, symbols), &mut symbols).ok()?;
        // Entries that share their names' bytes get no more in all than the pool holds.
        let mut room = symbols.len();
        let each = used.map(|entry| {
            let name =
                symbols.get(range(entry.symbol())).filter(|name| name.len() <= room).unwrap_or_default();
            room -= name.len();
            let time = Duration::from_nanos(entry.nanos.get());
            let cost = Cost { time, count: entry.count.get(), untimed: entry.untimed.get(), bytes: None };
            (String::from_utf8_lossy(call_name(name)).into(), cost)
        });
        Some(each.collect())
    }
}
