//! The functions by which an ICD loader adds the layer to its chain.

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::constants::*;
use super::next::{ENTRIES, LOADERS};
use super::{calls, failure, narrow, report_partial, write};
use crate::os::libc;
use crate::os::loader::{self, Library, Symbol};
use crate::process::Process;
use crate::settings;

type Table = [AtomicUsize; ENTRIES];

/// What each loader is given.
#[unsafe(link_section = ".bss.tables")]
static TABLES: [Table; LOADERS.len()] = [const { [const { AtomicUsize::new(0) }; ENTRIES] }; LOADERS.len()];
static JOINED: AtomicUsize = AtomicUsize::new(0);
/// Loaders that have asked for our version, as each does just before it initialises us.
static EXPECTED: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(name: u32, room: usize, value: usize, size: usize) -> usize {
    let version = CL_LAYER_API_VERSION_100.to_ne_bytes();
    let bytes: &[u8] = match name {
        CL_LAYER_API_VERSION => &version,
        CL_LAYER_NAME => b"gputally\0",
        _ => return failure(CL_INVALID_VALUE),
    };
    if name == CL_LAYER_API_VERSION && value != 0 {
        EXPECTED.fetch_add(1, Relaxed);
    }
    // SAFETY: the caller's arguments for the answer.
    unsafe { answer(bytes, room, value, size) }
}

/// Answers a `clGet...Info` call.
///
/// # Safety
/// The last three arguments are those of such a call.
pub unsafe fn answer<T: Copy>(items: &[T], room: usize, value: usize, size: usize) -> usize {
    if value != 0 && room < size_of_val(items) {
        return failure(CL_INVALID_VALUE);
    }
    // SAFETY: the caller's promise, and the items fit.
    unsafe {
        for (index, &item) in items.iter().enumerate().filter(|_| value != 0) {
            write(value + index * size_of::<T>(), item);
        }
        write(size, size_of_val(items));
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(length: usize, target: usize, our_length: usize, ours: usize) -> usize {
    // SAFETY: the loader's arguments.
    unsafe { initialise(c"clInitLayer", [length, target, our_length, ours, 0]) }
}

/// Newer loaders accept a layer only by this function. No property concerns us.
#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayerWithProperties(
    length: usize,
    target: usize,
    our_length: usize,
    ours: usize,
    properties: usize,
) -> usize {
    // SAFETY: the loader's arguments.
    unsafe { initialise(c"clInitLayerWithProperties", [length, target, our_length, ours, properties]) }
}

unsafe fn initialise(function: &CStr, [length, target, our_length, ours, properties]: [usize; 5]) -> usize {
    if target == 0 || our_length == 0 || ours == 0 {
        return failure(CL_INVALID_VALUE);
    }
    let shared = narrow(length).min(narrow(ENTRIES));
    // SAFETY: the loader's table has at least that many entries.
    let below =
        unsafe { core::slice::from_raw_parts(core::ptr::with_exposed_provenance(target), shared as usize) };
    let is_expected = EXPECTED.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok();
    if !is_expected && let Some(meant) = libc::unnoticed(|| other_layer(function, below)) {
        type Initialise = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> usize;
        // SAFETY: it is a function of the same name, and the shorter one ignores the last argument.
        return unsafe {
            core::mem::transmute::<Symbol, Initialise>(meant)(length, target, our_length, ours, properties)
        };
    }
    // Giving the loader its own table back takes us out of the chain.
    let table = libc::unnoticed(|| join(below)).map_or(target, |table| table.as_ptr().expose_provenance());
    // SAFETY: the loader's places for the results.
    unsafe {
        write(our_length, shared);
        write(ours, table);
    }
    0
}

/// Another layer may implement one of its two initialisers by calling the other, and that call
/// binds to ours when the shim is preloaded. The caller is the first layer that is not yet chained.
fn other_layer(function: &CStr, below: &[usize]) -> Option<Symbol> {
    let defined = loader::libraries().filter_map(|library| library.symbol(function));
    defined.filter(|&symbol| !loader::is_ours(symbol)).fold(None, |first, symbol| {
        let is_chained = below.iter().any(|&entry| loader::in_one_object(entry, symbol.addr().get()));
        if is_chained { None } else { first.or(Some(symbol)) }
    })
}

fn join(below: &[usize]) -> Option<&'static Table> {
    settings::level()?;
    let is_ours = |&entry: &usize| loader::in_one_object(entry, TABLES.as_ptr().addr());
    if below.iter().any(is_ours) {
        return None;
    }
    let number = JOINED.fetch_add(1, Relaxed);
    let Some((next, table)) = LOADERS.get(number).zip(TABLES.get(number)) else {
        report_partial(Process::get()?, "calls through a fifth OpenCL loader in one process are not seen");
        return None;
    };
    for ((&entry, next), ours) in below.iter().zip(&next.0).zip(table) {
        next.store(entry, Relaxed);
        ours.store(entry, Relaxed);
    }
    calls::wrappers(number, &mut |index, wrapper| {
        if let Some(ours) = table.get(index).filter(|_| next.entry(index) != 0) {
            ours.store(wrapper, Relaxed);
        }
    });
    // A completion callback calls down the chain, and may do so after the program's `dlclose`.
    let mut kept = 0;
    for &entry in below.iter().filter(|&&entry| entry != 0) {
        if !loader::in_one_object(entry, kept)
            && let Some(library) = Library::around(entry)
        {
            library.keep();
            kept = entry;
        }
    }
    Some(table)
}
