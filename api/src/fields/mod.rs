//! The catalogue of the figures that the text reports, `top`, the HTML page and `/metrics` show.
//!
//! Each [`Field`] has its title, unit, meaning, JSON path, Prometheus name and getter in one entry. Outputs iterate
//! over groups of fields, such as [`job::TOTALS`], and compute nothing. One title means one thing everywhere.

pub mod device;
mod efficiency;
mod field;
pub mod job;
pub mod job_device;
pub mod names;
pub mod rows;
pub mod shares;
#[cfg(test)]
mod tests;

pub use self::efficiency::{Efficiency, HasEfficiency};
pub use self::field::{Field, Metric, Shown, Unit, current, epoch_seconds};
