//! Puts a thread's Python frames among its native ones.

use super::Frame;

/// A frame that the interpreter runs.
#[derive(Clone, Debug)]
pub struct PythonFrame {
    /// The frame.
    pub frame: Frame,
    /// Native code called it, so it has a native frame of the interpreter's loop to itself and its callees.
    pub is_entry: bool,
}

fn is_loop(frame: &Frame) -> bool {
    // Compilers move parts of a function aside, under its name with a suffix.
    frame.place.function.starts_with("_PyEval_EvalFrameDefault")
        || &*frame.place.function == "PyEval_EvalFrameEx"
}

/// Both lists start from the innermost frame. The interpreter's own frames give way to those that it runs.
pub fn interleave(native: Vec<Frame>, python: &[PythonFrame]) -> Vec<Frame> {
    if python.is_empty() {
        return native;
    }
    let is_interpreters =
        |frame: &Frame| frame.place.is_in_interpreter() && !frame.place.module.contains(".cpython-");
    let mut calls: Vec<_> = python.split_inclusive(|frame| frame.is_entry).collect();
    // A running thread has moved on between the two readings, or the native walk ended early.
    if calls.len() != native.iter().filter(|frame| is_loop(frame)).count() {
        calls = vec![python];
    }
    let is_whole = calls.len() > 1;
    let first = native.iter().position(is_loop).or_else(|| native.iter().position(is_interpreters));
    let last = native.iter().rposition(is_interpreters).unwrap_or(0);
    let (mut calls, mut frames) = (calls.into_iter(), Vec::new());
    for (index, frame) in native.into_iter().enumerate() {
        let is_inner = first.is_none_or(|first| index < first);
        if Some(index) == first || is_loop(&frame) {
            frames.extend(calls.next().into_iter().flatten().map(|it| it.frame.clone()));
        } else if is_interpreters(&frame) {
            // A built-in function tells what the innermost frame does. The ways of calling it do not.
            let name = frame.place.function.to_lowercase();
            frames.extend((is_inner && !name.is_empty() && !name.contains("call")).then_some(frame));
        } else if is_inner || is_whole || index > last {
            frames.push(frame);
        }
    }
    frames.extend(calls.flatten().map(|it| it.frame.clone()));
    frames
}
