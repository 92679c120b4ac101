"""Uses the start-up lock in each way, and prints what it got."""

import math
import signal
import sys
import threading

import gputally


def attempt(seconds: float) -> bool:
    with gputally.startup_lock(seconds) as held:
        return held


def in_thread() -> bool:
    results: list[bool] = []
    thread = threading.Thread(target=lambda: results.append(attempt(0.12)))
    thread.start()
    thread.join()
    return results[0]


if sys.argv[1:] == ["wait"]:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        gputally.startup_lock(math.inf).acquire()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.read()
else:
    with gputally.startup_lock(1) as outer:
        print(outer, attempt(0), in_thread(), end=" ")
    print(in_thread())
