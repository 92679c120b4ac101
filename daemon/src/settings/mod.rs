//! The configuration file: its keys, their defaults, and its parser.

mod characters;
mod file;
mod keys;
#[cfg(test)]
mod tests;
mod units;
mod values;

pub use self::file::{File, Problem};
pub use self::units::{parse_address, parse_fraction, parse_size, parse_time};
pub use self::values::*;
