//! The parts of `make gpu-check` that need no GPU. Time on one is short, so they must not break unnoticed.

use std::process::Command;

use libtest_mimic::Trial;

use crate::cuda::script::{Cuda, NEWEST};
use crate::support::*;

const PYTHON: &str = "venv/bin/python";

pub fn cases() -> Vec<Trial> {
    let python = Need::Tool(PYTHON);
    vec![
        case!(the_clients_compile(Cuda(11)), Cuda(11).need()),
        case!(the_clients_compile(Cuda(12)), Cuda(12).need()),
        case!(parts_work("Processes"), python),
        case!(parts_work("Estimates"), python),
        case!(parts_work("Verdicts"), python),
        case!(parts_work("Soak"), python),
        case!(a_client_works("cost_client"), python, NEWEST.need()),
        case!(a_client_works("recorder"), python, NEWEST.need()),
        case!(a_client_works("nccl_recorder"), python, NEWEST.need()),
    ]
}

fn the_clients_compile(cuda: Cuda) {
    for source in ["gpu/recorder.c", "gpu/cost_client.c"] {
        cuda.compile(source, &["-c"]);
    }
}

fn tests(name: &str) -> Command {
    let mut command = Command::new(tools(PYTHON));
    command.arg(repo("tests/gpu/test_parts.py")).arg(name).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

fn parts_work(class: &str) {
    finish(&mut tests(class)).succeeded();
}

fn a_client_works(name: &str) {
    let cupti = NEWEST.fake_cupti();
    let client = NEWEST.compile(&format!("gpu/{name}.c"), &["-shared", "-fPIC", cupti.to_str().unwrap()]);
    let mut command = tests(&format!("Clients.test_{name}"));
    finish(command.env(name.to_uppercase(), client).env("FAKE_CUPTI", cupti)).succeeded();
}
