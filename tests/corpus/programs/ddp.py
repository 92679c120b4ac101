"""Data-parallel training on gloo, for torchrun. The argument says what goes wrong in rank 1."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

FAULT = sys.argv[1] if os.environ["RANK"] == "1" else None
STEPS, BATCH, FAULTY_STEP = 8, 4, 5
QUIET = float(os.environ.get("QUIET_SECONDS", "5"))
LOCK = multiprocessing.Lock() if FAULT == "shared_lock" else threading.Lock()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH

    def __getitem__(self, index):
        if index == FAULTY_STEP * BATCH:
            if FAULT in ("lock", "shared_lock"):
                LOCK.acquire()
                LOCK.acquire()  # @lock
            time.sleep({"slow": QUIET, "asleep": 600}.get(FAULT, 0))
        return torch.randn(8, generator=torch.Generator().manual_seed(index * 10 + dist.get_rank()))


def send_when_due():
    end = time.monotonic() + 2 * QUIET
    while time.monotonic() < end:
        time.sleep(0.1)
    dist.send(torch.zeros(1), dst=0)


def wait_for_a_poller():
    """Every rank's first thread is in a call of its own, as in a deadlock."""
    if dist.get_rank() == 0:
        dist.recv(torch.zeros(1), src=1)
    elif dist.get_rank() == 1:
        threading.Thread(target=send_when_due).start()
    dist.barrier()


def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Samples(), BATCH, num_workers=2, multiprocessing_context="fork")
    for step, batch in enumerate(loader):  # @load
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()  # @backward
        optimizer.step()
        loss = loss.detach()
        print(json.dumps({"progress": time.monotonic()}), flush=True)
        if step == FAULTY_STEP and FAULT == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if step == FAULTY_STEP and FAULT == "skip":
            dist.recv(loss, src=0)  # @receive
        dist.all_reduce(loss)  # @sum
    if dist.get_rank() == 0:
        with open("losses", "a") as file:
            print(loss.item().hex(), file=file)


dist.init_process_group("gloo")
if sys.argv[1] == "poller":
    wait_for_a_poller()
else:
    train()
dist.destroy_process_group()
