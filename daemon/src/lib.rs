//! The node daemon: sources, collector and servers.

pub mod devices;
