"""A training step that runs in turns, for the step `cost_options`. Each line of input gets a line of JSON.

Usage: cost_worker.py CLIENT large|small eager|graph

  turn COUNT      times that many steps, after one that is not timed
  switch OPTION   sets CUPTI up as the option needs
  counts          gives what the client has seen since then
"""

import contextlib
import ctypes
import json
import os
import random
import sys

import train

COUNTERS = ("callbacks", "kernel_records", "graph_records", "windows", "switch_nanos")
# More batches than a worker's turns can use.
STEPS = {"large": 1000, "small": 20_000}


def pin():
    """Puts every worker's threads on the same cores, since cores differ. Only one worker runs at a time."""
    if len(cores) >= 8:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cores[-1:] if thread == os.getpid() else cores[-6:-2])


def counter(name):
    return ctypes.c_uint64.in_dll(client, name)


def warm_up():
    for _ in range(5):
        step()


def turn(count):
    step()
    windows = counter("windows").value
    client.resume_clock()
    seconds = sum(step()[1] for _ in range(int(count))) / int(count)
    client.pause_clock()
    return {"seconds": seconds, "traced": counter("windows").value > windows}


def switch(option):
    global has_buffers
    # The workers all switch at once.
    os.sched_setaffinity(0, cores)
    if option != "nothing":
        client.subscribe()
    if option == "waits":
        client.watch_waits()
    if has_buffers := option in ("on_then_off", "one_percent", "graphs"):
        client.offer_buffers()
    if option == "graphs":
        client.trace_graphs()
    # Graph-level tracing applies only to graphs that are made while it is on. The control makes its own anew too.
    if form == "graph":
        step.capture()
    if option in ("on_then_off", "one_percent"):
        client.start_tracing()
        warm_up()
        client.stop_tracing()
    warm_up()
    seen = counts()
    for name in COUNTERS:
        counter(name).value = 0
    if option == "one_percent":
        client.start_windows(random.randrange(999_999_999))
    pin()
    return seen


def counts():
    if has_buffers:
        client.flush_records()
    return {name: counter(name).value for name in COUNTERS}


path, model, form = sys.argv[1:]
cores, has_buffers = sorted(os.sched_getaffinity(0)), False
# PyTorch has loaded its own CUPTI by now, and the client takes that one.
client = ctypes.CDLL(path)
sizes = train.MODELS[model]
step = train.GraphStep(*sizes) if form == "graph" else train.make_step(*sizes, STEPS[model])
warm_up()
pin()
print("{}", flush=True)
for line in sys.stdin:
    verb, *words = line.split()
    print(json.dumps({"turn": turn, "switch": switch, "counts": counts}[verb](*words)), flush=True)
