"""Uses all of the Python package. Usage: marks.py SERIAL_MPI_LIBRARY"""

import asyncio
import contextlib
import ctypes
import json
import sys
from collections.abc import Iterator
from typing import assert_type

import gputally

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
barrier = ctypes.CDLL(None).MPI_Barrier


@gputally.region("inner")
def descend(depth: int) -> int:
    barrier(0)
    return 1 + descend(depth - 1) if depth else 1


@gputally.region("awaited")
async def later() -> str:
    await asyncio.sleep(0)
    barrier(0)
    return "done"


def numbers() -> Iterator[int]:
    yield 1


with gputally.region("outer"):
    assert assert_type(descend(2), int) == 3 and descend.__name__ == "descend"
    with contextlib.suppress(KeyError), gputally.region("raises"):
        raise KeyError
    assert asyncio.run(later()) == "done"
    gputally.thread_observe()
    barrier(0)

for name in ["nul\0inside", "lone \ud800", b"bytes"]:
    assert isinstance(name, (str, bytes))
    gputally.region_begin(name)
    gputally.region_end(name)

for misuse in [lambda: gputally.region(numbers), lambda: gputally.region("g")(numbers)]:  # type: ignore[arg-type]
    with contextlib.suppress(TypeError):
        misuse()  # type: ignore[no-untyped-call]
        sys.exit("a misuse was accepted")

totals = gputally.read_totals()
print(json.dumps({"measured": 1, "mpiCalls": totals.mpi_calls} if totals else {"measured": 0}))
