//! Turns an address in a running process into a function, a file and a line.
//!
//! A job's files are hostile input and their server may hang, so only a child process opens and parses them.

mod child;
mod demangle;
mod files;
mod helper;
mod lookup;
mod modules;
mod names;
mod protocol;
mod symbols;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gputally_model::process_facts::Place;

pub use self::child::lookup_main;
pub(crate) use self::demangle::Demangler;
pub use self::demangle::{DEMANGLE_COMMAND, demangle_main};
pub(crate) use self::files::{ProcessFiles, program_of};
pub(crate) use self::helper::{ask, serve};
pub use self::lookup::LOOKUP_COMMAND;
pub(crate) use self::lookup::look_up;
pub(crate) use self::modules::MappedCode;
pub(crate) use self::names::bounded;
pub(crate) use self::protocol::{MappedFile, SourceLocation};
use crate::os::{ProcessInfo, ProcessKey, lock, own_command};

/// The most addresses of processes, and the most files, that are remembered.
const MAX_SITES: usize = 4096;
const MAX_MODULES: usize = 64;
/// The most places that are remembered in one file, and that one lookup is for.
const MAX_PLACES: usize = 256;
/// The most users whose lookups run at once. Each user's run in turn, so that none can hold up another's.
const MAX_WORKERS: usize = 4;
/// After this many failed lookups a file is left alone.
const MAX_FAILURES: u32 = 3;
/// A process's mappings are read again after this time, since it may have unloaded a library.
const SITE_LIFE: Duration = Duration::from_secs(30);

/// A cache of places. It has a thread and a child process only while a lookup runs.
pub(crate) struct Places {
    state: Arc<Mutex<State>>,
    command: fn() -> Command,
}

#[derive(Default)]
struct State {
    sites: HashMap<(ProcessKey, u64), Site>,
    /// By user, since users may differ in the debug files that they can read.
    modules: HashMap<(u32, MappedFile), Module>,
    /// The users who have a worker.
    working: HashSet<u32>,
    lookups: u64,
}

/// Where an address of one process is.
#[derive(Clone)]
struct Site {
    read: Instant,
    file: MappedFile,
    offset: u64,
    /// The module and address, as the mappings alone give them.
    bare: Place,
}

/// What is known of one file.
struct Module {
    used: Instant,
    /// The last process that was seen to map the file. While that runs, no other file can get its inode number.
    holder: ProcessKey,
    /// By offset in the file.
    places: BTreeMap<u64, LookupState>,
    failures: u32,
}

enum LookupState {
    Wanted,
    /// In the lookup with this number.
    Running(u64),
    Done(Option<SourceLocation>),
}

impl Places {
    pub fn start() -> Self {
        Self { state: Arc::default(), command: || own_command(LOOKUP_COMMAND) }
    }

    /// The place of the call that returns to this address, or `None` if no file is mapped there.
    ///
    /// The first answer has only the module and the address. Later ones have what a lookup has found meanwhile.
    pub fn of(&self, process: &ProcessInfo, return_address: u64) -> Option<Place> {
        // The next instruction may belong to another line, or to another function.
        let (key, address) = (ProcessKey::of(process), return_address.checked_sub(1)?);
        let site = self.site(key, process.uid, address)?;
        let mut state = lock(&self.state);
        let id = (process.uid, site.file);
        if !state.modules.contains_key(&id) {
            make_room(&mut state.modules, MAX_MODULES, |module| module.used);
        }
        let module = state.modules.entry(id).or_insert_with(|| Module {
            used: Instant::now(),
            holder: key,
            places: BTreeMap::new(),
            failures: 0,
        });
        module.used = Instant::now();
        if !module.places.contains_key(&site.offset) && module.failures < MAX_FAILURES {
            if module.places.len() >= MAX_PLACES {
                module.places.pop_first();
            }
            module.holder = key;
            module.places.insert(site.offset, LookupState::Wanted);
        }
        match module.places.get(&site.offset) {
            Some(LookupState::Done(Some(found))) => return Some(found.in_module(site.bare.module)),
            Some(LookupState::Wanted) => self.start_worker(&mut state, process.uid),
            _ => {}
        }
        Some(site.bare)
    }

    fn site(&self, process: ProcessKey, user: u32, address: u64) -> Option<Site> {
        let known = lock(&self.state).sites.get(&(process, address)).cloned();
        if known.as_ref().is_some_and(|site| site.read.elapsed() < SITE_LIFE) {
            return known;
        }
        let Some(maps) = process.pid.read("maps").ok().filter(|_| process.is_running()) else { return known };
        let code = MappedCode::at(&maps, address)?;
        let (offset, bare) = (code.file_offset(address)?, code.place(address)?);
        let site = Site { read: Instant::now(), file: code.file, offset, bare };
        let id = (user, site.file.clone());
        // A program that is built anew often gets the path and the inode number of the old one.
        let holder = lock(&self.state).modules.get(&id).map(|module| module.holder);
        let is_new_here = known.is_none_or(|known| known.file != site.file);
        let may_differ = is_new_here && holder.is_some_and(|holder| !holder.is_running());

        let mut state = lock(&self.state);
        if may_differ {
            state.modules.remove(&id);
            state.sites.retain(|_, other| other.file != site.file);
        } else if let Some(module) = state.modules.get_mut(&id) {
            module.holder = process;
        }
        make_room(&mut state.sites, MAX_SITES, |site| site.read);
        state.sites.insert((process, address), site.clone());
        Some(site)
    }

    fn start_worker(&self, state: &mut State, user: u32) {
        if state.working.len() >= MAX_WORKERS || state.working.contains(&user) {
            return;
        }
        let (shared, command) = (Arc::clone(&self.state), self.command);
        let thread = std::thread::Builder::new().name("places".into());
        if thread.spawn(move || work(&shared, user, command)).is_ok() {
            state.working.insert(user);
        }
    }
}

/// Drops the older half of a full cache.
fn make_room<K, V>(cache: &mut HashMap<K, V>, limit: usize, time: impl Fn(&V) -> Instant) {
    if cache.len() >= limit {
        let mut times: Vec<_> = cache.values().map(&time).collect();
        let middle = *times.select_nth_unstable(limit / 2).1;
        cache.retain(|_, value| time(value) > middle);
    }
}

/// Looks up one user's wanted places, a file at a time, until none is left.
fn work(shared: &Mutex<State>, user: u32, command: fn() -> Command) {
    let is_wanted = |lookup: &LookupState| matches!(lookup, LookupState::Wanted);
    let mut state = lock(shared);
    loop {
        state.lookups += 1;
        let number = state.lookups;
        let mut modules = state.modules.iter_mut();
        let Some((id, module)) = modules.find(|(id, it)| id.0 == user && it.places.values().any(is_wanted))
        else {
            state.working.remove(&user);
            return;
        };
        let (id, holder, mut offsets) = (id.clone(), module.holder, Vec::new());
        for (&offset, lookup) in module.places.iter_mut().filter(|(_, lookup)| is_wanted(lookup)) {
            *lookup = LookupState::Running(number);
            offsets.push(offset);
        }
        drop(state);
        let outcome = look_up(command, holder, &id.1, &offsets);
        if let Err(error) = &outcome {
            tracing::debug!("cannot look up places in {:?} of process {}: {error}", id.1.path(), holder.pid);
        }

        state = lock(shared);
        let Some(module) = state.modules.get_mut(&id) else { continue };
        module.failures += u32::from(outcome.is_err());
        let mut found = outcome.into_iter().flatten();
        for offset in offsets {
            let found = found.next();
            // The file may have been forgotten meanwhile, and another have taken its place.
            if matches!(module.places.get(&offset), Some(LookupState::Running(running)) if *running == number)
            {
                match found {
                    Some(found) => module.places.insert(offset, LookupState::Done(found)),
                    None => module.places.remove(&offset),
                };
            }
        }
    }
}
