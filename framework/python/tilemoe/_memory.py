"""Refuses what cannot fit in memory. Linux grants most requests, and kills the process later."""

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from tilemoe.errors import Error, InvalidArgumentError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A window, or a tensor on the CPU, fails with no exception class of its own.
_FAILED_ALLOCATION = re.compile(
    "(can't|Cannot) allocate memory|out of memory|bad_alloc|size calculation overflowed"
)


class OutOfMemoryError(Error):
    """The sizes that were asked for do not fit."""


def _host_bytes() -> int:
    kib = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    swap = int(kib["SwapFree"]) << 10
    bounds = [(int(kib["MemAvailable"]) << 10) + swap]
    for path in filter(Path.exists, map(Path, _CONTAINER_LIMITS)):
        if (limit := path.read_text().strip()).isdecimal():
            bounds.append(int(limit) + swap)
    if (addressable := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        bounds.append(addressable - mapped)
    return min(bounds)


def require(needed: int, device: torch.device, what: str) -> None:
    """`needed` is the least that `what` can take, so that nothing that would fit is refused."""
    if needed < 1 << 26:  # Not worth the look.
        return
    if device.type == "cpu":
        there = _host_bytes()
    else:  # Asking what is free would make a context.
        there = torch.cuda.get_device_properties(device).total_memory
    if needed > there:
        raise OutOfMemoryError(
            f"out of memory: {what} would take at least {needed / 2**30:,.1f} GiB, "
            f"but {device} has {there / 2**30:,.1f} GiB to give"
        )


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    """Turns a failed allocation of Python's, NumPy's or PyTorch's into an OutOfMemoryError."""
    try:
        yield
    except (OutOfMemoryError, InvalidArgumentError):
        raise
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _FAILED_ALLOCATION.search(str(error)):
            raise
        detail = str(error).partition("\n")[0] or "an allocation failed"
        raise OutOfMemoryError(f"out of memory: {detail}") from None
