//! The CUDA adapter without a GPU: against NVIDIA's real headers and libraries, and a fake CUPTI.

mod accounting;
mod real;
pub mod script;
mod sharing;

use libtest_mimic::Trial;

pub fn cases() -> Vec<Trial> {
    [real::cases(), accounting::cases(), sharing::cases()].into_iter().flatten().collect()
}
