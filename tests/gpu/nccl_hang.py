"""The step that records how a hung collective looks from outside, and then checks the verdicts on hung jobs."""

import collections
import contextlib
import os
import statistics
import time
from pathlib import Path

import nccl_verdicts
from bench import Skipped, cupti_flags, expect, python_with, torch_facts, wait_for
from child import Child

HEALTHY_SECONDS, HUNG_SECONDS, IDLE_SECONDS = 10, 30, 3
STARTUP_SECONDS, PERIOD = 120, 0.5
# The driver's readings are means over about a second, and the daemon polls them as often.
SETTLING_SECONDS = 2
KEPT_LINES = 20_000
READINGS = ("utilization", "powerWatts", "smActivity", "smOccupancy", "memoryActivity")

# NCCL refuses two ranks on one GPU of one host. With a host ID each, they talk through loopback sockets.
NCCL = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SET_THREAD_NAME": "1",
    "NCCL_DEBUG": "INFO",
}


def threads(pid):
    found = {}
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = stat.read_text().partition(" (")[2].rpartition(") ")
            state, *fields = rest.split()
            user, system = (int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[10:12])
            found[stat.parent.name] = {"name": name, "state": state, "user": user, "system": system}
    return found


def recording(path, hung_at):
    """A recorder's lines around the hang's start and at the end, and each thread's events before and in the hang."""
    before, early, late = collections.deque(maxlen=KEPT_LINES), [], collections.deque(maxlen=KEPT_LINES)
    counts = {"before": collections.Counter(), "hung": collections.Counter()}
    with contextlib.suppress(FileNotFoundError), path.open(errors="replace") as lines:
        # The kill may have cut the last line short.
        for line in (line[:-1] for line in lines if line.endswith("\n")):
            nanos, thread, event, *words = line.split()
            name = words[0] if event in ("enter", "exit") else words[2] if event == "start" else ""
            is_hung = int(nanos) >= hung_at * 1e9
            counts["hung" if is_hung else "before"][f"{thread} {event} {name}".strip()] += 1
            (before if not is_hung else early if len(early) < KEPT_LINES else late).append(line)
    return {"counts": counts, "before": list(before), "hung": early, "last": list(late)}


def total(events, name):
    return sum(count for counts in events["counts"].values() for key, count in counts.items() if name in key)


def summary(samples, phase):
    own = [sample for sample in samples if sample["phase"] == phase]
    settled = [sample for sample in own if sample["time"] >= own[0]["time"] + SETTLING_SECONDS] or own
    cells = []
    for name in READINGS:
        known = [value for sample in settled if (value := sample["card"].get(name)) is not None]
        cells.append(f"{name} {statistics.median(known):.3g}" if known else f"{name} unknown")
    first, last = settled[0], settled[-1]
    for rank, (earlier, later) in enumerate(zip(first["threads"], last["threads"], strict=True)):
        for thread in sorted(earlier.keys() & later.keys()):
            used = sum(later[thread][mode] - earlier[thread][mode] for mode in ("user", "system"))
            if used > 0.05 * (last["time"] - first["time"]):
                share = used / (last["time"] - first["time"])
                cells.append(f"rank {rank}'s {later[thread]['name']} {share:.0%} of a core")
    return f"{phase:8}{', '.join(cells)}"


def observe(bench, seen, command, env):
    """Runs the ranks until they have hung for long enough, and samples the card and their threads meanwhile."""
    samples, said = seen.setdefault("samples", []), seen.setdefault("phases", [[], []])

    def sample_for(seconds, phase, pids=(), is_over=lambda: False):
        until = time.monotonic() + seconds
        while True:
            card, each = bench.card(seen["uuid"]), [threads(pid) for pid in pids]
            samples.append({"time": time.time(), "phase": phase, "card": card, "threads": each})
            time.sleep(PERIOD)
            if is_over() or time.monotonic() > until:
                return

    def reached(phase):
        for rank, own in zip(ranks, said, strict=True):
            own.extend(iter(rank.poll, None))
        return [any(line["phase"] == phase for line in own) for own in said]

    wait_for("the first readings", lambda: bench.card(seen["uuid"]).get("utilization") is not None)
    sample_for(IDLE_SECONDS, "idle")
    deadline = time.monotonic() + STARTUP_SECONDS + 2 * HEALTHY_SECONDS + HUNG_SECONDS + 20
    with contextlib.ExitStack() as stack:
        arguments = [bench.scratch / "nccl-store", str(HEALTHY_SECONDS)]
        ranks = [
            stack.enter_context(Child(f"rank {rank}", [*command, str(rank), *arguments], deadline, env(rank)))
            for rank in (0, 1)
        ]
        stack.callback(lambda: seen.update(stderr=[rank.complaints() for rank in ranks]))
        sample_for(STARTUP_SECONDS, "starting", is_over=lambda: all(reached("healthy")))
        expect(all(reached("healthy")), "the first all-reduce did not end; the fixture has NCCL's log")
        expect([own[0]["sum"] for own in said] == [3, 3], f"the first all-reduce gave {said}")
        pids = [own[0]["pid"] for own in said]
        sample_for(2 * HEALTHY_SECONDS + 5, "healthy", pids, lambda: all(reached("hung")))
        expect(all(reached("hung")), "the ranks hung before one of them skipped an all-reduce")
        sample_for(HUNG_SECONDS, "hung", pids, lambda: any(reached("returned")))
        expect(not any(reached("returned")), "rank 0's all-reduce ended without rank 1")
    sample_for(IDLE_SECONDS, "killed")

    def are_gone():
        return not any(process["pid"] in pids for process in bench.card(seen["uuid"])["processes"])

    wait_for("the killed ranks to leave the card", are_gone)


def nccl_hang(bench):
    """Two NCCL ranks share a GPU, healthy and then with one skipping an all-reduce, until they are killed."""
    command = python_with("torch", "nccl_rank.py")
    recorder, plugin = bench.library("gpu/recorder.c", *cupti_flags()), bench.library("gpu/nccl_recorder.c")
    facts = torch_facts()
    if facts["nccl"] < [2, 28]:
        raise Skipped(f"needs a PyTorch with NCCL 2.28 or later, and {facts['torch']} has none")

    def file(kind, rank):
        return bench.scratch / f"{kind}-{rank}.txt"

    def shared_gpu(rank):
        return NCCL | {
            "CUDA_VISIBLE_DEVICES": seen["uuid"],
            "NCCL_HOSTID": f"rank-{rank}",
            "NCCL_DEBUG_FILE": str(file("log", rank)),
        }

    def env(rank):
        return shared_gpu(rank) | {
            "CUDA_INJECTION64_PATH": str(recorder),
            "RECORDING": str(file("cupti", rank)),
            "RECORDING_LIVE": "1",
            "NCCL_PROFILER_PLUGIN": str(plugin),
            "NCCL_RECORDING": str(file("plugin", rank)),
        }

    with bench.fixture("nccl_hang") as seen:
        seen["software"] = facts
        try:
            with bench.daemon():
                observe(bench, seen, command, env)
        finally:
            hangs = [
                line["time"] for own in seen.get("phases", []) for line in own if line["phase"] == "hung"
            ]
            for kind in ("cupti", "plugin"):
                seen[kind] = [recording(file(kind, rank), min(hangs, default=time.time())) for rank in (0, 1)]
            logs = [path for rank in (0, 1) if (path := file("log", rank)).exists()]
            seen["ncclLogs"] = [path.read_text(errors="replace").splitlines()[-500:] for path in logs]

        agreed = seen["phases"][0][1]["allReduces"]
        calls = [total(events, "start CollApi") for events in seen["plugin"]]
        expect(
            calls[0] - 1 == calls[1] >= agreed, f"the plug-in saw {calls} all-reduces, and both made {agreed}"
        )
        expect(all(total(events, "enter") for events in seen["cupti"]), "CUPTI made no callback in a rank")
        diagnoses = list(nccl_verdicts.check(bench, seen, command, shared_gpu))
    lines = [summary(seen["samples"], phase) for phase in ("idle", "healthy", "hung", "killed")]
    return "\n".join([f"the ranks began {calls[0]} and {calls[1]} all-reduces", *lines, *diagnoses])
