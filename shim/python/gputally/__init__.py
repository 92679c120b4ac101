"""Marks regions of a program for gputally, reads its own totals, and takes the GPU start-up lock.

Everything here does nothing in a process that gputally does not measure.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import inspect
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

__all__ = ["Totals", "read_totals", "region", "region_begin", "region_end", "startup_lock", "thread_observe"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Totals(NamedTuple):
    """A process's host time so far. The four kinds of time add up to `elapsed_seconds * lanes`.

    A time that cannot be known is None.
    """

    elapsed_seconds: float
    useful_seconds: float | None
    mpi_seconds: float
    gpu_runtime_seconds: float | None
    openmp_seconds: float | None
    lanes: int
    mpi_calls: int
    gpu_runtime_calls: int


class _RawTotals(ctypes.Structure):
    _fields_ = [("size", ctypes.c_uint64)] + [
        (name, ctypes.c_double if name.endswith("_seconds") else ctypes.c_uint64) for name in Totals._fields
    ]


def _find(
    name: str, result: type[ctypes.c_int] | None, *arguments: Any, waits: bool = False
) -> Callable[..., Any]:
    # PyDLL keeps the interpreter's lock, so that marking a region never switches threads.
    library = ctypes.CDLL if waits else ctypes.PyDLL
    function = getattr(library(None), name, None) if sys.platform == "linux" else None
    if function is None:
        return lambda *_: None
    function.restype, function.argtypes = result, arguments
    return cast("Callable[..., Any]", function)


_begin = _find("gputally_region_begin", None, ctypes.c_char_p)
_end = _find("gputally_region_end", None, ctypes.c_char_p)
_observe = _find("gputally_thread_observe", None)
_read = _find("gputally_read_totals", ctypes.c_int, ctypes.POINTER(_RawTotals))
_lock = _find("gputally_startup_lock", ctypes.c_int, ctypes.c_double, waits=True)
_unlock = _find("gputally_startup_unlock", None)
_waiting = _find("gputally_startup_waiting", None, ctypes.c_int)

# How long a wait for the lock goes without a look at signals such as Ctrl-C, in seconds.
_SLICE = 0.05


def _encode(name: str | bytes) -> bytes:
    if isinstance(name, str):
        try:
            name = name.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            name = cast(str, name).encode(errors="backslashreplace")
    elif not isinstance(name, bytes):
        raise TypeError(f'a region\'s name is str or bytes, as in region("solve"), not {type(name).__name__}')
    return name.replace(b"\0", b"\\0")


def region_begin(name: str | bytes) -> None:
    """Begins the region of that name for the whole process. Regions may nest, overlap and recurse."""
    _begin(_encode(name))


def region_end(name: str | bytes) -> None:
    """Ends one begin of that name, made on any thread."""
    _end(_encode(name))


class region:
    """A region, as a context manager or as a decorator. It is reusable, also on several threads at once."""

    def __init__(self, name: str | bytes) -> None:
        self._name = _encode(name)

    def __enter__(self) -> None:
        _begin(self._name)

    def __exit__(self, *_: object) -> None:
        _end(self._name)

    def __call__(self, function: _Function) -> _Function:
        """Wraps a function. A coroutine function is in the region from its start to its return."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator's body runs after its call has returned; use `with` inside it")

        def call(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        async def wait(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return await function(*arguments, **keywords)

        wrapper = wait if inspect.iscoroutinefunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


class startup_lock:
    """The node's advisory GPU start-up lock, waited for up to `seconds`: 0 tries once, `math.inf` has no limit.

    `with startup_lock(60) as held:` runs its body either way, and `held` says whether the lock was had.
    It belongs to the thread that took it, which may take it again. Its process's death frees it.
    """

    def __init__(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"the time limit is 0 or more seconds, not {seconds!r}")
        self._seconds = float(seconds)

    def acquire(self) -> bool:
        """Whether this thread now holds the lock. Without gputally it is False at once."""
        deadline = time.monotonic() + self._seconds
        _waiting(1)
        try:
            error = _lock(0)
            while error == errno.ETIMEDOUT and (left := deadline - time.monotonic()) > 0:
                error = _lock(min(left, _SLICE))
        except BaseException:
            # A signal's handler may raise just after the lock was won.
            _unlock()
            raise
        finally:
            _waiting(0)
        if error not in (None, 0, errno.ETIMEDOUT, errno.ENOSYS):
            warnings.warn(
                f"gputally cannot use its start-up lock's file: {os.strerror(error)}",
                RuntimeWarning,
                stacklevel=2,
            )
        return bool(error == 0)

    def release(self) -> None:
        """Undoes one `acquire` of this thread's. It does nothing if this thread does not hold the lock."""
        _unlock()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


def thread_observe() -> None:
    """Leaves the calling thread's runtime calls out of the host figures from now on."""
    _observe()


def read_totals() -> Totals | None:
    """The process's host totals, or None if it is not being measured."""
    raw = _RawTotals(size=ctypes.sizeof(_RawTotals))
    if not _read(raw):
        return None
    values: list[Any] = [getattr(raw, name) for name in Totals._fields]
    return Totals._make(None if math.isnan(value) else value for value in values)
