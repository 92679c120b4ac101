"""Marks regions of a program for gputally, and reads the program's own totals.

Everything here does nothing in a process that gputally does not measure.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

__all__ = ["Totals", "read_totals", "region", "region_begin", "region_end", "thread_observe"]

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


def _find(name: str, result: type[ctypes.c_int] | None, *arguments: Any) -> Callable[..., Any]:
    # PyDLL keeps the interpreter's lock, so that marking a region never switches threads.
    function = getattr(ctypes.PyDLL(None), name, None) if sys.platform == "linux" else None
    if function is None:
        return lambda *_: None
    function.restype, function.argtypes = result, arguments
    return cast("Callable[..., Any]", function)


_begin = _find("gputally_region_begin", None, ctypes.c_char_p)
_end = _find("gputally_region_end", None, ctypes.c_char_p)
_observe = _find("gputally_thread_observe", None)
_read = _find("gputally_read_totals", ctypes.c_int, ctypes.POINTER(_RawTotals))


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
