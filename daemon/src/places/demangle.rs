//! Demangles kernels' names. A crafted name can take any time and memory, so a child process does it.

use std::collections::HashMap;
use std::process::{ExitCode, Stdio};
use std::sync::Arc;

use gputally_model::costs::CostRow;

use super::helper;
use super::names::{bounded, demangled};
use crate::os::{drop_privileges, own_command};

/// The hidden subcommand, without arguments, that must call [`demangle_main`].
pub const DEMANGLE_COMMAND: &str = "demangle-kernels";
/// The most names that are remembered.
const MAX_NAMES: usize = 1024;

/// The main function of the child, whose standard input is a socket to the daemon.
pub fn demangle_main() -> ExitCode {
    helper::serve("gputally report", |symbols: &Vec<Arc<str>>, send: &dyn Fn(Vec<Arc<str>>)| {
        drop_privileges(c"gputally-names")?;
        send(symbols.iter().map(|symbol| demangled(symbol, None)).collect());
        Ok(())
    })
}

/// The names that have been worked out, by symbol.
#[derive(Default)]
pub(crate) struct Demangler(HashMap<Arc<str>, Arc<str>>);

impl Demangler {
    pub fn is_mangled(row: &CostRow) -> bool {
        row.name.starts_with("_Z") || row.name.starts_with("_R")
    }

    /// Waits for a child if a name is new. If the child fails, its names stay as they are.
    pub fn fill_in(&mut self, rows: &mut [CostRow]) {
        if self.0.len() > MAX_NAMES {
            self.0.clear();
        }
        let new = rows.iter().filter(|row| Self::is_mangled(row) && !self.0.contains_key(&row.name));
        let new: Vec<_> = new.map(|row| Arc::clone(&row.name)).collect();
        if !new.is_empty() {
            let answer = helper::ask::<Vec<Arc<str>>>(own_command(DEMANGLE_COMMAND), Stdio::null(), &new);
            let names = answer.ok().filter(|names| names.len() == new.len()).unwrap_or_else(|| new.clone());
            self.0.extend(new.into_iter().zip(names.iter().map(|name| bounded(name))));
        }
        rows.iter_mut().for_each(|row| row.demangled = self.0.get(&row.name).cloned());
    }
}
