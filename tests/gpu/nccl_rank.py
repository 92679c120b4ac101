"""One of two ranks that train in step until rank 1 makes a fault. Each change is a line of JSON.

Usage: nccl_rank.py RANK STORE HEALTHY_SECONDS [skip|other_operation]
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

rank, store, healthy_seconds = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
fault = sys.argv[4] if len(sys.argv) > 4 else "skip"


def say(phase, **more):
    print(json.dumps({"phase": phase, "time": time.time(), "pid": os.getpid(), **more}), flush=True)


def step(vote, reduces=True):
    """Gives the sum of the ranks' votes, which travels with the gradients."""
    for _ in range(4):
        torch.mm(weights, weights)
    gradients.fill_(vote)
    if reduces:
        dist.all_reduce(gradients)
    elif fault == "other_operation":
        # It waits to receive, and so sends nothing that rank 0 could take for its own collective's data.
        dist.broadcast(gradients[: 1 << 17].repeat(1024), src=0)
    return gradients[-1].item()


torch.cuda.set_device(0)
dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
weights = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
gradients = torch.zeros(1 << 18, device="cuda")
say("healthy", sum=step(rank + 1))

began, steps = time.monotonic(), 2
while not step(float(time.monotonic() - began > healthy_seconds)):
    steps += 1
say("hung", allReduces=steps)
step(0, reduces=rank == 0)
if rank == 0:
    say("returned")
# A further all-reduce would pair with the one that was skipped. This is a rank that waits for data instead.
time.sleep(3600)
