//! Hands a test over to libFuzzer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};

type Check<'a> = &'a dyn Fn(&[u8]);
type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;

thread_local!(static CHECK: Cell<Option<Check<'static>>> = const { Cell::new(None) });

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK.get().expect("a check")(input));

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *mut c_char, callback: Callback) -> c_int;
    fn LLVMFuzzerTestOneInput(input: *const u8, length: usize) -> c_int;
}

pub fn run(command: &str, check: Check<'_>) -> ! {
    let words = command.split_whitespace().map(|word| CString::new(word).expect("no NUL").into_raw());
    let words = words.collect::<Vec<_>>().leak();
    let (mut count, mut arguments) = (words.len().try_into().expect("few words"), words.as_mut_ptr());
    // SAFETY: the process ends before `check` does, and the arguments are C strings that are never freed.
    std::process::exit(unsafe {
        CHECK.set(Some(std::mem::transmute::<Check<'_>, Check<'static>>(check)));
        LLVMFuzzerRunDriver(&raw mut count, &raw mut arguments, LLVMFuzzerTestOneInput)
    })
}
