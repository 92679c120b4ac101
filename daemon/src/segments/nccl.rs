//! Reads which NCCL operations a process has entered.

use std::collections::HashMap;
use std::mem::offset_of;

use gputally_abi::nccl::communicator_flag::{CAPTURED, FREED, READY};
use gputally_abi::nccl::{COMMUNICATORS, Collective, Communicator, Entry, NCCL_PART, RECENT, Tables};
use gputally_model::nccl_state::{NcclCollective, NcclCommunicator};

use super::mapping::{Segment, at_most};
use super::names::Names;

impl Segment {
    /// Each ready entry, with its place.
    fn nccl_entries(&self) -> impl Iterator<Item = (usize, Communicator)> {
        let count = at_most(&self.fixed().header.parts[NCCL_PART].claimed, COMMUNICATORS);
        let start = self.format.nccl().filter(|_| count > 0);
        let all = start.and_then(|start| self.copy::<Communicator>(start, count)).unwrap_or_default();
        // A communicator of one rank waits for nobody, and NCCL does not tell of its collectives.
        all.into_iter().enumerate().filter(|(_, it)| it.flags.get() & READY != 0 && it.size.get() > 1)
    }

    /// The ID of each communicator that is in use, with its count of collectives unless graphs hide some.
    pub fn nccl_counts(&self) -> Vec<(u64, Option<u64>)> {
        let live = self.nccl_entries().filter(|(_, it)| it.flags.get() & FREED == 0);
        live.map(|(_, it)| (it.id.get(), (it.flags.get() & CAPTURED == 0).then(|| it.entered.get())))
            .collect()
    }

    /// The communicators, from the one that was used last. `waited` is when the last wait for a device began.
    pub fn nccl(&self, waited: u64) -> Vec<NcclCommunicator> {
        let mut entries: Vec<_> = self.nccl_entries().collect();
        entries.sort_by_key(|(_, it)| std::cmp::Reverse(it.last_collective.get().max(it.last_message.get())));
        let (mut names, mut known) = (Names::new(self), HashMap::new());
        let mut decode = |Collective { operation, element, count, root, .. }| {
            let new = || NcclCollective::new(names.get(operation), count, &names.get(element), root);
            known.entry((operation, element, count, root)).or_insert_with(new).clone()
        };
        let each = entries.into_iter().filter_map(|(place, it)| {
            let (flags, entered) = (it.flags.get(), it.entered.get());
            let recent =
                if flags & FREED == 0 { self.recent_collectives(place, entered)? } else { Vec::new() };
            let open = recent.iter().filter(|collective| collective.entered_at > waited).count();
            Some(NcclCommunicator {
                id: it.id.get(),
                name: String::from_utf8_lossy(it.name.copy().bytes()).into(),
                rank: it.rank.get().try_into().ok()?,
                size: it.size.get().try_into().ok()?,
                entered,
                waited_past: entered - open as u64,
                recent: recent.into_iter().map(&mut decode).collect(),
                same_as: None,
                has_open_message: it.last_message.get() > waited,
                is_captured: flags & CAPTURED != 0,
                is_freed: flags & FREED != 0,
            })
        });
        each.collect()
    }

    /// The collectives up to number `entered`, but for those that were overwritten while they were read.
    fn recent_collectives(&self, place: usize, entered: u64) -> Option<Vec<Collective>> {
        let start = self.format.nccl()?;
        let used = usize::try_from(entered).map_or(RECENT, |entered| entered.saturating_add(1).min(RECENT));
        let offset = start + offset_of!(Tables, recent) + place * size_of::<[Entry; RECENT]>();
        let ring = self.copy::<Entry>(offset, used)?;
        let now =
            self.copy::<Communicator>(start + place * size_of::<Communicator>(), 1)?.pop()?.entered.get();
        let first = now.max(entered).saturating_sub(RECENT as u64 - 2).max(1);
        let at = |number| Some(ring.get(usize::try_from(number % RECENT as u64).ok()?)?.get());
        (first..=entered).map(at).collect()
    }
}
