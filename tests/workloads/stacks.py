"""Prints its process ID, and stays in `innermost`, asleep or spinning. A second thread waits for a lock."""

import os
import sys
import threading

SECRET = "notshown"


def helper(lock):
    lock.acquire()


def innermost(mode, secret=SECRET):
    for _ in iter(int, 1) if print(os.getpid(), flush=True) or mode == "spin" else sys.stdin.read(1): pass  # fmt: skip


def middle():
    sorted(sys.argv[1:], key=innermost)


held = threading.Lock()
held.acquire()
threading.Thread(target=helper, args=[held], daemon=True).start()
middle()
