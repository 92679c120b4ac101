//! Fetches the reports of a job's nodes, for `report --nodes` and `report --merge`.

pub mod files;
mod hostlist;
pub mod remote;
