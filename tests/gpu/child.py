"""A process that a step talks to by lines, and that cannot outlive its deadline."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time

from bench import expect, program


class Child(contextlib.AbstractContextManager):
    """`timeout` kills the process and its children at the deadline, even if the check itself is gone by then."""

    def __init__(self, name, command, deadline, env=None):
        self.name, self.deadline, self.pending = name, deadline, b""
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        limit = f"{max(deadline - time.monotonic(), 0) + 1:.1f}"
        self.process = subprocess.Popen(
            [program("timeout"), "--signal=KILL", limit, *command],
            env=os.environ | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,
            process_group=0,
        )

    def __exit__(self, *_):
        self.kill()
        for file in (self.process.stdin, self.process.stdout, self.errors):
            file.close()

    def kill(self):
        # Once the group's leader has been waited for, its ID may be another's.
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            # The output closes once the last of them has gone, and with it their memory on the GPU.
            until = time.monotonic() + 10
            while self.has_output(until) and self.process.stdout.read(1 << 16):
                pass

    def has_output(self, until):
        return select.select([self.process.stdout], [], [], max(until - time.monotonic(), 0))[0]

    def complaints(self):
        """The end of its standard error."""
        size = os.fstat(self.errors.fileno()).st_size
        return os.pread(self.errors.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")

    def send(self, line=""):
        # A process that has ended is reported by the next read, with its complaints.
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{line}\n".encode())

    def poll(self, seconds=0):
        """The next line of JSON, or None if none comes in that time. Libraries' own lines are passed over."""
        until = min(time.monotonic() + seconds, self.deadline)
        while True:
            while b"\n" in self.pending:
                line, self.pending = self.pending.split(b"\n", 1)
                if line.startswith(b"{"):
                    return json.loads(line)
            if not self.has_output(until):
                return None
            more = self.process.stdout.read(1 << 16)
            expect(more, f"{self.name} has ended:\n{self.complaints()}")
            self.pending += more

    def read(self, seconds):
        answer = self.poll(seconds)
        expect(answer is not None, f"{self.name} did not answer in time:\n{self.complaints()}")
        return answer

    def ask(self, line, seconds):
        self.send(line)
        return self.read(seconds)
