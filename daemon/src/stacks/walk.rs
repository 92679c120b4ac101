//! Walks a thread's native stack by the unwind tables of its code.

use std::ops::Range;
use std::path::Path;

use addr2line::gimli::{BaseAddresses, EhFrame, EhFrameHdr, NativeEndian, UnwindSection};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder};
use object::{Architecture, Object, ObjectSection};

use super::memory::Memory;
use super::protocol::{MAX_FRAMES, Registers};
use super::{calls, x86};
use crate::os::maps::Mapping;
use crate::places::MappedFile;

pub(super) const ONLY_X86_64: &str = "native stacks are walked only on x86-64";
/// Stands for a frame pointer that is not known. The unwinder would take 0 for the end of the stack.
const UNKNOWN: u64 = 1;
/// How far above a function's fixed frame its frame pointer is looked for, and how many finds are tried.
const SEARCHED_WORDS: usize = 1 << 17;
const MAX_TRIES: usize = 512;
/// The most bytes of a function that are decoded.
const FUNCTION_BYTES: usize = 1 << 20;
/// Where the kernel saves the frame, stack and instruction pointers for a signal's handler, in words.
const SAVED_REGISTERS: [u64; 3] = [15, 20, 21];

/// One mapping of code, with its file.
pub(super) struct Module<'a> {
    mapping: &'a Mapping,
    pub file: &'a [u8],
    /// What the loader has added to the file's addresses.
    pub bias: u64,
    bases: BaseAddresses,
    table: &'a [u8],
    index: Option<&'a [u8]>,
}

pub(super) struct Walker<'a> {
    memory: &'a Memory,
    modules: Vec<Module<'a>>,
    unwinder: UnwinderX86_64<&'a [u8]>,
    cache: CacheX86_64,
}

/// Why a walk ended before the thread's first function.
enum Stop {
    NeedsFramePointer(Box<UnwindRegsX86_64>),
    Problem(String),
}

impl<'a> Module<'a> {
    fn new(mapping: &'a Mapping, file: &'a [u8]) -> Option<(Self, framehop::Module<&'a [u8]>)> {
        let elf = object::File::parse(file).ok().filter(|elf| elf.architecture() == Architecture::X86_64)?;
        let [text, table, index] =
            [".text", ".eh_frame", ".eh_frame_hdr"].map(|name| elf.section_by_name(name));
        let (text, table) = (text?, table?);
        let start_of_file = mapping.addresses.start.wrapping_sub(mapping.offset);
        let bias = start_of_file.wrapping_add(text.file_range()?.0).wrapping_sub(text.address());
        let range =
            |section: &object::Section| section.address()..section.address().saturating_add(section.size());
        let sections = ExplicitModuleSectionInfo {
            text_svma: Some(range(&text)),
            eh_frame_svma: Some(range(&table)),
            eh_frame: Some(table.data().ok()?),
            eh_frame_hdr_svma: index.as_ref().map(range),
            eh_frame_hdr: index.as_ref().and_then(|index| index.data().ok()),
            ..Default::default()
        };
        let bases = BaseAddresses::default().set_text(text.address()).set_eh_frame(table.address());
        let bases = bases.set_eh_frame_hdr(index.map_or(0, |index| index.address()));
        let own =
            Self { mapping, file, bias, bases, table: sections.eh_frame?, index: sections.eh_frame_hdr };
        Some((own, framehop::Module::new(String::new(), mapping.addresses.clone(), bias, sections)))
    }

    /// The function around an address, if the unwind table has it.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let (table, bases, address) =
            (EhFrame::new(self.table, NativeEndian), &self.bases, address.wrapping_sub(self.bias));
        let entry = match self.index {
            Some(index) => {
                let index = EhFrameHdr::new(index, NativeEndian).parse(bases, 8).ok()?;
                index.table()?.fde_for_address(&table, bases, address, EhFrame::cie_from_offset)
            }
            None => table.fde_for_address(bases, address, EhFrame::cie_from_offset),
        };
        let entry = entry.ok()?;
        Some(entry.initial_address().wrapping_add(self.bias)..entry.end_address().wrapping_add(self.bias))
    }

    /// Up to `length` bytes of code from an address.
    pub fn code(&self, address: u64, length: usize) -> &'a [u8] {
        let offset = address.wrapping_sub(self.mapping.addresses.start).wrapping_add(self.mapping.offset);
        let rest =
            usize::try_from(offset).ok().and_then(|offset| self.file.get(offset..)).unwrap_or_default();
        &rest[..rest.len().min(length)]
    }
}

impl<'a> Walker<'a> {
    pub fn new(memory: &'a Memory, code: impl Iterator<Item = (&'a Mapping, &'a [u8])>) -> Self {
        let (modules, tables): (_, Vec<_>) =
            code.filter_map(|(mapping, file)| Module::new(mapping, file)).unzip();
        let mut unwinder = UnwinderX86_64::new();
        tables.into_iter().for_each(|tables| unwinder.add_module(tables));
        Self { memory, modules, unwinder, cache: CacheX86_64::new() }
    }

    /// Gives the frames' addresses, and why there are no more if the walk ended early.
    pub fn walk(&mut self, thread: &Registers) -> (Vec<u64>, Option<String>) {
        let mut frames = vec![thread.instruction];
        if !cfg!(target_arch = "x86_64") {
            return (frames, Some(ONLY_X86_64.into()));
        }
        let start = UnwindRegsX86_64::new(thread.instruction, thread.stack, thread.frame.unwrap_or(UNKNOWN));
        let problem = match self.follow(thread, start, &mut frames) {
            Ok(()) => None,
            Err(Stop::Problem(problem)) => Some(problem),
            Err(Stop::NeedsFramePointer(at)) => self.search(thread, *at, &mut frames),
        };
        (frames, problem.map(|problem| format!("the walk ended early: {problem}")))
    }

    /// Whether a whole stack is in the `program` and its language's libraries alone, and can end no other's wait.
    pub fn is_passive(&self, frames: &[u64], program: &Path) -> bool {
        let is_language_library = |module: &Module| {
            let name = module.mapping.path.file_name();
            name.is_some_and(|it| calls::is_language_library(it.as_encoded_bytes()))
        };
        let own =
            frames.iter().copied().filter(|&frame| !self.module_at(frame).is_some_and(is_language_library));
        let own = Vec::from_iter(own);
        let is_program = |module: &&Module| {
            MappedFile::of(module.mapping).path() == program
                && own.iter().all(|frame| module.mapping.addresses.contains(frame))
        };
        let module = own.first().and_then(|&frame| self.module_at(frame)).filter(is_program);
        module.and_then(|module| calls::is_passive(module, own)) == Some(true)
    }

    fn module_at(&self, address: u64) -> Option<&Module<'a>> {
        self.modules.iter().find(|module| module.mapping.addresses.contains(&address))
    }

    /// Code whose file cannot be read gets the benefit of the doubt.
    fn is_return_address(&self, address: u64) -> bool {
        let before = address.wrapping_sub(x86::MAX_CALL_BYTES as u64);
        match self.module_at(address) {
            Some(module) => {
                x86::ends_with_call(module.code(before, x86::MAX_CALL_BYTES))
                    || self.is_signal_return(address)
            }
            None => self.memory.mapping_at(address).is_some_and(|mapping| mapping.is_executable),
        }
    }

    fn is_signal_return(&self, address: u64) -> bool {
        self.module_at(address).is_some_and(|module| x86::returns_from_signal(module.code(address, 16)))
    }

    /// Adds the callers of the last of the `frames`, which has these registers.
    fn follow(
        &mut self,
        thread: &Registers,
        mut registers: UnwindRegsX86_64,
        frames: &mut Vec<u64>,
    ) -> Result<(), Stop> {
        let memory = self.memory;
        let mut read = |address| word(thread, memory, address).ok_or(());
        while let Some(&here) = frames.last().filter(|_| frames.len() < MAX_FRAMES) {
            if self.is_signal_return(registers.ip()) {
                let saved = SAVED_REGISTERS.map(|index| read(registers.sp().wrapping_add(8 * index)));
                let [Ok(frame), Ok(stack), Ok(instruction)] = saved else { break };
                registers = UnwindRegsX86_64::new(instruction, stack, frame);
                frames.push(instruction);
                continue;
            }
            if self.module_at(here).and_then(|module| module.function_at(here)).is_none() {
                let name = memory.mapping_at(here).and_then(|mapping| mapping.path.file_name());
                let name = name.map_or("generated code".into(), |name| name.to_string_lossy());
                return Err(Stop::Problem(format!("{name} has no unwind table for x86-64 that can be read")));
            }
            registers.set_bp(registers.bp().max(UNKNOWN));
            let before = registers;
            let address =
                FrameAddress::from_return_address(registers.ip()).filter(|_| here != registers.ip());
            let address = address.unwrap_or(FrameAddress::from_instruction_pointer(here));
            match self.unwinder.unwind_frame(address, &mut registers, &mut self.cache, &mut read) {
                Ok(None) => return Ok(()),
                Ok(Some(caller)) if self.is_return_address(caller) => frames.push(caller - 1),
                _ if before.bp() == UNKNOWN && thread.frame.is_none() => {
                    return Err(Stop::NeedsFramePointer(before.into()));
                }
                _ => break,
            }
        }
        Err(Stop::Problem(match frames.len() {
            MAX_FRAMES => format!("the stack is deeper than {MAX_FRAMES} frames"),
            _ => "a frame's caller cannot be found".into(),
        }))
    }

    /// Whether the caller's instruction calls the callee's function. `None` if it does not say where it goes.
    fn calls(&self, caller: u64, callee: u64) -> Option<bool> {
        let (module, end) =
            (self.module_at(caller).filter(|it| it.mapping.addresses.contains(&callee))?, caller + 1);
        let code = module.code(end.wrapping_sub(x86::MAX_CALL_BYTES as u64), x86::MAX_CALL_BYTES);
        Some(x86::call_target(code, end)? == module.function_at(callee)?.start)
    }

    /// Looks for the frame pointer of the last of the `frames`, and goes on from there.
    ///
    /// A frame pointer points just below a return address. The function's variables may hold stale ones, so the search
    /// starts above those. A find counts only if the walk from it reaches the thread's first function, or goes far. In
    /// a frame of computed size any find may be stale, so the one whose calls fit best is taken.
    fn search(
        &mut self,
        thread: &Registers,
        mut at: UnwindRegsX86_64,
        frames: &mut Vec<u64>,
    ) -> Option<String> {
        const FAR: usize = 4;
        let (known, here) = (frames.len(), *frames.last()?);
        let code = self.module_at(here).and_then(|module| {
            let start = module.function_at(here)?.start;
            Some(module.code(start, usize::try_from(here.checked_sub(start)?).ok()?.min(FUNCTION_BYTES)))
        });
        let (code, mut walks) = (code.unwrap_or_default(), Vec::new());
        let (start, is_computed) =
            (at.sp().saturating_add(x86::least_frame_size(code)), x86::grows_frame(code));
        let words = self.memory.words(start.saturating_add(8), SEARCHED_WORDS).unwrap_or_default();
        let places = (0..).map(|index| start + 8 * index).zip(words);
        let finds = places.filter(|&(_, word)| self.is_return_address(word)).map(|(place, _)| place);
        for place in Vec::from_iter(finds.take(MAX_TRIES)) {
            at.set_bp(place);
            let mut walk = frames.clone();
            let problem = match self.follow(thread, at, &mut walk) {
                Ok(()) if walk.len() > known => None,
                Err(Stop::Problem(problem)) if walk.len() > known + FAR => Some(problem),
                _ => continue,
            };
            let links = Vec::from_iter(walk[known - 1..].windows(2).map(|pair| self.calls(pair[1], pair[0])));
            let misfits = links.iter().filter(|&&link| link == Some(false)).count();
            let fits_above = problem.is_none() && !links[1..].contains(&Some(false));
            let doubts = (links[0] != Some(true), problem.is_some(), misfits);
            walks.push((doubts, place, fits_above, walk, problem));
            if !is_computed {
                break;
            }
        }
        walks.sort_by_key(|(doubts, ..)| *doubts);
        let mut walks = walks.into_iter();
        let Some((doubts, place, _, walk, problem)) = walks.next() else {
            return Some("the frame pointer, which the kernel does not show, was not found".into());
        };
        // Without a clear best, the callers are unknown.
        // A stale frame lies below the live one, which may have made its call through a pointer or a tail call.
        let is_rival = |(other, above, fits_above, callers, _): (_, u64, bool, Vec<u64>, _)| {
            let shared = walk.iter().rev().zip(callers.iter().rev()).take_while(|(a, b)| a == b).count();
            let joins = shared >= 2 && shared < callers.len() - known;
            other == doubts || above > place && fits_above && joins
        };
        if is_computed && (doubts.0 || walks.any(is_rival)) {
            return Some("several callers fit a frame of computed size".into());
        }
        *frames = walk;
        problem
    }
}

/// A word of a thread's stack, from the copy where that has it.
fn word(thread: &Registers, memory: &Memory, address: u64) -> Option<u64> {
    let index = usize::try_from(address.wrapping_sub(thread.stack) / 8).ok()?;
    thread.words.get(index).copied().or_else(|| memory.words(address, 1)?.pop())
}
