"""DeepEP's events, and the stream on which its normal mode runs.

CPU tensors take the same path, over torch.cpu's streams, which do nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from tilemoe.compat.deep_ep._checks import require

T = TypeVar("T")


def current_device() -> torch.device:
    """For calls that have no tensor. A process that has not touched its GPU has no work there."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_capturing(device: torch.device) -> bool:
    return device.type != "cpu" and torch.cuda.is_current_stream_capturing()


class EventHandle:
    """The work so far on the current stream of `device`, by default the current one."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or current_device()
        self._module: Any = torch.get_device_module(self._device)
        self._event = self._module.Event()
        self._event.record(self._module.current_stream(self._device))

    def current_stream_wait(self) -> None:
        self._event.wait(self._module.current_stream(self._device))


class EventOverlap:
    """The end of a call, if it was asynchronous. A `with` block waits for it on the way out."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], Any] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """The first wait runs the hook, if there is one, and returns its result."""
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None
        hook, self._hook = self._hook, None
        return None if hook is None else hook()

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        require("register_hook_after_wait", self._hook is None, "the event has a hook already")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)


def _gpu_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _gpu_tensors(item)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield value


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)
        where = {} if device.type == "cpu" else {"device": device}
        self.stream = self._module.Stream(priority=-1, **where)  # Peers are waiting for its blocks.

    def run(
        self, work: Callable[[], T], inputs: object, after: EventOverlap | None, asynchronous: bool
    ) -> tuple[T, EventOverlap]:
        """Runs `work` once `after` is reached, or else the caller's stream.

        Its results are allocated here too. On the caller's stream, PyTorch's deterministic mode
        could fill them after they have been written.
        """
        caller = self._module.current_stream(self._device)
        # Leaving the stream would otherwise go back to GPU 0, and start a context there.
        on_device = torch.cuda.device(-1 if self._device.type == "cpu" else self._device)
        with on_device, self._module.stream(self.stream), torch.no_grad():
            if after is not None and after.event is not None:
                after.current_stream_wait()
            else:
                self.stream.wait_stream(caller)
            try:
                results = work()
            except BaseException:
                caller.wait_stream(self.stream)  # What was launched may still read the inputs.
                raise
            event = EventHandle(self._device) if asynchronous else None

        # The allocator knows only the stream that a tensor was made on.
        for tensor in _gpu_tensors(results):
            tensor.record_stream(caller)
        if asynchronous:
            for tensor in _gpu_tensors(inputs):
                tensor.record_stream(self.stream)
        else:
            caller.wait_stream(self.stream)
        return results, EventOverlap(event)
