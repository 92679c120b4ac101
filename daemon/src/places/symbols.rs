//! Finds places in an ELF file's symbol tables and DWARF.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use addr2line::Context;
use addr2line::gimli::{self, DwarfSections, EndianSlice, NativeEndian};
use object::{File, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

use super::names::{bounded, demangled};
use super::protocol::{Answer, Found};

/// Where distributions install debug files.
const DEBUG_ROOT: &str = "/usr/lib/debug";

/// Answers from the symbol tables, and then from the debug information if there is any.
///
/// `others` are the files found at the paths that earlier answers asked for. Only those that match are used.
pub(super) fn look_up(program: &[u8], path: &Path, others: &[&[u8]], offsets: &[u64], send: &dyn Fn(Answer)) {
    let Ok(program) = File::parse(program) else {
        return send(Answer { places: vec![None; offsets.len()], debug_paths: Vec::new() });
    };
    let others: Vec<_> = others.iter().filter_map(|&bytes| Some((File::parse(bytes).ok()?, bytes))).collect();
    let separate = || others.iter().find(|(file, bytes)| belongs_to(&program, file, bytes)).map(|it| &it.0);
    let debug = Some(&program).filter(|program| program.has_debug_symbols()).or_else(separate);
    // `dwz` moves what several debug files have in common into a supplementary one.
    let shared_link = debug.and_then(|debug| debug.gnu_debugaltlink().ok()?);
    let shared = shared_link.and_then(|(_, id)| others.iter().find(|it| build_id(&it.0) == Some(id)));
    let directory = path.parent().unwrap_or(path);
    let debug_paths = match (debug, shared_link) {
        (None, _) => debug_paths(&program, directory),
        (_, Some((name, id))) if shared.is_none() => [directory.join(OsStr::from_bytes(name))]
            .into_iter()
            .chain(path_by_id(id))
            .map(Into::into)
            .collect(),
        _ => Vec::new(),
    };

    let by_symbol = |&offset| {
        let address = address_of(&program, offset)?;
        let name = [&program].into_iter().chain(debug).find_map(|file| symbol_at(file, address));
        Some(Found { function: demangled(&name.unwrap_or_default(), None), address, ..Found::default() })
    };
    let mut places: Vec<_> = offsets.iter().map(by_symbol).collect();
    send(Answer { places: places.clone(), debug_paths: debug_paths.clone() });
    if debug.is_some_and(|debug| add_lines(debug, shared.map(|it| &it.0), &mut places).is_ok()) {
        send(Answer { places, debug_paths });
    }
}

fn build_id<'a>(file: &File<'a>) -> Option<&'a [u8]> {
    file.build_id().ok()?
}

/// Whether `debug` is from the same build as `program`.
fn belongs_to(program: &File, debug: &File, bytes: &[u8]) -> bool {
    if let Some(id) = build_id(program) {
        return build_id(debug) == Some(id);
    }
    program.gnu_debuglink().ok().flatten().is_some_and(|(_, expected)| {
        let mut checksum = flate2::Crc::new();
        checksum.update(bytes);
        checksum.sum() == expected
    })
}

/// Where debuggers look for a program's separate debug file.
fn debug_paths(program: &File, directory: &Path) -> Vec<OsString> {
    let mirror = Path::new(DEBUG_ROOT).join(directory.strip_prefix("/").unwrap_or(directory));
    let by_name = program.gnu_debuglink().ok().flatten().into_iter().flat_map(|(name, _)| {
        [directory, &directory.join(".debug"), &mirror]
            .map(|directory| directory.join(OsStr::from_bytes(name)))
    });
    build_id(program).and_then(path_by_id).into_iter().chain(by_name).map(Into::into).collect()
}

fn path_by_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first().filter(|_| id.len() <= 64)?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{rest}.debug").into())
}

/// The address that the file gives to the byte at an offset.
fn address_of(program: &File, offset: u64) -> Option<u64> {
    program.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        segment.address().checked_add(offset.checked_sub(start).filter(|&inside| inside < length)?)
    })
}

/// The function that covers an address. In a stripped file the nearest symbol is often another function's.
fn symbol_at<'a>(file: &File<'a>, address: u64) -> Option<Cow<'a, str>> {
    let covers = |symbol: &object::Symbol| {
        symbol.kind() == SymbolKind::Text
            && address.checked_sub(symbol.address()).is_some_and(|inside| inside < symbol.size())
    };
    Some(String::from_utf8_lossy(
        file.symbols().chain(file.dynamic_symbols()).find(covers)?.name_bytes().ok()?,
    ))
}

/// Gives each place the function, file and line of its innermost frame.
fn add_lines(debug: &File, shared: Option<&File>, places: &mut [Option<Found>]) -> gimli::Result<()> {
    let (sections, shared) = (sections(debug)?, shared.map(sections).transpose()?);
    let dwarf = sections.borrow_with_sup(shared.as_ref(), |bytes| EndianSlice::new(bytes, NativeEndian));
    let context = Context::from_dwarf(dwarf)?;
    for place in places.iter_mut().flatten() {
        let frame = context.find_frames(place.address).skip_all_loads().and_then(|mut frames| frames.next());
        let Ok(Some(frame)) = frame else { continue };
        if let Some((Ok(name), language)) = frame.function.as_ref().map(|it| (it.raw_name(), it.language)) {
            place.function = demangled(&name, language);
        }
        if let Some((file, line)) = frame.location.and_then(|it| Some((it.file?, it.line))) {
            (place.file, place.line) = (bounded(file), line.filter(|&line| line > 0));
        }
    }
    Ok(())
}

fn sections<'a>(file: &File<'a>) -> gimli::Result<DwarfSections<Cow<'a, [u8]>>> {
    use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
    DwarfSections::load(|id| {
        // These are large, may have to be decompressed, and say nothing of places.
        let is_needed = ![DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes].contains(&id);
        let section = file.section_by_name(id.name()).filter(|_| is_needed);
        Ok(section.and_then(|section| section.uncompressed_data().ok()).unwrap_or_default())
    })
}
