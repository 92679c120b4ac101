//! Finds places in an ELF file's symbol tables and DWARF.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use addr2line::Context;
use addr2line::gimli::{self, DwarfSections, EndianSlice, NativeEndian};
use object::{File, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

use super::names::{bounded, demangled};
use super::protocol::{Answer, SourceLocation};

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

    let addresses = Vec::from_iter(offsets.iter().map(|&offset| address_of(&program, offset)));
    let mut names = BTreeMap::from_iter(addresses.iter().flatten().map(|&address| (address, None)));
    [&program].into_iter().chain(separate()).for_each(|file| add_symbols(file, &mut names));
    let by_symbol = |address: u64| {
        let function = demangled(&String::from_utf8_lossy(names[&address].unwrap_or_default()), None);
        SourceLocation { function, address, ..SourceLocation::default() }
    };
    let mut places: Vec<_> = addresses.into_iter().map(|address| address.map(by_symbol)).collect();
    send(Answer { places: places.clone(), debug_paths: debug_paths.clone() });
    // The source lines of libc and Python say nothing to a user, and take most of a reading's time.
    let name = path.file_name().unwrap_or_default().as_bytes();
    let is_libc_or_python = ["libc.so", "libc-", "libpthread", "python", "libpython"]
        .iter()
        .any(|it| name.starts_with(it.as_bytes()));
    let debug = debug.filter(|_| !is_libc_or_python);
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

/// Names the addresses that a function covers. In a stripped file the nearest symbol is often another function's.
fn add_symbols<'a>(file: &File<'a>, names: &mut BTreeMap<u64, Option<&'a [u8]>>) {
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        for (_, name) in names.range_mut(symbol.address()..symbol.address().saturating_add(symbol.size())) {
            let own = symbol.name_bytes().ok().filter(|_| symbol.kind() == SymbolKind::Text);
            // Of a function's aliases the shortest is the public one, as with `poll` and `__poll`.
            let own = own.and_then(|own| own.split(|&byte| byte == b'@').next());
            *name = name.iter().copied().chain(own).min_by_key(|name| name.len());
        }
    }
}

/// Gives each place the function, file and line of its innermost frame, and those that this was inlined into.
fn add_lines(
    debug: &File,
    shared: Option<&File>,
    places: &mut [Option<SourceLocation>],
) -> gimli::Result<()> {
    let (sections, shared) = (sections(debug)?, shared.map(sections).transpose()?);
    let dwarf = sections.borrow_with_sup(shared.as_ref(), |bytes| EndianSlice::new(bytes, NativeEndian));
    let context = Context::from_dwarf(dwarf)?;
    for place in places.iter_mut().flatten() {
        let Ok(mut frames) = context.find_frames(place.address).skip_all_loads() else { continue };
        let mut each = std::iter::from_fn(|| frames.next().ok()?).map(|frame| {
            let name =
                frame.function.as_ref().and_then(|it| Some(demangled(&it.raw_name().ok()?, it.language)));
            let (file, line) =
                frame.location.and_then(|it| Some((bounded(it.file?), it.line))).unwrap_or_default();
            let function = name.unwrap_or_else(|| place.function.clone());
            SourceLocation {
                function,
                file,
                line: line.filter(|&line| line > 0),
                address: place.address,
                inlined_into: Vec::new(),
            }
        });
        if let Some(innermost) = each.next() {
            *place = SourceLocation { inlined_into: each.collect(), ..innermost };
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
