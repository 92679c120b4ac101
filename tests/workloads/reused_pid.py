"""Asks a daemon of its own over a connection whose maker has ended, and whose PID another process has.

Usage, as the first process of a PID namespace: reused_pid.py BINARY DIRECTORY
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS, ACK = 1, 4, 1


def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body


def is_operator(connection):
    """Only an operator's ReclaimDrivers is answered with a message."""
    headers = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": b"/gputally.v1.NodeService/ReclaimDrivers",
        b"content-type": b"application/grpc",
    }
    block = b"".join(bytes([0, len(name), *name, len(value), *value]) for name, value in headers.items())
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0))
    connection.sendall(frame(HEADERS, END_HEADERS, 1, block) + frame(DATA, END_STREAM, 1, bytes(5)))
    answers = connection.makefile("rb")
    while True:
        head = answers.read(9)
        answers.read(int.from_bytes(head[:3], "big"))
        kind, flags = head[3:5]
        if kind == SETTINGS and not flags & ACK:
            connection.sendall(frame(SETTINGS, ACK, 0))
        elif kind == DATA or (kind == HEADERS and flags & END_STREAM):
            return "operator" if kind == DATA else "no operator"


binary, directory = sys.argv[1:]
path = f"{directory}/api.sock"
daemon = subprocess.Popen([binary, "daemon", "--config", os.devnull, "--runtime-dir", directory])
own, inherited = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
while own.connect_ex(path) != 0:
    assert daemon.poll() is None
    time.sleep(0.02)
print("own connection:", is_operator(own), flush=True)

daemon.send_signal(signal.SIGSTOP)
os.waitpid(daemon.pid, os.WUNTRACED)
maker = os.fork()
if maker == 0:
    inherited.connect(path)
    os._exit(0)
os.waitpid(maker, 0)
while True:
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(maker - 1))
    if subprocess.Popen(["sleep", "1000"]).pid == maker:
        break
daemon.send_signal(signal.SIGCONT)
print("connection of an ended process:", is_operator(inherited))
