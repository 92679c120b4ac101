//! The NCCL adapter: the real libraries as far as they go with no GPU, and which plug-in NCCL finds.

mod discovery;
pub mod fake;
mod real;

use libtest_mimic::Trial;

pub fn cases() -> Vec<Trial> {
    [discovery::cases(), real::cases()].into_iter().flatten().collect()
}
