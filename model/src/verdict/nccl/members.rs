//! The members of one NCCL communicator, and where they differ.

use std::collections::HashMap;

use crate::nccl_state::{NcclCollective, NcclCommunicator};
use crate::verdict::process::ProcessEvidence;

/// One process's view of a communicator.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// The process's place in the evidence.
    pub index: usize,
    pub own: &'a NcclCommunicator,
    /// The view that lists this member's collectives.
    lister: &'a NcclCommunicator,
}

impl<'a> Member<'a> {
    /// The member's collective of a number, if it has entered it and that is still known.
    pub fn collective(&self, number: u64) -> Option<&'a NcclCollective> {
        self.lister.listed(number).filter(|_| number <= self.own.entered)
    }
}

/// The members that the evidence has. Those that have entered the fewest collectives come first.
pub struct Members<'a> {
    pub all: Vec<Member<'a>>,
    /// Graphs hide some of the collectives, so the counts prove nothing.
    pub is_hidden: bool,
}

impl<'a> Members<'a> {
    /// Each communicator's members, by its ID.
    pub fn of(processes: &'a [ProcessEvidence]) -> HashMap<u64, Self> {
        let views = || {
            processes.iter().enumerate().flat_map(|(index, it)| it.nccl.iter().map(move |own| (index, own)))
        };
        let listers =
            views().filter(|(_, own)| !own.recent.is_empty()).map(|(_, own)| ((own.id, own.rank), own));
        let (listers, mut found): (HashMap<_, _>, _) = (listers.collect(), HashMap::<_, Self>::new());
        for (index, own) in views() {
            let lister = own.same_as.and_then(|rank| listers.get(&(own.id, rank)).copied()).unwrap_or(own);
            let members = found.entry(own.id).or_insert(Self { all: Vec::new(), is_hidden: false });
            members.all.push(Member { index, own, lister });
            members.is_hidden |= own.is_captured;
        }
        found.values_mut().for_each(|members| members.all.sort_by_key(|member| member.own.entered));
        found
    }

    /// The number of collectives that all members have entered.
    pub fn least(&self) -> u64 {
        self.all[0].own.entered
    }

    /// Why there are members of which nothing is known.
    pub fn unseen(&self) -> Option<String> {
        let (seen, size) = (self.all.len(), self.all[0].own.size);
        (seen < size as usize)
            .then(|| format!("this covers only {seen} of the {size} ranks of an NCCL communicator"))
    }

    /// The first number at which members have entered different collectives, of those that some member may still be in.
    pub fn first_difference(&self) -> Option<u64> {
        let over = self.all.iter().map(|member| member.own.waited_past).min()?;
        let (mut seen, mut first) = (HashMap::new(), None::<u64>);
        for Member { own, .. } in &self.all {
            let listed =
                (own.first_listed()..=own.entered).zip(&own.recent).filter(|(number, _)| *number > over);
            for (number, collective) in listed {
                if *seen.entry(number).or_insert(collective) != collective {
                    first = Some(first.map_or(number, |first| first.min(number)));
                }
            }
        }
        first
    }
}
