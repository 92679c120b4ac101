//! Every job that the daemon knows, and which process is in which.

mod checkpoint;
#[cfg(test)]
mod checkpoint_tests;
mod hooks;
mod scheduled;
mod table;
mod unmeasured;
#[cfg(test)]
mod unmeasured_tests;
mod upgrade;

pub(super) use self::table::JobTable;
