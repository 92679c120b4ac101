//! MPI's matching, in its simplest form: says where each rank of a script stops.

use std::collections::{BTreeMap, BTreeSet};

use super::script::{RANKS, Script, Step, members};

/// The step in which each rank stays for ever, or `None` for one that reaches its end.
pub type Stops = [Option<usize>; RANKS];

/// Gives `None` if MPI leaves the result open: it depends on buffering or on the order in which wildcards
/// match, or ranks call different collectives at one number.
pub fn simulate(script: &Script) -> Option<Stops> {
    let mut results = BTreeSet::new();
    for buffers in [false, true] {
        State { script, buffers, entered: [0; RANKS], matched: BTreeSet::new() }
            .explore(&mut BTreeSet::new(), &mut results)?;
    }
    results.pop_first().filter(|_| results.is_empty())
}

/// A rank, and the index of one of its steps.
type Place = (usize, usize);

#[derive(Clone)]
struct State<'a> {
    script: &'a Script,
    /// Whether every call returns as early as MPI allows, or as late.
    buffers: bool,
    /// How many of its steps each rank has entered.
    entered: [usize; RANKS],
    /// The sends and receives that have found their other halves.
    matched: BTreeSet<Place>,
}

fn is_send(step: Step) -> bool {
    step.call == "Send" || step.call.ends_with("send")
}

fn is_receive(step: Step) -> bool {
    ["Recv", "Irecv"].contains(&step.call)
}

fn is_collective(step: Step) -> bool {
    ["Barrier", "Allreduce", "Bcast", "Reduce", "Iallreduce"].contains(&step.call)
}

impl State<'_> {
    /// Takes all steps that involve no choice, and then tries each choice of a wildcard in turn.
    /// `tried` has the sets of matches that have been explored, which many orders of choices lead to.
    fn explore(mut self, tried: &mut BTreeSet<BTreeSet<Place>>, results: &mut BTreeSet<Stops>) -> Option<()> {
        loop {
            if let Some(rank) = (0..RANKS).find(|&rank| self.can_go_on(rank) && !self.is_in_last_step(rank)) {
                self.entered[rank] += 1;
                continue;
            }
            let pairs = self.possible_matches();
            if let Some(pair) = pairs.iter().find(|[_, receive]| self.step(*receive).peer.is_some()) {
                self.matched.extend(pair);
            } else if pairs.is_empty() {
                results.insert(std::array::from_fn(|rank| {
                    (!self.can_go_on(rank)).then(|| self.entered[rank] - 1)
                }));
                return self.collectives_agree().then_some(());
            } else {
                return pairs.iter().try_for_each(|pair| {
                    let mut branch = self.clone();
                    branch.matched.extend(pair);
                    if tried.insert(branch.matched.clone()) {
                        branch.explore(tried, results)
                    } else {
                        Some(())
                    }
                });
            }
        }
    }

    fn step(&self, (rank, index): Place) -> Step {
        self.script.steps[rank][index]
    }

    fn is_in_last_step(&self, rank: usize) -> bool {
        self.entered[rank] == self.script.steps[rank].len()
    }

    /// The steps of one sort that a rank has entered, in order.
    fn entered(&self, rank: usize, sort: fn(Step) -> bool) -> impl Iterator<Item = Place> {
        (0..self.entered[rank]).map(move |index| (rank, index)).filter(move |&place| sort(self.step(place)))
    }

    fn unmatched(&self, rank: usize, sort: fn(Step) -> bool) -> impl Iterator<Item = Place> {
        self.entered(rank, sort).filter(|place| !self.matched.contains(place))
    }

    fn fits(&self, send: Place, receive: Place) -> bool {
        let (sent, wanted) = (self.step(send), self.step(receive));
        sent.communicator == wanted.communicator
            && sent.peer == Some(receive.0)
            && wanted.peer.is_none_or(|peer| peer == send.0)
            && wanted.tag.is_none_or(|tag| Some(tag) == sent.tag)
    }

    /// Pairs of a send and a receive, neither of which would overtake an earlier one.
    fn possible_matches(&self) -> Vec<[Place; 2]> {
        let pair = |send: Place| {
            let receive =
                self.unmatched(self.step(send).peer?, is_receive).find(|&it| self.fits(send, it))?;
            let first = self.unmatched(send.0, is_send).find(|&it| self.fits(it, receive))?;
            (first == send).then_some([send, receive])
        };
        (0..RANKS).flat_map(|rank| self.unmatched(rank, is_send)).filter_map(pair).collect()
    }

    /// Whether the rank's present call returns.
    fn can_go_on(&self, rank: usize) -> bool {
        let Some(index) = self.entered[rank].checked_sub(1) else { return true };
        let step = self.step((rank, index));
        let mut awaited = self
            .entered(rank, |step| step.call.starts_with('I'))
            .filter(|&place| (step.request..step.request + step.count).contains(&self.step(place).request));
        match step.call {
            "Wait" | "Waitall" | "Poll" => awaited.all(|place| self.is_complete(place)),
            "Waitany" => awaited.any(|place| self.is_complete(place)),
            "Test" | "Pause" => true,
            call => call.starts_with('I') || self.is_complete((rank, index)),
        }
    }

    fn is_complete(&self, place: Place) -> bool {
        let step = self.step(place);
        let has_joined = |rank| self.collectives(rank, step.communicator).len() > self.number(place);
        match step.call {
            "Bsend" | "Ibsend" => true,
            "Send" | "Isend" | "Rsend" if self.buffers => true,
            "Bcast" if self.buffers => step.peer.is_some_and(has_joined),
            "Reduce" if self.buffers && step.peer != Some(place.0) => true,
            _ if is_collective(step) => members(step.communicator, place.0).into_iter().all(has_joined),
            _ => self.matched.contains(&place),
        }
    }

    fn collectives(&self, rank: usize, communicator: usize) -> Vec<Place> {
        self.entered(rank, is_collective)
            .filter(|&place| self.step(place).communicator == communicator)
            .collect()
    }

    /// A collective's place among its rank's on that communicator, from 0.
    fn number(&self, place: Place) -> usize {
        self.collectives(place.0, self.step(place).communicator).iter().take_while(|&&it| it != place).count()
    }

    fn collectives_agree(&self) -> bool {
        let mut first = BTreeMap::new();
        (0..RANKS).flat_map(|rank| self.entered(rank, is_collective)).all(|place| {
            let Step { call, communicator, peer, .. } = self.step(place);
            let key = (communicator, members(communicator, place.0), self.number(place));
            *first.entry(key).or_insert((call, peer)) == (call, peer)
        })
    }
}
