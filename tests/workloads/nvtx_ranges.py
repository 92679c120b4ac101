"""Makes ranges with NVIDIA's own Python package."""

import nvtx


@nvtx.annotate("decorated", color="blue")
def step():
    with nvtx.annotate("inside", domain="model"):
        pass


step()
step()
nvtx.push_range("pushed")
started = nvtx.start_range("started", domain="model")
nvtx.pop_range()
nvtx.end_range(started)
