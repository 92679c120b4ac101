//! Makes the names in a job's files fit to show.

use std::sync::Arc;

use addr2line::gimli::{self, DwLang};

/// The most bytes of a name or a path.
const MAX_BYTES: usize = 512;
/// A longer symbol is not demangled, since the result can be vastly longer still.
const MAX_MANGLED_BYTES: usize = 4096;

/// A function's name as its source has it. Without debug information the language is unknown.
pub(super) fn demangled(symbol: &str, language: Option<DwLang>) -> Arc<str> {
    let fortran = [
        gimli::DW_LANG_Fortran77,
        gimli::DW_LANG_Fortran90,
        gimli::DW_LANG_Fortran95,
        gimli::DW_LANG_Fortran03,
        gimli::DW_LANG_Fortran08,
    ];
    if let Some((module, procedure)) = symbol.strip_prefix("__").and_then(|rest| rest.split_once("_MOD_")) {
        bounded(&format!("{module}::{procedure}"))
    } else if language.is_some_and(|language| fortran.contains(&language)) && symbol != "MAIN__" {
        bounded(symbol.strip_suffix('_').unwrap_or(symbol))
    } else if (symbol.starts_with("_Z") || symbol.starts_with("_R")) && symbol.len() <= MAX_MANGLED_BYTES {
        bounded(&addr2line::demangle_auto(symbol.into(), None))
    } else {
        bounded(symbol)
    }
}

/// The text without control characters. A long one loses its middle, since both ends of a path tell most.
pub(crate) fn bounded(text: &str) -> Arc<str> {
    let text = text.replace(char::is_control, "?");
    if text.len() <= MAX_BYTES {
        return text.into();
    }
    let half = (MAX_BYTES - '…'.len_utf8()) / 2;
    let head = (0..=half).rev().find_map(|end| text.get(..end)).unwrap_or_default();
    let tail = (text.len() - half..).find_map(|start| text.get(start..)).unwrap_or_default();
    format!("{head}…{tail}").into()
}
