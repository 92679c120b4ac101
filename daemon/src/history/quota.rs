//! The holder, such as a user, that a stored job or event counts against, and who loses what when space is short.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gputally_model::report::{Event, EventKind};

const SUBUID_FILE: &str = "/etc/subuid";
const REREAD_AFTER: Duration = Duration::from_secs(60);
/// FreeIPA gives out subordinate UIDs from here on, in blocks of [`FREEIPA_BLOCK`], and no file lists them.
const FREEIPA_FIRST_SUBUID: u32 = 1 << 31;
const FREEIPA_BLOCK: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub(crate) enum QuotaHolder {
    /// The events of the daemon and of devices' health.
    #[display("the node's events")]
    Node,
    /// XID events, which any program can cause.
    #[display("XID events")]
    Xids,
    #[display("user {_0}")]
    User(u32),
    /// All of one person's subordinate UIDs, named by the first.
    #[display("the subordinate UIDs from {_0}")]
    Subordinates(u32),
}

/// The node's ranges of subordinate UIDs by their starts, each with its length and holder.
pub(crate) struct QuotaHolders(BTreeMap<u32, (u32, QuotaHolder)>);

impl QuotaHolders {
    pub fn current() -> Arc<Self> {
        static CACHE: Mutex<Option<(Instant, Arc<QuotaHolders>)>> = Mutex::new(None);
        let mut cache = crate::os::lock(&CACHE);
        cache.take_if(|(read, _)| read.elapsed() > REREAD_AFTER);
        let read = || Self::parse(&String::from_utf8_lossy(&std::fs::read(SUBUID_FILE).unwrap_or_default()));
        Arc::clone(&cache.get_or_insert_with(|| (Instant::now(), Arc::new(read()))).1)
    }

    /// No name is looked up, since a directory service can hang.
    fn parse(text: &str) -> Self {
        let mut people = HashMap::new();
        let ranges = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
            let mut fields = line.split(':').map(str::trim);
            let (name, start, length) =
                (fields.next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some((start, (length, *people.entry(name).or_insert(QuotaHolder::Subordinates(start)))))
        });
        Self(ranges.collect())
    }

    pub fn of_user(&self, uid: u32) -> QuotaHolder {
        match self.0.range(..=uid).next_back() {
            Some((start, &(length, holder))) if uid - start < length => holder,
            _ if uid >= FREEIPA_FIRST_SUBUID => QuotaHolder::Subordinates(uid - uid % FREEIPA_BLOCK),
            _ => QuotaHolder::User(uid),
        }
    }

    pub fn of_event(&self, event: &Event) -> QuotaHolder {
        self.of_row(event.owner, matches!(event.kind, EventKind::Xid { .. }))
    }

    pub(super) fn of_row(&self, owner: Option<u32>, is_xid: bool) -> QuotaHolder {
        owner.map_or(if is_xid { QuotaHolder::Xids } else { QuotaHolder::Node }, |uid| self.of_user(uid))
    }
}

/// Chooses what to delete when space is short: the oldest items of whoever holds most.
pub(crate) struct Eviction {
    held: HashMap<QuotaHolder, u64>,
    /// The holders with more than this lose items, and the others none.
    fair_share: u64,
    /// The size that is still to be freed.
    excess: u64,
}

impl Eviction {
    /// Plans for the items, each a holder and a size, to fit into `budget`.
    pub fn new(items: impl IntoIterator<Item = (QuotaHolder, u64)>, budget: u64) -> Self {
        let mut held = HashMap::new();
        items.into_iter().for_each(|(holder, size)| *held.entry(holder).or_default() += size);
        let mut totals: Vec<u64> = held.values().copied().collect();
        totals.sort_unstable();
        // What the small holders leave is shared equally among the rest.
        let (mut left, mut fair_share) = (budget, u64::MAX);
        for (index, &total) in totals.iter().enumerate() {
            let share = left / (totals.len() - index) as u64;
            if total > share {
                fair_share = share;
                break;
            }
            left -= total;
        }
        Self { held, fair_share, excess: totals.iter().sum::<u64>().saturating_sub(budget) }
    }

    /// Drops events until `limit` are left. Gives the greatest sequence number among them, or zero.
    pub fn trim_events(events: &mut VecDeque<Arc<Event>>, limit: usize) -> u64 {
        let (holders, mut latest) = (QuotaHolders::current(), 0);
        let mut eviction = Self::new(events.iter().map(|it| (holders.of_event(it), 1)), limit as u64);
        events.retain(|event| {
            let goes = eviction.takes(holders.of_event(event), 1);
            latest = if goes { event.sequence } else { latest };
            !goes
        });
        latest
    }

    /// Whether to delete the item. Pass items oldest first. One that is never passed stays, and counts against its
    /// holder.
    pub fn takes(&mut self, holder: QuotaHolder, size: u64) -> bool {
        let held = self.held.get_mut(&holder).filter(|held| self.excess > 0 && **held > self.fair_share);
        let Some(held) = held else { return false };
        (*held, self.excess) = (held.saturating_sub(size), self.excess.saturating_sub(size));
        true
    }

    pub fn is_done(&self) -> bool {
        self.excess == 0
    }

    pub fn greatest_holder(&self) -> Option<QuotaHolder> {
        self.held.iter().max_by_key(|(_, held)| **held).map(|(holder, _)| *holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_persons_subordinate_uids_are_one_holder() {
        let holders =
            QuotaHolders::parse("ann:100000:65536\r\nbob:165536:10\nrubbish\n#cy:5:5\nann:300000:10");
        let (ann, bob) = (QuotaHolder::Subordinates(100_000), QuotaHolder::Subordinates(165_536));
        assert_eq!(
            [100_000, 165_535, 300_009, 165_536].map(|uid| holders.of_user(uid)),
            [ann, ann, ann, bob]
        );
        for uid in [0, 5, 99_999, 165_546, 300_010] {
            assert_eq!(holders.of_user(uid), QuotaHolder::User(uid));
        }
    }

    /// Each letter is an item of size 1 and names its holder. Capitals cannot go.
    fn kept(items: &str, budget: u64) -> String {
        let holder = |item: char| QuotaHolder::User(item.to_ascii_lowercase().into());
        let mut eviction = Eviction::new(items.chars().map(|item| (holder(item), 1)), budget);
        items.chars().filter(|&item| item.is_uppercase() || !eviction.takes(holder(item), 1)).collect()
    }

    #[test]
    fn the_greatest_holders_lose_their_oldest() {
        assert_eq!(kept("aabbbb", 6), "aabbbb");
        assert_eq!(kept("baabbbbbbb", 6), "aabbbb");
        assert_eq!(kept("abbbbbcccccccc", 7), "abbbccc");
        assert_eq!(kept("abcd", 2), "cd");
    }

    #[test]
    fn what_cannot_go_costs_no_other_holder() {
        assert_eq!(kept("aabBBBBBBBB", 4), "aaBBBBBBBB");
    }
}
