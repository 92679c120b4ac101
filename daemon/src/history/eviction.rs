//! Chooses what to delete when space is short: the oldest items of whoever holds most.

use std::collections::HashMap;

use super::quota_owner::QuotaOwner;

pub(crate) struct Eviction {
    held: HashMap<QuotaOwner, u64>,
    /// The holders with more than this lose items, and the others none.
    fair_share: u64,
    /// The size that is still to be freed.
    excess: u64,
}

impl Eviction {
    /// Plans for the items, each a holder and a size, to fit into `budget`.
    pub fn new(items: impl IntoIterator<Item = (QuotaOwner, u64)>, budget: u64) -> Self {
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

    /// Whether to delete the item. Pass items oldest first. One that is never passed stays, and counts against its
    /// holder.
    pub fn takes(&mut self, holder: QuotaOwner, size: u64) -> bool {
        let held = self.held.get_mut(&holder).filter(|held| self.excess > 0 && **held > self.fair_share);
        let Some(held) = held else { return false };
        (*held, self.excess) = (held.saturating_sub(size), self.excess.saturating_sub(size));
        true
    }

    pub fn is_done(&self) -> bool {
        self.excess == 0
    }

    pub fn greatest_holder(&self) -> Option<QuotaOwner> {
        self.held.iter().max_by_key(|(_, held)| **held).map(|(holder, _)| *holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an item of size 1 and names its holder. Capitals cannot go.
    fn kept(items: &str, budget: u64) -> String {
        let holder = |item: char| QuotaOwner::User(item.to_ascii_lowercase().into());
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
