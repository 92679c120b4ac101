//! Reads a segment's names.

use std::collections::HashMap;
use std::sync::Arc;

use gputally_abi::layout::{Activity, NAME_BYTES, Part};
use gputally_abi::mpi::Waiter;
use gputally_abi::read::call_name;

use super::mapping::Segment;

/// The names, by the words at which the segment has them. That of an MPI call is its C name without `_c`.
pub(super) struct Names<'a> {
    segment: &'a Segment,
    known: HashMap<usize, Arc<str>>,
}

impl<'a> Names<'a> {
    pub fn new(segment: &'a Segment) -> Self {
        Self { segment, known: HashMap::new() }
    }

    pub fn of_call(&mut self, waiter: &Waiter) -> Arc<str> {
        self.get(Activity(waiter.activity.get().try_into().unwrap_or(0)).name())
    }

    pub fn get(&mut self, word: usize) -> Arc<str> {
        let read = || {
            let name = self.segment.name(word).unwrap_or_default();
            name.strip_suffix("_c").unwrap_or(&name).into()
        };
        Arc::clone(self.known.entry(word).or_insert_with(read))
    }
}

impl Segment {
    /// The name that starts at a word of the table of names.
    pub(super) fn name(&self, word: usize) -> Option<String> {
        let ([offset, size, _], mut bytes) = (Part::Names.shape(0), [0; NAME_BYTES]);
        self.read(offset + word * size, &mut bytes).ok()?;
        Some(String::from_utf8_lossy(call_name(&bytes)).into_owned())
    }
}
