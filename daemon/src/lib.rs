//! The node daemon: sources, collector and servers.
