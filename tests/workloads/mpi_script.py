"""Fifty reductions through mpi4py, which loads libmpi privately and probes it by weak symbols."""

import array
import ctypes
import sys

if sys.argv[1] == "embedded":
    # As in a program that starts MPI itself, and imports mpi4py only afterwards.
    ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    ctypes.CDLL(None).MPI_Init(None, None)

from mpi4py import MPI

total = array.array("i", [0])
for _ in range(50):
    MPI.COMM_WORLD.Allreduce(array.array("i", [MPI.COMM_WORLD.rank + 1]), total)
MPI.Finalize()
sys.stdout.write(f'{{"total": {total[0]}}}\n')
