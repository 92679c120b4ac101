"""Jobs under mpi4py, which asks for MPI_THREAD_MULTIPLE. The argument names one of the functions."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
QUIET = float(os.environ["QUIET_SECONDS"])


def repeat(seconds, action):
    def loop():
        while True:
            action()
            time.sleep(seconds)

    if world.rank == 0:
        threading.Thread(target=loop, daemon=True).start()


def blocked():
    world.recv(source=1 - world.rank)


def dozing():
    request = world.irecv(source=1 - world.rank)
    while not request.test()[0]:
        time.sleep(0.02)


def spinning():
    request = world.irecv(source=1 - world.rank)
    while not request.Test():
        pass


def heartbeat():
    repeat(0.2, lambda: print(time.ctime(), "INFO the trainer is alive", flush=True))
    dozing()


def progress_bar():
    from tqdm import tqdm

    repeat(0.1, tqdm(total=500, initial=120, desc="epoch 2", ncols=100, disable=world.rank > 0).refresh)
    blocked()


def idle_progress_bar():
    """tqdm's own thread wakes on a timer, and writes nothing."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0.2
    with tqdm(total=500, maxinterval=600):
        blocked()


def count_down():
    end = time.monotonic() + QUIET
    while time.monotonic() < end:
        print("not yet", flush=True)
        time.sleep(0.1)


def talkative_sender():
    """From outside, the second thread is a logger."""

    def count_down_and_send():
        count_down()
        world.send(None, dest=1)

    if world.rank == 0:
        threading.Thread(target=count_down_and_send).start()
    blocked()
    if world.rank == 1:
        world.send(None, dest=0)


def talkative_task():
    """The task only logs, but its end has the pool send."""

    if world.rank == 0:
        ThreadPoolExecutor().submit(count_down).add_done_callback(lambda _: world.send(None, dest=1))
    blocked()
    if world.rank == 1:
        world.send(None, dest=0)


def system_metrics():
    repeat(0.5, lambda: [Path("/proc", name).read_text() for name in ("stat", "meminfo", "self/status")])
    dozing()


def monitor_command():
    repeat(0.5, lambda: subprocess.run(["cat", "/proc/loadavg"], stdout=subprocess.DEVNULL, check=True))
    dozing()


def future():
    if world.rank == 0:
        ThreadPoolExecutor().submit(lambda: [time.sleep(QUIET / 20) for _ in range(20)]).result()
    world.Barrier()


def fine_steps():
    end = time.monotonic() + QUIET
    while not world.Iprobe(tag=9) and time.monotonic() < end:
        pass


def timer():
    threading.Timer(3600, print).start()
    blocked()


def locked():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def connect_to_peer():
    """Gives a TCP connection to peer.py. That gets its end by a Unix socket, since the ranks' network is private."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as courier:
        ours = socket.create_connection(server.getsockname())
        while courier.connect_ex("peer.sock"):
            time.sleep(0.05)
        with server.accept()[0] as theirs:
            socket.send_fds(courier, [b"."], [theirs.fileno()])
    return ours


def download():
    if world.rank == 0:
        connection = connect_to_peer()
        while connection.recv(1 << 20):
            pass
    world.Barrier()


def upload():
    if world.rank == 0:
        connection, end = connect_to_peer(), time.monotonic() + QUIET
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        while time.monotonic() < end:
            connection.sendall(bytes(1 << 18))
    world.Barrier()


def service():
    """Answers requests, while a second thread polls MPI for the order to stop."""

    def listen():
        while not world.iprobe(source=0):
            time.sleep(0.1)
        world.recv()

    listener = threading.Thread(target=listen)
    listener.start()
    connection = connect_to_peer()
    while connection.recv(64):
        connection.sendall(bytes(20_000))
    request = world.isend("stop", dest=0)
    listener.join()
    request.wait()


def sampler():
    """Rank 1 checks for a message after every few dozen microseconds of work."""
    if world.rank == 0:
        world.recv(source=1)
        return
    end = time.monotonic() + QUIET
    while time.monotonic() < end and not world.Iprobe(source=0):
        sum(range(2000))
    world.send(None, dest=0)


signal.alarm(600)
world.Barrier()
sys.stdout.write(json.dumps({"progress": time.monotonic()}) + "\n")
sys.stdout.flush()
globals()[sys.argv[1]]()
