//! The segment: the shared memory in which one job process publishes its states.
//!
//! [`layout`] is the format. The `write` module is the shim's half and [`read`] the daemon's.
//! Neither half can block the other, and the reader trusts nothing that it finds.

#![cfg_attr(not(test), no_std)]

pub mod clock;
pub mod codes;
pub mod costs;
pub mod lanes;
pub mod launchers;
pub mod layout;
pub mod mpi;
pub mod nccl;
pub mod overlap;
pub mod read;
pub mod reasons;
pub mod region;
pub mod runtimes;
pub mod sockets;
mod word;
mod write;

#[cfg(test)]
mod interleavings;

pub use word::{AnyBits, Text, TextCopy, Word};
