//! A job's stacks.

use gputally_api::text::shortened;
use gputally_api::wire::{decode_job_stacks, timestamp};
use gputally_model::stacks::{Frame, Stack, Stacks};
use gputally_model::verdict::names;
use gputally_proto::v1::Job;
use itertools::Itertools;

use super::text::{INDENT, WIDTH, counted, escaped, paragraph, time};

/// The groups that the short form shows with their frames, and those that it shows in one line each.
const SHOWN_GROUPS: usize = 8;
const SHOWN_HELPERS: usize = 8;
/// The frames of the user's code that the short form shows of one stack.
const SHOWN_OWN_FRAMES: usize = 8;
/// A longer name of a function is cut in the short form.
const NAME_WIDTH: usize = 60;

/// When the stacks were read, and which threads they leave out.
pub fn outline(stacks: &Stacks) -> String {
    let omitted = Some(stacks.omitted_threads).filter(|&count| count > 0);
    let omitted =
        omitted.map(|count| format!(" They leave out {}.", counted(count.into(), "thread", "threads")));
    format!(
        "Read at {}, innermost frame first.{}",
        time(timestamp(stacks.taken)),
        omitted.unwrap_or_default()
    )
}

/// "ranks 0-2: 6 threads gloo, running". The text is not yet escaped.
pub fn title(stack: &Stack) -> String {
    let processes = || names(&[], &stack.pids);
    let who = match (stack.ranks.is_empty(), stack.is_child) {
        (true, _) => processes(),
        (false, false) => names(&stack.ranks, &[]),
        (false, true) if stack.pids.len() == 1 => {
            format!("{}, child {}", names(&stack.ranks, &[]), processes())
        }
        (false, true) => format!("{}, {} children", names(&stack.ranks, &[]), stack.pids.len()),
    };
    let threads = (!stack.is_main_thread).then(|| counted(stack.threads.into(), "thread", "threads") + " ");
    let state = if stack.is_running { ", running" } else { "" };
    format!("{who} ({}{}{state})", threads.unwrap_or_default(), stack.thread_name)
}

/// The lines below a stack's title, not yet escaped, each with whether it is of the user's own code. The short
/// form has those frames, the innermost one of each language, and the calls that the user's code makes.
pub fn lines(stack: &Stack, is_full: bool) -> Vec<(String, bool)> {
    // The shim's own frames would hide which MPI function the user's code has called.
    let frames =
        Vec::from_iter(stack.frames.iter().filter(|it| is_full || &*it.place.module != "libgputally.so"));
    let has_own = frames.iter().any(|frame| frame.is_own);
    let last = frames.iter().positions(|frame| frame.is_own).take(SHOWN_OWN_FRAMES).last();
    let python = frames.iter().position(|frame| frame.is_python);
    let is_shown = |&index: &usize| match last {
        _ if is_full => true,
        Some(last) => {
            index <= last
                && (index == 0
                    || Some(index) == python
                    || frames[index..].iter().take(2).any(|frame| frame.is_own))
        }
        None => index < SHOWN_OWN_FRAMES,
    };
    let mut lines = Vec::from_iter(stack.inner_frames_differ.then(|| ("(different places)".into(), false)));
    for (is_shown, run) in &(0..frames.len()).chunk_by(is_shown) {
        let run = Vec::from_iter(run.map(|index| frames[index]));
        let is_start_up = has_own
            && std::ptr::eq(run[run.len() - 1], frames[frames.len() - 1])
            && !run.iter().any(|it| it.is_own);
        if is_shown || run.len() == 1 && !is_start_up {
            lines.extend(run.iter().map(|frame| (frame_text(frame, is_full), frame.is_own)));
        } else if !is_start_up {
            lines.push((format!("({} more frames)", run.len()), false));
        }
    }
    lines.extend(stack.problem.iter().map(|problem| (format!("({problem})"), false)));
    lines
}

fn frame_text(Frame { place, is_own, .. }: &Frame, is_full: bool) -> String {
    let function = if is_full { place.function.to_string() } else { shortened(&place.function, NAME_WIDTH) };
    let file =
        if is_full || *is_own { &place.file } else { place.file.rsplit('/').next().unwrap_or_default() };
    match (&*function, file, place.line) {
        ("", ..) => format!("{}+{:#x}", place.module, place.address),
        (_, "", _) => format!("{function} in {}", place.module),
        (_, _, Some(line)) => format!("{function} at {file}:{line}"),
        (_, _, None) => format!("{function} at {file}"),
    }
}

/// The short form of the stacks that a report holds, if any.
pub fn of_job(job: &Job) -> String {
    decode_job_stacks(job).map(|it| stacks(&it, false)).unwrap_or_default()
}

/// Unless it `is_full`, the text has only the first groups, and libraries' and launchers' threads in a line each.
pub fn stacks(stacks: &Stacks, is_full: bool) -> String {
    let has_ranks = stacks.groups.iter().any(|it| !it.ranks.is_empty());
    let is_launchers = |stack: &Stack| has_ranks && stack.ranks.is_empty();
    let (programs, helpers): (Vec<_>, Vec<_>) =
        stacks.groups.iter().partition(|it| is_full || it.is_programs() && !is_launchers(it));
    let mut text = paragraph(INDENT, &outline(stacks));
    for stack in programs.iter().take(if is_full { usize::MAX } else { SHOWN_GROUPS }) {
        text += &paragraph(INDENT, &title(stack));
        for (line, is_own) in lines(stack, is_full) {
            text += &paragraph(if is_own { "  > " } else { "    " }, &line);
        }
    }
    for stack in helpers.iter().take(SHOWN_HELPERS) {
        let innermost = stack.frames.first().map(|frame| frame_text(frame, false));
        let what = innermost.or_else(|| Some(stack.problem.as_ref()?.to_string())).unwrap_or_default();
        let line = escaped(&format!("{}: {what}", title(stack)));
        text += &format!("{INDENT}{}\n", shortened(&line, WIDTH - INDENT.len()));
    }
    let hidden = programs.len().saturating_sub(SHOWN_GROUPS) + helpers.len().saturating_sub(SHOWN_HELPERS);
    if !is_full && hidden > 0 {
        text +=
            &paragraph(INDENT, &format!("{hidden} more; `gputally stacks --long` and `--json` show all."));
    }
    text
}
