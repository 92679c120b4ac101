#!/usr/bin/env python3
"""Checks gputally on a machine with an NVIDIA GPU. It needs neither Rust nor a network."""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steps
from bench import Bench, Skipped


def main():
    known = {step.__name__: step for step in steps.ALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gputally", type=Path, help="the binary to check")
    parser.add_argument("steps", nargs="*", metavar="step", help=f"any of: {' '.join(known)} (default: all)")
    parser.add_argument("--results", type=Path, default=Path("target/gpu-check"), help="where recordings go")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.steps) - set(known):
        parser.error(f"no step is named {', '.join(sorted(unknown))}")
    if not arguments.gputally.is_file():
        parser.error(f"there is no binary at {arguments.gputally}")

    listing = (
        shutil.which("nvidia-smi")
        and subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    )
    if not listing or not listing.startswith("GPU "):
        sys.exit("gpu-check: this machine has no NVIDIA GPU that nvidia-smi can see, so nothing was checked")
    print(listing, end="")

    # A step that is told to end still ends its processes and saves what it saw.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: ended by SIGTERM"))
    arguments.results.mkdir(parents=True, exist_ok=True)
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.gputally.resolve(), arguments.results.resolve(), Path(scratch))
        for name in arguments.steps or known:
            began = time.monotonic()
            try:
                outcome, detail = "passed", known[name](bench)
            except Skipped as reason:
                outcome, detail = "skipped", reason
            except (AssertionError, LookupError, OSError, ValueError, subprocess.SubprocessError) as error:
                outcome, detail = "failed", f"{type(error).__name__}: {error}"
            counts[outcome] += 1
            print(f"{name}: {outcome} ({time.monotonic() - began:.0f} s): {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(counts["failed"] > 0)


main()
