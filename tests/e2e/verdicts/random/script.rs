//! Seeded random scripts for `tests/corpus/programs/interpreter.c`.

use fastrand::Rng;

pub const RANKS: usize = 4;
/// A count of ints that neither MPI sends before the receive is posted.
const LARGE: usize = 1 << 18;
const EXCHANGES: usize = 14;
const PAUSES: usize = 3;

/// One MPI call of one rank, or a pause.
#[derive(Clone, Copy, Default)]
pub struct Step {
    pub call: &'static str,
    pub communicator: usize,
    /// A world rank, or `None` for a wildcard.
    pub peer: Option<usize>,
    pub tag: Option<usize>,
    /// The ints to send, or the requests to wait for.
    pub count: usize,
    /// The request to post, or the first to wait for.
    pub request: usize,
}

#[derive(Clone, Default)]
pub struct Script {
    pub steps: [Vec<Step>; RANKS],
    /// How many requests each rank has posted.
    requests: [usize; RANKS],
}

/// The world ranks in one of the interpreter's communicators, as `rank` has it.
pub fn members(communicator: usize, rank: usize) -> Vec<usize> {
    (0..RANKS).filter(|other| communicator != 2 || other % 2 == rank % 2).collect()
}

impl Script {
    /// All ranks take the exchanges in one order, so most such scripts end.
    pub fn generate(random: &mut Rng) -> Self {
        let mut script = Self::default();
        for exchange in 0..EXCHANGES {
            script.add_exchange(random, 2 * exchange);
        }
        for rank in 0..RANKS {
            script.push(rank, Step { call: "Waitall", count: script.requests[rank], ..Step::default() });
        }
        for _ in 0..PAUSES {
            let steps = &mut script.steps[random.usize(..RANKS)];
            steps.insert(random.usize(..steps.len()), Step { call: "Pause", ..Step::default() });
        }
        script
    }

    /// Appends a step, and gives it the rank's next request if it posts one. Returns that request.
    fn push(&mut self, rank: usize, mut step: Step) -> usize {
        if step.call.starts_with('I') {
            step.request = self.requests[rank];
            self.requests[rank] += 1;
        }
        self.steps[rank].push(step);
        step.request
    }

    /// The exchange may use `tag` and the one after it.
    fn add_exchange(&mut self, random: &mut Rng, tag: usize) {
        let (communicator, receiver) = (random.usize(..4), random.usize(..RANKS));
        let mut others = members(communicator, receiver);
        others.retain(|&rank| rank != receiver);
        random.shuffle(&mut others);
        let sender = others[0];
        let message =
            |call, peer| Step { call, communicator, peer: Some(peer), tag: Some(tag), count: 1, request: 0 };
        let wait = |call, request, count| Step { call, request, count, ..Step::default() };
        let send = |random: &mut Rng| {
            let call = random.choice(["Send", "Ssend", "Bsend", "Isend", "Issend", "Ibsend"]).unwrap();
            let is_large = !call.to_lowercase().contains("bsend") && random.u8(..4) == 0;
            Step { count: if is_large { LARGE } else { 1 }, ..message(call, receiver) }
        };

        match random.u8(..8) {
            0..=2 => {
                self.push(sender, send(random));
                let mut receive = message(random.choice(["Recv", "Irecv"]).unwrap(), sender);
                receive.tag = receive.tag.filter(|_| random.u8(..4) > 0);
                self.push(receiver, receive);
            }
            3 => {
                for &sender in &others {
                    self.push(sender, send(random));
                    let call = random.choice(["Recv", "Irecv"]).unwrap();
                    self.push(receiver, Step { peer: None, ..message(call, sender) });
                }
            }
            // Only new requests are offered to `MPI_Waitany`, which passes over those that are already freed.
            4 => {
                let first = self.requests[receiver];
                for &sender in &others {
                    self.push(sender, send(random));
                    self.push(receiver, message("Irecv", sender));
                }
                self.push(receiver, wait("Waitany", first, others.len()));
            }
            // A ready send, once the receiver has said that its receive is posted.
            5 => {
                self.push(receiver, message("Irecv", sender));
                self.push(receiver, Step { tag: Some(tag + 1), ..message("Send", sender) });
                self.push(sender, Step { tag: Some(tag + 1), ..message("Recv", receiver) });
                self.push(sender, message("Rsend", receiver));
            }
            _ => {
                let call = random.choice(["Barrier", "Allreduce", "Bcast", "Reduce", "Iallreduce"]).unwrap();
                for &rank in others.iter().chain([&receiver]) {
                    self.push(rank, message(call, receiver));
                }
            }
        }

        let rank = random.usize(..RANKS);
        if let posted @ 1.. = self.requests[rank] {
            let (call, request) =
                (random.choice(["Wait", "Poll", "Test", "Waitall"]).unwrap(), random.usize(..posted));
            self.push(rank, wait(call, request, if call == "Waitall" { posted - request } else { 1 }));
        }
    }

    /// Makes one mistake: a wrong tag, a blocking call left out, or two blocking calls in the wrong order.
    pub fn mutate(&mut self, random: &mut Rng) {
        let steps = &mut self.steps[random.usize(..RANKS)];
        let place = random.usize(..steps.len());
        let is_free = |step: &Step| step.tag.is_some() && !step.call.starts_with('I');
        match random.u8(..3) {
            0 if is_free(&steps[place]) => drop(steps.remove(place)),
            1 if place > 0 && steps[place - 1..=place].iter().all(is_free) => steps.swap(place - 1, place),
            _ => steps[place].tag = steps[place].tag.map(|tag| tag + 1000),
        }
    }

    pub fn text(&self) -> String {
        let wild = |value: Option<usize>| value.map_or("-1".to_owned(), |value| value.to_string());
        let mut text = String::new();
        for (rank, steps) in self.steps.iter().enumerate() {
            for Step { call, communicator, peer, tag, count, request } in steps {
                text += &format!(
                    "{rank} {call} {communicator} {} {} {count} {request}\n",
                    wild(*peer),
                    wild(*tag)
                );
            }
        }
        text
    }
}
