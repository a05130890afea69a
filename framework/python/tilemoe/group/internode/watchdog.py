"""Deadlines for NCCL's transfers, in place of PyTorch's watchdog."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch


@contextlib.contextmanager
def no_watchdog() -> Iterator[None]:
    """For a backend made within. After an error, PyTorch's watchdog would hold up its calls for a
    minute and then end the process. Only this variable turns it off."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


class Watchdog:
    """Aborts NCCL when a transfer is overdue. Its kernel spins until then, and meanwhile the
    caller's thread may be stuck in CUDA: loading a kernel, for one, waits for all that run."""

    def __init__(self, backend: Any, device: torch.device, timeout_s: float) -> None:
        self._backend, self._device, self._timeout_s = backend, device, timeout_s
        self._due: dict[Any, tuple[float, Sequence[int]]] = {}
        self.dismissed = threading.Event()
        self.gave_up_on: Sequence[int] = ()
        threading.Thread(target=self._watch, name="tilemoe-watchdog", daemon=True).start()

    def expect(self, work: Any, nodes: Sequence[int]) -> None:
        self._due[work] = time.monotonic() + self._timeout_s, nodes

    def wait(self, work: Any, deadline: float) -> None:
        """NCCL's own wait with a timeout sleeps for longer than a small transfer takes."""
        while not work.is_completed():
            if time.monotonic() >= deadline:
                raise TimeoutError
            time.sleep(0)
        work.wait()
        # Whoever aborts a transfer, its work ends as if all had arrived.
        if (error := self._backend.get_error().name) != "SUCCESS":
            raise RuntimeError(f"NCCL's state is {error}")
        if self.gave_up_on:
            raise TimeoutError
        self._due.pop(work, None)

    def abort(self) -> None:
        """Unlike a shutdown, this waits for no peer."""
        if not self.dismissed.is_set():
            self.dismissed.set()
            with contextlib.suppress(RuntimeError):
                self._backend.abort()
            self._due.clear()  # A work holds its tensors.

    def _watch(self) -> None:
        if self._device.index is not None:
            torch.cuda.set_device(self._device)  # Or this thread would start a context on GPU 0.
        while not self.dismissed.wait(min(self._timeout_s / 8, 1)):
            for work, (deadline, nodes) in list(self._due.items()):
                if time.monotonic() < deadline:
                    break
                try:
                    self.wait(work, deadline)
                except (RuntimeError, TimeoutError):
                    self.gave_up_on = nodes
                    self.abort()
                    return
