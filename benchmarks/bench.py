"""What every suite shares: the device, its measured limits, and the form of a result."""

import functools
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tilemoe import devices
from tilemoe.errors import Error
from tilemoe.timing import time_us


@dataclass(frozen=True)
class Row:
    suite: str
    case: str
    device: str
    us: float
    floor_us: float
    peers: dict[str, float] = field(default_factory=dict)
    notes: dict[str, float] = field(default_factory=dict)
    steady: bool = False  # Whether the times and the floor are of steady work, and not of bursts.
    settings: dict[str, str] = field(default_factory=dict)  # Each peer's fastest.


def suite_names() -> list[str]:
    return [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def verify(case: str, correct: bool) -> None:
    """Only right results are timed."""
    if not correct:
        raise Error(f"bench: {case} gave a wrong result")


@dataclass
class Bench:
    device: torch.device
    wanted: re.Pattern[str]
    peers: bool = True
    routing: Path | None = None
    every_key: bool = False
    layer: int | None = None  # Of the routing file.
    named_peers: Sequence[str] = ()  # Of the experts' peers, the only ones to run.

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def device_name(self) -> str:
        return devices.name_of(self.device)

    @functools.cached_property
    def read_gb_per_s(self) -> float:
        """The rate of a reduction over random data far larger than any cache."""
        data = torch.rand((1 << 30) if self.on_gpu else (1 << 26), device=self.device)
        data.sum()
        return data.nbytes / time_us(data.sum, self.device) / 1e3

    def floor_us(self, least_bytes: int) -> float:
        return least_bytes / self.read_gb_per_s / 1e3

    def wants(self, case: str) -> bool:
        return self.wanted.search(case) is not None

    def time_peers(self, peers: Mapping[str, Callable[[], float | None]]) -> dict[str, float]:
        """A peer returns None if it is not installed. One that fails is reported and left out."""
        times = {}
        for name, time in peers.items() if self.peers else ():
            try:
                if (us := time()) is not None:
                    times[name] = us
            except Exception as error:
                print(f"bench: the peer {name} failed: {error}", file=sys.stderr)
        return times

    def run(self, suite: str) -> Iterator[Row]:
        yield from importlib.import_module(f"{__package__}.suites.{suite}").run(self)
