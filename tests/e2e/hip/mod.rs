//! The HIP adapter, on a fake ROCm.

mod accounting;
mod identity;
pub mod script;
mod sharing;

use libtest_mimic::Trial;

pub fn cases() -> Vec<Trial> {
    [accounting::cases(), identity::cases(), sharing::cases()].into_iter().flatten().collect()
}
