//! Calls that have no record of their own: those inside another MPI call, as an error handler's or an attribute
//! callback's are, and those of a thread that is not measured.
//!
//! Their collectives are counted. Their messages are not, and the communicator says so.

use gputally_abi::mpi::{Kind, POOL_WORDS, Phase};

use super::arguments::Arguments;
use super::effects::Effect;
use super::library::Object;
use super::rank::Rank;
use super::waits::{operations, release_handles};

/// `name` is the word of the segment's names that names the call. Says whether a collective was counted.
pub fn before(rank: Rank, effect: Effect, name: usize, arguments: Arguments) -> bool {
    let head = &rank.0.head;
    release_handles(rank, effect, arguments);
    match effect {
        Effect::Probe(_) => return false,
        Effect::Start(of) | Effect::Wait(of) | Effect::Test(of) => match arguments.requests(of) {
            (position, count) if count <= POOL_WORDS / 4 => {
                let handles = (0..count)
                    .filter_map(|index| arguments.handle_at(head, Object::Request, position, index));
                handles.for_each(|handle| rank.lose(handle));
            }
            _ => rank.give_up(Phase::TooLarge),
        },
        _ => {}
    }
    let mut is_collective = false;
    for operation in operations(rank, effect, name, arguments).into_iter().flatten() {
        if operation.kind() == Kind::Collective {
            is_collective = true;
        } else {
            rank.distrust(operation);
        }
        // A callback of `MPI_Finalize` may still communicate.
        if head.finalized.get() != 0 {
            head.finalized.set(0);
        }
    }
    is_collective
}
