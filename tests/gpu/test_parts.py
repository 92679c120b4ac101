"""Tests of those parts of the GPU check that need no GPU. tests/e2e/gpu_check.rs runs them."""

import ctypes
import gzip
import json
import os
import random
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import cost_estimate
import nccl_hang
import nccl_verdicts
import soak
from bench import Bench, wait_for
from child import Child

MIB = 1 << 20


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


class InDirectory(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ))


class Processes(InDirectory):
    HANGS = ("sh", "-c", 'trap "" TERM; sleep 600 & echo noise; echo "{\\"pid\\": $!}"; echo stuck >&2; wait')

    def test_a_silent_child_fails_with_its_complaints_and_its_children_are_killed(self):
        with Child("the rank", self.HANGS, time.monotonic() + 300) as child:
            pid = child.read(100)["pid"]
            wait_for("the complaint", child.complaints)
            with self.assertRaisesRegex(AssertionError, "the rank did not answer in time:\nstuck"):
                child.ask("go", 0.1)
        wait_for("the grandchild's end", lambda: is_gone(pid))

    def test_the_deadline_holds_without_the_check(self):
        with Child("the rank", self.HANGS, time.monotonic() + 2) as child:
            child.deadline += 100
            pid = child.read(100)["pid"]
            wait_for("the grandchild's end", lambda: is_gone(pid))
            with self.assertRaisesRegex(AssertionError, "the rank has ended"):
                child.ask("go", 100)

    def with_a_card(self):
        smi = self.directory / "nvidia-smi"
        smi.write_text('#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: Fake" || echo "GPU-a0, Fake, 580.1"\n')
        smi.chmod(0o755)
        os.environ["PATH"] = str(self.directory)

    def test_a_failed_step_saves_what_it_saw(self):
        self.with_a_card()
        with self.assertRaises(KeyError), Bench(None, self.directory, self.directory).fixture("step") as seen:
            seen["laps"] = [1]
            raise KeyError("late")
        saved = json.loads(gzip.decompress((self.directory / "step.json.gz").read_bytes()))
        self.assertEqual((saved["driver"], saved["laps"], saved["error"]), ("580.1", [1], "KeyError: 'late'"))

    def test_each_step_runs_alone_and_names_what_it_lacks(self):
        self.with_a_card()
        for step, need in ("nccl_hang", "torch"), ("cost_options", "torch"), ("soak", "nvcc"):
            check = [sys.executable, "-S", Path(__file__).with_name("check.py"), sys.executable, step]
            said = subprocess.check_output([*check, "--results", self.directory], text=True)
            self.assertRegex(
                said, rf"{step}: skipped \(\d+ s\): needs {need} .*\n0 passed, 0 failed, 1 skipped"
            )


class Verdicts(unittest.TestCase):
    def test_a_diagnosis_must_be_right_and_prompt_and_not_early(self):
        def verdict(kind, culprits):
            diagnosis = {"kind": f"DIAGNOSIS_KIND_{kind}", "culpritRanks": culprits}
            return {"reason": "rank 1 has not entered AllReduce #9", "diagnosis": diagnosis}

        def judge(*verdicts):
            return nccl_verdicts.judge([(1, {"reason": ""}), *verdicts], 5, nccl_verdicts.EXPECTED["skip"])

        right = verdict("BLOCKER_WAITS", [1])
        self.assertEqual(judge((16, right)), 11)
        for fault, verdicts in {
            "took 16 s": [(21, right)],
            "at fault": [(16, verdict("BLOCKER_WAITS", [0]))],
            "healthy": [(4, verdict("DEADLOCK", [])), (16, right)],
            "no verdict": [(16, verdict("INCOMPLETE", []))],
        }.items():
            self.assertRaisesRegex(AssertionError, fault, judge, *verdicts)


class Estimates(unittest.TestCase):
    def blocks(self, dice, count, truth, noise):
        """Processes differ by 9%, the machine's speed shifts at the switch, and one turn in 20 is interrupted."""

        def turns(seconds):
            each = (seconds * dice.gauss(1, noise) * dice.choice([1] * 19 + [3]) for _ in range(25))
            return [{"seconds": it, "traced": False} for it in each]

        def block(shift):
            speeds = {name: dice.uniform(1, 1.09) for name in truth}
            return {
                n: {"before": turns(it), "after": turns(it * shift * (1 + truth[n]))}
                for n, it in speeds.items()
            }

        return [block(dice.uniform(0.95, 1.05)) for _ in range(count)]

    def test_the_margin_covers_the_truth_95_times_in_100_and_resolves_it(self):
        dice, truth = random.Random(1), {"nothing": 0, "free": 0, "cheap": 0.003, "costly": 0.15}
        trials = [cost_estimate.costs(self.blocks(dice, 12, truth, 0.01), "nothing") for _ in range(100)]
        covered = [
            abs(found[name] - truth[name]) <= margin for found, margin in trials for name in ("free", "cheap")
        ]
        self.assertTrue(180 <= sum(covered) < 200, sum(covered))
        self.assertLess(sorted(margin for _, margin in trials)[50], 0.003)

    def test_noise_and_a_lone_block_resolve_nothing(self):
        dice, truth = random.Random(1), {"nothing": 0, "free": 0}
        self.assertGreater(cost_estimate.costs(self.blocks(dice, 6, truth, 0.1), "nothing")[1], 0.003)
        self.assertIsNone(cost_estimate.costs(self.blocks(dice, 1, truth, 0.001), "nothing")[1])

    def test_a_rare_window_counts_and_a_hiccup_does_not(self):
        turns = [{"seconds": it, "traced": False} for it in [1] * 18 + [9]] + [
            {"seconds": 1.2, "traced": True}
        ]
        self.assertAlmostEqual(cost_estimate.step_seconds(turns), 1.01)


class Soak(unittest.TestCase):
    def laps(self):
        return [
            {
                "own": {
                    "kernels": n * 10**6,
                    "kernelSeconds": 3 * n,
                    "lapSeconds": 6,
                    "usedBytes": 500 * MIB,
                },
                "device": {"kernels": str(n * 10**6), "kernelSeconds": 4 * n, "estimatedSeconds": 0},
                "dropped": {"records": "0", "commandTimes": "0", "intervals": "0"},
                "hostBytes": min(n, 3) * 300 * MIB,
                "elapsedSeconds": 7 * n,
                "ageSeconds": 7 * n + 1,
            }
            for n in range(1, 31)
        ]

    def test_each_fault_is_found_in_the_last_lap(self):
        self.assertEqual(soak.faults(self.laps()), [])
        for part, name, value, words in [
            ("own", "usedBytes", 1500 * MIB, "GPU memory grew by 1000 MiB"),
            (None, "hostBytes", 2000 * MIB, "host memory grew"),
            ("device", "kernels", "29999999", "999999 of 1000000 kernels"),
            ("device", "kernelSeconds", 117, "kernels took 1.000 s"),
            ("device", "kernelSeconds", 126, "kernels took 10.000 s"),
            ("device", "estimatedSeconds", 1, "too late"),
            ("dropped", "commandTimes", "5", "dropped"),
            (None, "elapsedSeconds", 9000, "spans 9000 s"),
        ]:
            laps = self.laps()
            (laps[-1][part] if part else laps[-1])[name] = value
            self.assertIn(words, "".join(soak.faults(laps)))


class Clients(InDirectory):
    """Each test needs a process of its own, since CUPTI takes one subscriber."""

    def cupti(self):
        fake = ctypes.CDLL(os.environ["FAKE_CUPTI"])
        return lambda *lines: [fake.fake_cupti_do(line.encode()) for line in lines]

    def test_cost_client(self):
        play, client = self.cupti(), ctypes.CDLL(os.environ["COST_CLIENT"])

        def counter(name):
            return ctypes.c_uint64.in_dll(client, name).value

        client.subscribe(), client.watch_waits(), client.offer_buffers()
        play("enter cudaLaunchKernel", "exit cudaLaunchKernel", "kernel 0 1 2 k")
        play("enter cudaStreamSynchronize", "enter cuStreamSynchronize", "exit cuStreamSynchronize")
        client.start_tracing(), play("kernel 0 1 2 k"), client.stop_tracing(), play("kernel 0 1 2 k")
        client.flush_records()
        self.assertEqual((counter("callbacks"), counter("kernel_records")), (3, 1))

        client.start_windows(1_000_000)
        time.sleep(0.05)
        self.assertEqual(counter("windows"), 0)
        client.resume_clock()
        wait_for("a window", lambda: counter("windows"))
        client.pause_clock()
        windows = counter("windows")
        play("kernel 0 1 2 k")
        time.sleep(1.1)
        client.flush_records()
        self.assertEqual((counter("windows"), counter("kernel_records")), (windows, 1))

    def test_recorder(self):
        os.environ |= {"RECORDING": str(self.directory / "calls"), "RECORDING_LIVE": "1"}
        play = self.cupti()
        ctypes.CDLL(os.environ["RECORDER"]).InitializeInjection()
        play("enter cudaLaunchKernel", "exit cudaLaunchKernel")
        hung_at = time.time()
        time.sleep(0.001)
        play("enter cudaStreamSynchronize")
        counts, thread = (
            nccl_hang.recording(self.directory / "calls", hung_at)["counts"],
            threading.get_native_id(),
        )
        self.assertEqual(counts["before"][f"{thread} exit cudaLaunchKernel"], 1)
        self.assertEqual(counts["hung"][f"{thread} enter cudaStreamSynchronize"], 1)
        self.assertIn(str(thread), nccl_hang.threads(os.getpid()))

    def test_nccl_recorder(self):
        os.environ["NCCL_RECORDING"] = str(self.directory / "events")
        word, mask, context, handle = ctypes.c_size_t, ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
        table = (word * 6).in_dll(ctypes.CDLL(os.environ["NCCL_RECORDER"]), "ncclProfiler_v5")

        def call(index, *arguments):
            self.assertEqual(
                ctypes.CFUNCTYPE(ctypes.c_int, *[word] * len(arguments))(table[index])(*arguments), 0
            )

        call(1, ctypes.addressof(context), 0xABC, ctypes.addressof(mask), 0, 2, 2, 1, 0)
        names = [ctypes.create_string_buffer(name) for name in (b"AllReduce", b"ncclFloat32")]
        operation, element = map(ctypes.addressof, names)
        # NCCL's own offsets: an event's fields begin at 24, and it has 112 bytes.
        for layout, fields in (
            ("QQi4xQQQ", (512, 0, 0, operation, 7, element)),
            (
                "QQi4xQQ16xQ8xQB",
                (2, 1, 1, 41, operation, 7, element, 2),
            ),
        ):
            event = ctypes.create_string_buffer(struct.pack(f"<{layout}", *fields), 112)
            call(2, context.value, ctypes.addressof(handle), ctypes.addressof(event))
        call(3, handle.value)
        events = nccl_hang.recording(self.directory / "events", 0)
        self.assertEqual(
            [line.split(" ", 2)[2] for line in events["hung"]],
            [
                "init abc 2 2 1",
                "start 1 0 CollApi comm=abc op=AllReduce count=7 type=ncclFloat32 captured=0",
                "start 2 1 Coll comm=abc op=AllReduce count=7 type=ncclFloat32 seq=41 rank=1 channels=2 algo=- proto=-",
                "stop 2",
            ],
        )
        self.assertEqual((mask.value, nccl_hang.total(events, "start CollApi")), (2819, 1))


if __name__ == "__main__":
    unittest.main()
