"""What the steps of the GPU check share: the binary, a daemon, and the built workloads."""

import contextlib
import functools
import gzip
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


def output(*command, env=None, timeout=300):
    done = subprocess.run(
        command,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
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


def toolkit():
    return Path(shutil.which(program("nvcc"))).resolve().parent.parent


def cupti_flags():
    root = toolkit()
    for directory in (root / "extras/CUPTI", root):
        libraries = sorted(directory.glob("lib*/libcupti.so*"))
        if libraries and (directory / "include/cupti.h").exists():
            includes = [f"-I{directory}/include", f"-I{root}/include"]
            return [*includes, str(libraries[0]), f"-Wl,-rpath,{libraries[0].parent}"]
    raise Skipped(f"needs CUPTI and its headers in {root}")


def torch_facts():
    """PyTorch's versions and the first GPU's name and free memory."""
    facts = account(output(*python_with("torch", "torch_facts.py"), timeout=120))
    if not facts["gpu"]:
        raise Skipped(f"needs a PyTorch that can use the GPU, and {facts['torch']} cannot")
    return facts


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

    def library(self, source, *flags):
        return self.build("cc", source, "-shared", "-fPIC", "-pthread", *flags)

    def workload(self, runtime="static"):
        return self.build("nvcc", "gpu/workload.cu", f"-cudart={runtime}")

    def measure(self, *command, env=None):
        """Gives the job's report and the command's output."""
        report = self.scratch / "report.json"
        text = output(self.gputally, "run", "--json", report, "--", *command, env=env)
        return json.loads(report.read_text()), text

    def query(self, *arguments):
        return json.loads(output(self.gputally, *arguments, "--json", timeout=30))

    def card(self, uuid):
        """A card as the daemon sees it, with each reading as a number, or None where it has none."""

        def plain(field):
            if not isinstance(field, dict) or "status" not in field:
                return field
            return field["value"] if field["status"] == "READING_STATUS_OK" else None

        card = next((card for card in self.query("gpus")["devices"] if card["id"] == uuid), {})
        return {name: plain(field) for name, field in card.items()}

    @contextlib.contextmanager
    def fixture(self, name):
        """Gives a dictionary that is saved as NAME.json.gz, also when the step fails."""
        about = output(
            "nvidia-smi", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader", timeout=30
        )
        seen = dict(zip(("uuid", "gpu", "driver"), about.splitlines()[0].split(", "), strict=True))
        try:
            yield seen
        except BaseException as error:
            seen["error"] = f"{type(error).__name__}: {error}"
            raise
        finally:
            (self.results / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(seen, indent=1).encode()))

    def process(self, pid):
        return next((found for found in self.query("ps")["processes"] if found["pid"] == pid), None)

    @contextlib.contextmanager
    def daemon(self):
        # With a history of its own, no daemon takes up an earlier step's jobs.
        command = [self.gputally, "daemon", "--state-dir", tempfile.mkdtemp(dir=self.scratch)]
        with self.log.open("w") as log, subprocess.Popen(command, stderr=log) as daemon:
            try:
                wait_for("the daemon", (self.scratch / "run/api.sock").exists)
                yield daemon
            finally:
                daemon.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    daemon.wait(15)
                daemon.kill()
                (self.scratch / "run/api.sock").unlink(missing_ok=True)

    def with_shim(self, *command):
        return ["sh", "-c", 'eval "$("$0" env)" && exec "$@"', self.gputally, *command]

    @contextlib.contextmanager
    def injected(self, *command, env=None):
        """Starts a command as a site would, and ends it afterwards."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            self.with_shim(*command), env=os.environ | (env or {}), start_new_session=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()
