"""Data-parallel training on CPUs, for torchrun. Rank 1 loads its data slowly, and with "hang" it deadlocks."""

import sys
import time

import gputally
import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]


def load_batch() -> torch.Tensor:
    time.sleep(0.2 if dist.get_rank() == 1 else 0.01)
    return torch.randn(32, 8)


def train() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        with gputally.region("load"):
            batch = load_batch()
        with gputally.region("step"):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        if "hang" in sys.argv and step == 5 and dist.get_rank() == 1:
            dist.recv(loss.detach(), src=0)


dist.init_process_group("gloo")
train()
dist.destroy_process_group()
