"""Computes with JAX, then profiles ten more products, and prints how many device events it got."""

import json
import os
import tempfile
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

square = jax.jit(lambda matrix: jax.numpy.sin(matrix) * matrix)
matrix = square(jax.numpy.ones((1024, 1024))).block_until_ready()
with tempfile.TemporaryDirectory() as directory:
    with jax.profiler.trace(directory):
        for _ in range(10):
            matrix = square(matrix).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    print(json.dumps({"profiledEvents": sum(len(list(line.events)) for line in lines)}))
