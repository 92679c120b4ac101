//! The `gputally` command.

fn main() {}
