"""A PyTorch training loop with forked data loaders. It prints its own account as a line of JSON."""

import argparse
import json
import statistics
import tempfile
import time

import torch

# A large model keeps the GPU busy. With a small one the host's launches set the pace.
MODELS = {"large": (2048, 8, 8, 1024), "small": (128, 4, 8, 64)}


def make_model(width, layers):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        width, 8, 4 * width, dropout=0.0, batch_first=True, device="cuda"
    )
    return torch.nn.Sequential(
        torch.nn.Embedding(1000, width),
        torch.nn.TransformerEncoder(layer, layers),
        torch.nn.Linear(width, 1000),
    ).cuda()


def make_step(width, layers, batch, length, steps):
    model = make_model(width, layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(1000, (batch * steps, length))
    loader = torch.utils.data.DataLoader(
        tokens, batch, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = iter(loader)

    def step():
        began = time.perf_counter()
        inputs = next(batches).cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), inputs.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - began

    return step


class GraphStep:
    """The same step as one CUDA graph, on a fixed batch."""

    def __init__(self, width, layers, batch, length):
        self.model = make_model(width, layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True, capturable=True)
        self.inputs = torch.randint(1000, (batch, length)).cuda()
        # Libraries set themselves up in the first steps, which no capture allows.
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                self.optimizer.zero_grad()
                self.work()
        torch.cuda.synchronize()
        self.capture()

    def work(self):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            scores = self.model(self.inputs).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(scores, self.inputs.flatten())
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def capture(self):
        """Makes the graph anew, once the memory of the earlier one is free."""
        self.optimizer.zero_grad()
        self.loss, self.graph = None, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.loss = self.work()

    def __call__(self):
        began = time.perf_counter()
        self.graph.replay()
        return self.loss.item(), time.perf_counter() - began


def profile(step):
    with torch.profiler.profile() as profiler:
        for _ in range(5):
            step()
    on_device = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event for event in on_device if not event.is_user_annotation]
    return {
        "profiledEvents": len(kernels),
        "profiledSeconds": sum(event.device_time for event in kernels) / 1e6,
    }


def exchange():
    """Runs one of NCCL's real kernels, which a lone rank does only to send to itself."""
    with tempfile.TemporaryDirectory() as directory:
        torch.distributed.init_process_group("nccl", f"file://{directory}/store", rank=0, world_size=1)
        sent = torch.ones(1 << 24, device="cuda")
        torch.distributed.all_to_all([torch.empty_like(sent)], [sent])
        torch.cuda.synchronize()
        torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--nccl", action="store_true")
    arguments = parser.parse_args()

    account = {}
    for name in arguments.models:
        step = make_step(*MODELS[name], arguments.steps + 10)
        losses, times = zip(*[step() for _ in range(arguments.steps)], strict=True)
        account |= {"loss": losses[-1], name: statistics.median(times[10:]) * 1e6}
    if arguments.profile:
        account |= profile(step)
    if arguments.nccl:
        exchange()
    print(json.dumps(account))


if __name__ == "__main__":
    main()
