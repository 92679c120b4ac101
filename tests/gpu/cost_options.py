"""The step that measures what each cheaper way of using CUPTI costs a training step."""

import contextlib
import random
import statistics
import time
from typing import NamedTuple

from bench import cupti_flags, expect, python_with, torch_facts
from child import Child
from cost_estimate import costs, step_seconds

RESOLUTION, FEWEST_BLOCKS = 0.003, 3
# When the last blocks are planned to end, and when every worker is killed.
LAST_SECONDS, LIMIT_SECONDS = 510, 540
GIB = 1 << 30
TITLES = {
    "nothing": "nothing",
    "waits": "callbacks on waiting calls",
    "on_then_off": "kernel tracing on, then off",
    "one_percent": "kernel tracing for 1% of the time",
    "graphs": "graph-level tracing",
}


class Workload(NamedTuple):
    model: str
    form: str
    options: tuple
    blocks_at_once: int
    gib_each: int
    steps_in_turn: int
    # For the turns before the switch, and again for those after it.
    phase_seconds: float
    # Beyond the fewest blocks, none is begun that would end later than this after the step's start.
    until: int


# The small step is by far the noisiest, so it comes last and has the time that the others leave.
WORKLOADS = [
    Workload("large", "eager", ("nothing", "waits", "on_then_off", "one_percent"), 1, 16, 3, 9, 150),
    Workload("large", "graph", ("nothing", "graphs"), 2, 16, 2, 4, 210),
    Workload("small", "graph", ("nothing", "graphs"), 4, 2, 20, 3, 240),
    Workload("small", "eager", tuple(TITLES), 3, 2, 6, 30, LAST_SECONDS),
]


def run_blocks(command, workload, count, deadline, env):
    """Starts a process for each option of each block. They take turns, so that only one runs at a time."""
    blocks = [{option: {"before": [], "after": []} for option in workload.options} for _ in range(count)]
    command = [*command, workload.model, workload.form]
    with contextlib.ExitStack() as stack:
        workers = [
            (stack.enter_context(Child(f"the worker for {option}", command, deadline, env)), option, own)
            for block in blocks
            for option, own in block.items()
        ]

        def take_turns(phase):
            until = time.monotonic() + workload.phase_seconds
            while time.monotonic() < until:
                for worker, _, own in random.sample(workers, len(workers)):
                    own[phase].append(worker.ask(f"turn {workload.steps_in_turn}", 30))

        for worker, *_ in workers:
            worker.read(120)
        take_turns("before")
        for worker, option, _ in workers:
            worker.send(f"switch {option}")
        for worker, _, own in workers:
            own["atSwitch"] = worker.read(60)
        take_turns("after")
        for worker, _, own in workers:
            own["atEnd"] = worker.ask("counts", 30)
    return blocks


def check_options(blocks, workload):
    """An option that did not take effect would seem to cost nothing."""

    def total(option, when, counter):
        return sum(block[option][when][counter] for block in blocks)

    holds = {
        "nothing": lambda: True,
        "waits": lambda: total("waits", "atEnd", "callbacks"),
        "on_then_off": lambda: (
            total("on_then_off", "atSwitch", "kernel_records")
            > 10 * total("on_then_off", "atEnd", "kernel_records")
        ),
        # The large step's host mostly waits, so its few windows may all miss the launches.
        "one_percent": lambda: total(
            "one_percent", "atEnd", "windows" if workload.model == "large" else "kernel_records"
        ),
        "graphs": lambda: workload.form == "eager" or total("graphs", "atEnd", "graph_records"),
    }
    idle = [TITLES[option] for option in blocks[0] if not holds[option]()]
    expect(not idle, f"the counts of callbacks and records show no effect of: {'; '.join(idle)}")


def measure(command, workload, result, free_bytes, began, env):
    """Adds blocks to `result` until they resolve the costs or the workload's time is up."""
    needed = workload.gib_each * len(workload.options)
    at_once = min(workload.blocks_at_once, free_bytes // (needed * GIB))
    if not at_once:
        result["skipped"] = f"needs {needed} GiB of free GPU memory"
        return
    blocks = result.setdefault("blocks", [])
    while True:
        start = time.monotonic()
        blocks += run_blocks(command, workload, at_once, began + LIMIT_SECONDS, env)
        result["costs"], result["margin"] = costs(blocks, "nothing")
        result["resolved"] = len(blocks) >= FEWEST_BLOCKS and result["margin"] <= RESOLUTION
        until = workload.until if len(blocks) >= FEWEST_BLOCKS else LAST_SECONDS
        if result["resolved"] or 2 * time.monotonic() - start > began + until:
            return check_options(blocks, workload)


def describe(name, result):
    if "costs" not in result:
        return f"{name}: skipped: {result['skipped']}" if "skipped" in result else f"{name}: failed"
    seconds = statistics.median(step_seconds(block["nothing"]["after"]) for block in result["blocks"])
    margin = "an unknown margin" if result["margin"] is None else f"+-{result['margin']:.2%}"
    outcome = "" if result["resolved"] else f", which does NOT resolve {RESOLUTION:.1%}"
    head = f"{name}: {seconds * 1e3:.2f} ms; {len(result['blocks'])} blocks give {margin}{outcome}"
    return "\n".join(
        [head, *(f"  {TITLES[option]:36}{cost:+.2%}" for option, cost in result["costs"].items())]
    )


def cost_options(bench):
    """What each way of using CUPTI adds to the large and the small training step, with a 95% interval."""
    began = time.monotonic()
    command = [*python_with("torch", "cost_worker.py"), bench.library("gpu/cost_client.c", *cupti_flags())]
    facts, lines, errors = torch_facts(), [""], []
    with bench.fixture("cost_options") as seen:
        seen |= {"software": facts, "workloads": {}}
        # Idle threads of PyTorch's CPU pool would spin into the next worker's turn.
        env = {"CUDA_VISIBLE_DEVICES": seen["uuid"], "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        for workload in WORKLOADS:
            name = f"{workload.model} step" + (" as a graph" if workload.form == "graph" else "")
            result = seen["workloads"][name] = {"stepsInTurn": workload.steps_in_turn}
            try:
                measure(command, workload, result, facts["freeBytes"], began, env)
            except AssertionError as error:
                errors.append(f"{name}: {error}")
            lines.append(describe(name, result))
        expect(not errors, "\n".join(lines + errors))
    return "\n".join(lines)
