//! Reads a rank's communicators and channels, and turns their ranks into those of `MPI_COMM_WORLD`.

use std::collections::HashMap;

use gputally_abi::mpi::communicator_flag::{MATCHED_PROBES, READY, UNCOUNTED, UNTRACKED, WILDCARDS};
use gputally_abi::mpi::{
    self as raw, Envelope, Kind, MAX_RANKS, POOL_WORDS, RECEIVED, RECENT, Run, SENT, WORLD,
};
use gputally_model::mpi_state::{Channel, Communicator, Operation, OperationKind, RankRun};

use super::tables::TablesCopy;
use crate::segments::names::Names;

/// A communicator's members, in the order of their ranks in it. Each run comes with the rank of its first.
struct Members(Vec<(u32, Run)>);

impl Members {
    /// `None` unless the runs are `size` ranks of a world of `world_size`.
    fn decode(words: impl Iterator<Item = u64>, size: u64, world_size: u32) -> Option<Self> {
        let (mut runs, mut total) = (Vec::new(), 0);
        for run in words.map(Run::decode) {
            let last = i64::from(run.first) + i64::from(run.count - 1) * i64::from(run.stride);
            let is_inside = [run.first.into(), last].iter().all(|end| (0..world_size.into()).contains(end));
            runs.push((total, run));
            total += run.count.unsigned_abs();
            if !is_inside || run.count == 0 || run.stride == 0 || total > world_size {
                return None;
            }
        }
        (u64::from(total) == size).then_some(Self(runs))
    }

    fn world_rank(&self, rank: u32) -> Option<u32> {
        let &(start, run) =
            self.0.get(self.0.partition_point(|&(start, _)| start <= rank).checked_sub(1)?)?;
        let index = i32::try_from(rank - start).ok().filter(|&index| index < run.count)?;
        (run.first + index * run.stride).try_into().ok()
    }

    fn rising(&self) -> Vec<RankRun> {
        let rising = |&(_, Run { first, count, stride }): &(u32, Run)| RankRun {
            first: first.min(first + (count - 1) * stride).unsigned_abs(),
            count: count.unsigned_abs(),
            stride: stride.unsigned_abs(),
        };
        self.0.iter().map(rising).collect()
    }
}

struct Known {
    summary: Communicator,
    members: Members,
}

pub(super) struct Communicators {
    pub world_size: u32,
    /// By their places in the segment.
    known: Vec<Option<Known>>,
    counts: HashMap<Envelope, [u64; 2]>,
}

impl Communicators {
    /// `None` if the tables contradict themselves.
    pub fn read(copy: &TablesCopy, names: &mut Names) -> Option<Self> {
        let world_size = copy.communicators.get(WORLD)?.size.get();
        let world_size = u32::try_from(world_size).ok().filter(|&size| size <= MAX_RANKS)?;
        let (mut all, mut budget) =
            (Self { world_size, known: Vec::new(), counts: HashMap::new() }, POOL_WORDS);
        for (place, entry) in copy.communicators.iter().enumerate() {
            if entry.flags.get() & READY == 0 {
                all.known.push(None);
                continue;
            }
            let members =
                Members::decode(copy.words(&entry.members, &mut budget)?, entry.size.get(), world_size)?;
            let summary = summarize(entry, &members, copy.head.matched_messages.get() != 0);
            all.known.push(Some(Known { summary, members }));

            let entered = entry.entered.get();
            let recent = (entered.saturating_sub(RECENT as u64 - 1).max(1)..=entered).filter_map(|number| {
                let brief = entry.recent[usize::try_from(number).ok()? % RECENT].get();
                Some(all.operation(raw::Operation::from_brief(brief, place, number)?, names))
            });
            let recent = recent.collect();
            all.known.last_mut()?.as_mut()?.summary.recent = recent;
        }
        for entry in &copy.channels {
            let envelope = Envelope(entry.key.get());
            let is_twice =
                all.counts.insert(envelope, entry.values().each_ref().map(|count| count.get())).is_some();
            // One thread's freeing of a communicator can make two others open the same channel.
            if let Some(Some(known)) = all.known.get_mut(envelope.communicator()).filter(|_| is_twice) {
                known.summary.counted = false;
            }
        }
        Some(all)
    }

    fn of(&self, envelope: Envelope) -> Option<&Known> {
        self.known.get(envelope.communicator())?.as_ref()
    }

    /// The operation in the model's terms. Anything amiss makes it unknown.
    pub fn operation(&self, operation: raw::Operation, names: &mut Names) -> Operation {
        let (envelope, call) = (operation.envelope, names.get(operation.name()));
        let modelled = || {
            let Known { summary, members } = self.of(envelope)?;
            let is_counted = summary.counted && envelope.peer().is_some() && envelope.tag().is_some();
            let count =
                |side: usize| is_counted.then(|| self.counts.get(&envelope).map_or(0, |counts| counts[side]));
            let number = |side| operation.number(count(side)?);
            let (kind, number) = match operation.kind() {
                Kind::Nothing | Kind::Unknown => return None,
                Kind::Send => (OperationKind::Send, number(SENT)),
                Kind::SynchronousSend => (OperationKind::SynchronousSend, number(SENT)),
                Kind::Receive => (OperationKind::Receive, number(RECEIVED)),
                Kind::Probe => (OperationKind::Probe, count(RECEIVED).and_then(|count| count.checked_add(1))),
                Kind::Collective => (OperationKind::Collective, Some(operation.number(summary.entered)?)),
            };
            let peer = envelope.peer().map_or(Some(None), |peer| members.world_rank(peer).map(Some))?;
            Some(Operation {
                kind,
                call: call.clone(),
                communicator: summary.id,
                peer,
                tag: envelope.tag(),
                number,
            })
        };
        modelled().unwrap_or(Operation { call, ..Operation::default() })
    }

    /// The communicators, and the channels of those that are counted, in a fixed order.
    pub fn finish(self) -> (Vec<Communicator>, Vec<Channel>) {
        let channel = |(&envelope, counts): (&Envelope, &[u64; 2])| {
            let Known { summary, members } = self.of(envelope).filter(|known| known.summary.counted)?;
            let (peer, tag) = (members.world_rank(envelope.peer()?)?, envelope.tag()?);
            Some(Channel {
                communicator: summary.id,
                peer,
                tag,
                sent: counts[SENT],
                received: counts[RECEIVED],
            })
        };
        let mut channels: Vec<_> = self.counts.iter().filter_map(channel).collect();
        channels.sort_unstable_by_key(|channel| (channel.communicator, channel.peer, channel.tag));
        (self.known.into_iter().flatten().map(|known| known.summary).collect(), channels)
    }
}

fn summarize(entry: &raw::Communicator, members: &Members, holds_messages: bool) -> Communicator {
    let has = |flags| entry.flags.get() & flags != 0;
    Communicator {
        id: entry.id.get(),
        name: String::from_utf8_lossy(entry.name.copy().bytes()).into(),
        members: members.rising(),
        entered: entry.entered.get(),
        recent: Vec::new(),
        counted: !has(UNCOUNTED),
        wildcards: has(WILDCARDS),
        // Where the counts do not show that a probe has matched a message, nothing does until it is received.
        untracked: has(UNTRACKED) || holds_messages && has(MATCHED_PROBES) && has(UNCOUNTED | WILDCARDS),
    }
}
