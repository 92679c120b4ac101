"""What the steps of the GPU check share: the binary, a daemon, and the built workloads."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent


class Skipped(Exception):
    """A step lacks something that it needs."""


def expect(holds, message):
    if not holds:
        raise AssertionError(message)


def expect_figures(actual, expected):
    """Counts and bytes must be exact, and times within 2%."""
    for name, truth in expected.items():
        tolerance = 0.02 * truth if name.endswith("Seconds") else 0
        expect(
            name in actual and abs(float(actual[name]) - truth) <= tolerance,
            f"{name} is {actual.get(name)}, not {truth}",
        )


def output(*command, env=None):
    done = subprocess.run(
        command,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    expect(
        done.returncode == 0,
        f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stderr[-2000:]}",
    )
    return done.stdout


def account(text):
    return json.loads([line for line in text.splitlines() if line.startswith("{")][-1])


def wait_for(what, probe):
    deadline = time.monotonic() + 30
    while not (found := probe()):
        expect(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.05)
    return found


def program(name):
    if not shutil.which(name):
        raise Skipped(f"needs {name} on PATH")
    return name


def python_with(module, script):
    if not importlib.util.find_spec(module):
        raise Skipped(f"needs {module} in {sys.executable}")
    return [sys.executable, TESTS / "gpu" / script]


class Bench:
    def __init__(self, gputally, results, scratch):
        self.gputally, self.results, self.scratch = gputally, results, scratch
        self.log = results / "daemon.log"
        # Nothing here talks to the node's own daemon, or listens beyond this machine.
        os.environ |= {"GPUTALLY_RUNTIME_DIR": str(scratch / "run"), "NCCL_SOCKET_IFNAME": "lo"}
        self.build = functools.cache(self.build)

    def build(self, compiler, source, *flags):
        path = Path(tempfile.mkdtemp(dir=self.scratch)) / Path(source).stem
        output(program(compiler), "-O2", "-o", path, TESTS / source, *flags)
        return path

    def workload(self, runtime="static"):
        return self.build("nvcc", "gpu/workload.cu", f"-cudart={runtime}")

    def measure(self, *command, env=None):
        """Gives the job's report and the command's output."""
        report = self.scratch / "report.json"
        text = output(self.gputally, "run", "--json", report, "--", *command, env=env)
        return json.loads(report.read_text()), text

    def query(self, *arguments):
        return json.loads(output(self.gputally, *arguments, "--json"))

    def process(self, pid):
        return next((found for found in self.query("ps")["processes"] if found["pid"] == pid), None)

    @contextlib.contextmanager
    def daemon(self):
        with self.log.open("w") as log, subprocess.Popen([self.gputally, "daemon"], stderr=log) as daemon:
            try:
                wait_for("the daemon", (self.scratch / "run/api.sock").exists)
                yield daemon
            finally:
                daemon.terminate()

    @contextlib.contextmanager
    def injected(self, *command, env=None):
        """Starts a command as a site would, and ends it afterwards."""
        shell = ["sh", "-c", 'eval "$("$0" env)" && exec "$@"', self.gputally, *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            shell, env=os.environ | (env or {}), start_new_session=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()
