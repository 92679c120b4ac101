//! Names the native frames of a job's processes, with one lookup for each file.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::Duration;

use gputally_model::process_facts::Place;
use gputally_model::stacks::Frame;

use super::pool::Pool;
use crate::os::{ProcessKey, own_command};
use crate::places::{LOOKUP_COMMAND, MappedFile, SourceLocation, bounded, look_up};

const TIME_LIMIT: Duration = Duration::from_secs(25);
const MAX_FILES: usize = 256;
/// The processes through which a file is tried, since one may have ended.
const MAX_HOLDERS: usize = 3;

/// A place in a file, or in memory if no file is mapped there.
pub(super) struct Site {
    pub file: Option<MappedFile>,
    pub offset: u64,
}

pub(super) struct Names(HashMap<MappedFile, HashMap<u64, SourceLocation>>);

impl Names {
    pub fn look_up<'a>(sites: impl Iterator<Item = (ProcessKey, &'a Site)>, user: u32, pool: &Pool) -> Self {
        let mut wanted = HashMap::<_, (Vec<_>, BTreeSet<_>)>::new();
        for (process, Site { file, offset }) in sites {
            let Some(file) = file.as_ref().filter(|file| file.inode != 0) else { continue };
            let (holders, offsets) = wanted.entry(file.clone()).or_default();
            holders.extend((holders.len() < MAX_HOLDERS && !holders.contains(&process)).then_some(process));
            offsets.insert(*offset);
        }
        let wanted = wanted.into_iter().take(MAX_FILES).collect();
        let found = pool.map(user, wanted, TIME_LIMIT, move |(file, (holders, offsets))| {
            let offsets = Vec::from_iter(offsets);
            let running = holders.into_iter().filter(|it| it.is_running());
            let mut tried =
                running.map(|it| (it, look_up(|| own_command(LOOKUP_COMMAND), it, &file, &offsets)));
            let places = tried.find(|(holder, places)| places.is_ok() || holder.is_running())?.1.ok()?;
            let found = offsets.into_iter().zip(places).filter_map(|(offset, place)| Some((offset, place?)));
            Some((file, found.collect()))
        });
        Self(found.into_iter().flatten().flatten().collect())
    }

    /// A site's frame, and those of the functions that it was inlined into.
    pub fn frames(&self, Site { file, offset }: &Site, program: &Path) -> Vec<Frame> {
        let path = file.as_ref().map_or(Path::new("[generated code]"), MappedFile::path);
        let module = bounded(&path.file_name().unwrap_or_default().to_string_lossy());
        let places = match file.as_ref().and_then(|file| self.0.get(file)?.get(offset)) {
            Some(found) => found.with_callers().map(|found| found.in_module(module.clone())).collect(),
            None => vec![Place { module, address: *offset, ..Place::default() }],
        };
        places
            .into_iter()
            .map(|place| Frame::native(place, &path.to_string_lossy(), path == program))
            .collect()
    }
}
