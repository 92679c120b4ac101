//! What a helper process gives up before it runs a driver's code or parses a job's files.

use std::ffi::CStr;
use std::io;

use rustix::process::Signal;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// Drops all capabilities, for later threads too, and names the process, which then ends with its parent.
/// Emptying the permitted set also empties the ambient one.
pub(crate) fn drop_privileges(name: &CStr) -> io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(rustix::thread::set_name(name)?)
}
