//! The source files of the user's Python functions that a process's further threads are in.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use gputally_model::stacks::{Frame, is_passive_python};
use memmap2::Mmap;

use super::protocol::{PythonCall, Walk};
use crate::places::ProcessFiles;

const MAX_FILES: usize = 64;
const MAX_BYTES: usize = 1 << 20;

pub(super) struct Sources(HashMap<String, Mmap>);

fn is_own(call: &PythonCall) -> bool {
    Frame::python("".into(), call.file.as_str().into(), None).is_own
}

fn own(calls: &[PythonCall]) -> impl Iterator<Item = &PythonCall> {
    calls.iter().filter(|call| is_own(call))
}

impl Sources {
    pub fn open(files: &ProcessFiles, walks: &[Walk]) -> Self {
        let calls = walks.iter().skip(1).flat_map(|walk| own(&walk.python));
        let paths =
            HashSet::<_>::from_iter(calls.map(|call| &call.file).filter(|file| file.starts_with('/')));
        let open = |path: &String| {
            Some((path.clone(), files.at(Path::new(path)).ok().filter(|bytes| bytes.len() <= MAX_BYTES)?))
        };
        Self(paths.into_iter().take(MAX_FILES).filter_map(open).collect())
    }

    /// Whether some of the calls are the user's, and none of those can end another thread's or rank's wait.
    pub fn are_passive(&self, calls: &[PythonCall]) -> bool {
        let is_passive = |call: &PythonCall| {
            self.0.get(&call.file).zip(call.line).is_some_and(|(source, line)| {
                is_passive_python(&String::from_utf8_lossy(source), &call.function, line)
            })
        };
        // A library that called the user's code acts once that returns, as a pool does with a future's result.
        let callers = calls.iter().skip_while(|call| !is_own(call));
        let mut foreign_callers = callers.filter(|call| !is_own(call));
        own(calls).next().is_some()
            && own(calls).all(is_passive)
            && foreign_callers.all(|call| call.file.ends_with("/threading.py"))
    }
}
