//! Fetches the reports of a job's nodes, for `report --nodes`, `--all-nodes` and `--merge`.

pub mod files;
pub mod kubectl;
pub mod pods;
pub mod remote;
pub mod srun;
