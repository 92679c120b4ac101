"""The step that runs 30 million graph kernels at the level `full`, and watches memory and times."""

import itertools
import os
import time
from pathlib import Path

from bench import expect, wait_for
from child import Child

KERNELS = 30_000_000
LIMIT_SECONDS = 420
MIB = 1 << 20
GROWTH_MIB = {"GPU memory": 64, "host memory": 256}


def lap(bench, uuid, worker):
    """Runs a lap of kernels. Gives the program's own sums, and gputally's once those have caught up."""
    own = worker.ask("", 60)
    name = wait_for("the process", lambda: bench.process(own["pid"]))["jobId"]
    until = time.monotonic() + 5
    while True:
        job = bench.query("report", name)
        device = next(iter(job["devices"]), {})
        if int(device.get("kernels", 0)) >= own["kernels"] or time.monotonic() > until:
            break
        time.sleep(0.05)
    # An interval can be read one reading after its count.
    time.sleep(0.4)
    job = bench.query("report", name)
    pages = int(Path(f"/proc/{own['pid']}/statm").read_text().split()[1])
    return {
        "own": own,
        "hostBytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "card": bench.card(uuid),
        "device": next(iter(job["devices"]), {}),
        "dropped": job["totals"]["dropped"],
        "elapsedSeconds": job["elapsedSeconds"],
    }


def lap_faults(earlier, later):
    """The kernels of a lap took at least as long as they say themselves, and no longer than the lap."""

    def growth(part, name):
        return float(later[part].get(name, 0)) - float(earlier.get(part, {}).get(name, 0))

    if growth("device", "kernels") != growth("own", "kernels"):
        yield (
            "count",
            f"{growth('device', 'kernels'):.0f} of {growth('own', 'kernels'):.0f} kernels were counted",
        )
    seconds, least = growth("device", "kernelSeconds"), growth("own", "kernelSeconds")
    if not 0.98 * least <= seconds <= 1.02 * later["own"]["lapSeconds"]:
        yield "time", f"kernels took {seconds:.3f} s, and {least:.3f} s by their own clock"
    if growth("dropped", "records") or growth("dropped", "commandTimes"):
        yield "drops", f"records or their times were dropped: {later['dropped']}"
    # A ring that overflows explains an estimate. Otherwise the work was stamped with a time long past.
    if growth("device", "estimatedSeconds") > 0 and not growth("dropped", "intervals"):
        yield "late", f"{growth('device', 'estimatedSeconds'):.3f} s of kernels came too late to be placed"
    if later["elapsedSeconds"] > later["ageSeconds"] + 1:
        yield (
            "span",
            f"the job spans {later['elapsedSeconds']:.0f} s at an age of {later['ageSeconds']:.0f} s",
        )


def memory_growth(laps):
    """In MiB. CUPTI and the shim take their buffers in the first laps."""
    settled = laps[min(2, len(laps) - 1) :]
    sizes = {
        "GPU memory": [lap["own"]["usedBytes"] for lap in settled],
        "host memory": [lap["hostBytes"] for lap in settled],
    }
    return {name: (max(each) - each[0]) / MIB for name, each in sizes.items()}


def faults(laps):
    """The first fault of each kind."""
    found = {}
    for earlier, later in itertools.pairwise([{}, *laps]):
        for kind, text in lap_faults(earlier, later):
            found.setdefault(kind, f"by kernel {later['own']['kernels']}, {text}")
    grown = [
        f"{name} grew by {mib:.0f} MiB" for name, mib in memory_growth(laps).items() if mib > GROWTH_MIB[name]
    ]
    return [*found.values(), *grown]


def soak(bench):
    """Over 30 million graph kernels, memory stays flat, every kernel is counted, and times stay sane."""
    command = bench.with_shim(bench.workload(), "soak")
    with bench.fixture("soak") as seen, bench.daemon():
        laps, began = seen.setdefault("laps", []), time.monotonic()
        env = {"GPUTALLY_LEVEL": "full", "CUDA_VISIBLE_DEVICES": seen["uuid"]}
        with Child("the workload", command, began + LIMIT_SECONDS, env) as worker:
            # Faults are judged at the end, so that the fixture shows how each goes on.
            while not laps or laps[-1]["own"]["kernels"] < KERNELS:
                laps.append(lap(bench, seen["uuid"], worker) | {"ageSeconds": time.monotonic() - began})
            maps = Path(f"/proc/{laps[0]['own']['pid']}/maps").read_text().split()
            seen["cupti"] = sorted({Path(word).name for word in maps if "libcupti" in word})
        seen["faults"] = faults(laps)
        expect(not seen["faults"], "; ".join(seen["faults"]))
    growth = " and ".join(f"{name} by {mib:.0f} MiB" for name, mib in memory_growth(laps).items())
    own, device = laps[-1]["own"], laps[-1]["device"]
    return (
        f"{device['kernels']} kernels took {device['kernelSeconds']:.1f} s, of which {device['estimatedSeconds']:.1f} s "
        f"are estimated, and {own['kernelSeconds']:.1f} s by their own clock; memory grew: {growth}"
    )
