"""All the ranks of a group in one process: streams of one GPU, or threads on the CPU twin."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from tilemoe import _native, devices
from tilemoe._window import Window
from tilemoe.errors import InvalidArgumentError, RankTimeoutError
from tilemoe.group import waiting
from tilemoe.group.exchange import Exchange
from tilemoe.group.group import Group
from tilemoe.group.modes import in_callers_modes
from tilemoe.group.settings import Settings

T = TypeVar("T")

# The variable that sets a GPU's number of hardware queues, and its default. Streams that share a
# queue can wait for each other.
QUEUE_SETTINGS = {"cuda": ("CUDA_DEVICE_MAX_CONNECTIONS", 8), "rocm": ("GPU_MAX_HW_QUEUES", 4)}
MAX_QUEUES = 32


def _check_queues(ranks: int) -> None:
    variable, default = QUEUE_SETTINGS[devices.GPU_PLATFORM]
    queues = min(int(os.environ.get(variable, default)), MAX_QUEUES)
    if ranks > queues:
        raise InvalidArgumentError(
            f"group: {ranks} ranks on one GPU need a hardware queue each, but there are {queues}; "
            f"{variable} can raise that to {MAX_QUEUES} if set before the GPU is first used"
        )


def _timed_out(future: "Future[Any]") -> bool:
    return isinstance(future.exception(), RankTimeoutError)


def _load_fill_kernels(device: torch.device) -> None:
    """In deterministic mode PyTorch fills each new tensor, the outputs of ops too."""
    for dtype in _native.DTYPES:
        torch.empty(1, dtype=dtype, device=device)


class LocalGroup:
    """A sequence of `ranks` Groups, for tests and benchmarks. It takes Group's keyword arguments.

    On a GPU, a rank that is waiting holds up anything that needs the whole device idle: freeing
    memory, and the first launch of any PyTorch kernel. Do those outside `each`. And within it,
    synchronise the stream before a `.cpu()`, which keeps other ranks from allocating as it waits.
    """

    def __init__(self, ranks: int, **settings: Any) -> None:
        parsed = Settings(**settings)
        self.device = devices.resolve(parsed.device)
        on_gpu = self.device.type != "cpu"
        if not 1 <= ranks <= _native.MAX_RANKS:
            raise InvalidArgumentError(f"group: ranks is {ranks}, outside 1 to {_native.MAX_RANKS}")
        if on_gpu:
            _check_queues(ranks)

        configs = [
            parsed.to_native(self.device, parsed.name and f"{parsed.name}.{rank}", ranks)
            for rank in range(ranks)
        ]
        pointers = (ctypes.c_void_p * ranks)()
        _native.check(
            _native.lib.tilemoeGroupCreateLocalV2(
                (_native.GroupConfig * ranks)(*configs), parsed.native_options(), ranks, pointers
            )
        )
        windows = [Window(pointer or 0, self.device) for pointer in pointers]
        self._groups = [Group(Exchange(window, parsed)) for window in windows]
        # A thread that chose no GPU would start a context on GPU 0.
        choose = functools.partial(torch.cuda.set_device, self.device) if on_gpu else None
        self._threads = [ThreadPoolExecutor(1, initializer=choose) for _ in range(ranks)]
        self._streams = [torch.cuda.Stream(self.device) for _ in range(ranks) if on_gpu]

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, rank: int) -> Group:
        return self._groups[rank]

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def each(self, work: Callable[[Group], T]) -> list[T]:
        """Runs `work(group)` for all ranks at once, and returns their results in rank order.

        On a GPU each rank has a stream, which forks from the current stream and joins it again.
        This can be captured in a graph. The caller's `no_grad`, `inference_mode`, autocast and
        default device hold in `work`.
        """
        if not self._streams:
            return self._in_threads(work)

        def on_stream(group: Group) -> T:
            with (
                torch.cuda.device(self.device),
                torch.cuda.stream(self._streams[group.rank]),
                # Or one thread would run all ranks' backward passes, and wait in the first.
                torch.autograd.set_multithreading_enabled(False),
            ):
                return work(group)

        if torch.are_deterministic_algorithms_enabled():
            _load_fill_kernels(self.device)
        current = torch.cuda.current_stream(self.device)
        for stream in self._streams:
            stream.wait_stream(current)
        try:
            if torch.cuda.is_current_stream_capturing():
                return [on_stream(group) for group in self]
            return self._in_threads(on_stream)
        finally:
            for stream in self._streams:
                current.wait_stream(stream)

    def _in_threads(self, work: Callable[[Group], T]) -> list[T]:
        if not self._threads:
            raise InvalidArgumentError("group: this LocalGroup is closed")
        run = in_callers_modes(work)
        futures = [thread.submit(run, g) for thread, g in zip(self._threads, self, strict=True)]
        try:
            self._await(futures)
            # A rank that fails before it launches makes the others time out.
            for future in sorted(futures, key=_timed_out):
                future.result()
            return [future.result() for future in futures]
        finally:
            futures = future = None  # type: ignore[assignment]  # Or an error would hold itself.

    def _await(self, futures: "list[Future[T]]") -> None:
        try:
            waiting.until_done(futures)
        except BaseException:  # Ctrl-C reaches this thread alone.
            waiting.abort_until(self._abort, lambda seconds: not wait(futures, seconds).not_done)
            raise

    def _abort(self) -> None:
        for group in self:
            group._abort()

    def check(self) -> None:
        """Waits for the current stream, and raises what any rank has found."""
        if self._streams:
            torch.cuda.current_stream(self.device).synchronize()
        for group in self:
            group.check()

    def close(self) -> None:
        while self._threads:
            self._threads.pop().shutdown(wait=False)
        for group in self:
            group.close()

    def __enter__(self) -> "LocalGroup":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
