"""The verdicts on real NCCL ranks at level states, under the default thresholds."""

import contextlib
import os
import time

from bench import expect, wait_for
from child import Child

HEALTHY_SECONDS, WITHIN_SECONDS, STARTUP_SECONDS = 5, 15, 120
HANGS = {"DEADLOCK", "COLLECTIVE_MISMATCH", "COLLECTIVE_HUNG", "PEER_GONE", "BLOCKER_STILL"}

# For each of nccl_rank.py's faults: the diagnosis, the ranks at fault and words of the reason.
# Two ranks have no majority, so a mismatch blames both.
EXPECTED = {
    "skip": ("BLOCKER_WAITS", [1], "rank 1 has not entered AllReduce #"),
    "other_operation": ("COLLECTIVE_MISMATCH", [0, 1], "rank 1 entered Broadcast"),
}


def diagnosis(verdict):
    return verdict.get("diagnosis", {}).get("kind", "").removeprefix("DIAGNOSIS_KIND_")


def judge(verdicts, hung_at, expected):
    """Takes pairs of a time and a verdict. Gives the seconds from the hang to its diagnosis."""
    kind, culprits, words = expected
    early = [verdict for at, verdict in verdicts if at < hung_at and diagnosis(verdict) in HANGS]
    expect(not early, f"the healthy job was said to hang: {early[:1]}")
    for at, verdict in verdicts:
        if diagnosis(verdict) == kind and words in verdict["reason"]:
            named = verdict["diagnosis"].get("culpritRanks", [])
            expect(named == culprits, f"the ranks at fault were {named}, not {culprits}")
            expect(at - hung_at <= WITHIN_SECONDS, f"the diagnosis took {at - hung_at:.0f} s")
            return at - hung_at
    raise AssertionError(f"no verdict was {kind}; the last: {verdicts[-1][1]['reason']}")


def watch(bench, command, env, fault, verdicts):
    """Runs two ranks into a fault, and adds their job's verdicts. Gives the time of the hang."""
    deadline = time.monotonic() + STARTUP_SECONDS + 3 * WITHIN_SECONDS
    job = {"GPUTALLY_RUN": str(os.getpid()), "GPUTALLY_CUDA_HIP_LEVEL": "states", "WORLD_SIZE": "2"}
    arguments = [bench.scratch / f"nccl-store-{fault}", str(HEALTHY_SECONDS), fault]
    with bench.daemon(), contextlib.ExitStack() as stack:
        ranks = []
        for rank in (0, 1):
            words, own = bench.with_shim(*command, str(rank), *arguments), {"RANK": str(rank)}
            ranks.append(stack.enter_context(Child(f"rank {rank}", words, deadline, env(rank) | job | own)))
        said, hung_at = [], None
        while not hung_at or time.time() < hung_at + WITHIN_SECONDS + 3:
            said.extend(line for rank in ranks for line in iter(rank.poll, None))
            hung_at = max((line["time"] for line in said if line["phase"] == "hung"), default=None)
            if said:
                process = wait_for("the rank in the daemon", lambda: bench.process(said[0]["pid"]))
                verdicts.append((time.time(), bench.query("report", process["jobId"])["verdict"]))
            expect(time.monotonic() < deadline, "the ranks did not reach their fault")
            time.sleep(0.5)
    return hung_at


def check(bench, seen, command, env):
    """Gives a line for each fault."""
    for fault, expected in EXPECTED.items():
        verdicts = seen.setdefault("verdicts", {}).setdefault(fault, [])
        seconds = judge(verdicts, watch(bench, command, env, fault, verdicts), expected)
        waiter = next(it for it in verdicts[-1][1]["evidence"]["processes"] if it.get("rank") == 0)
        # Without this, no hang on this GPU could ever be called STALLED.
        expect(waiter.get("spin") == "DEVICE_SPIN_SPINS", f"rank 0 was not shown to only spin: {waiter}")
        yield f"{fault}: {expected[0]} after {seconds:.0f} s"
