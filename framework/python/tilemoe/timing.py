"""Timing work on a device, in bursts or under steady load."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

# The GPU spins for about 2 ms before each replay, so that the host's launch is not timed.
_BUSY_CYCLES = 4_000_000

# Works for about so many seconds, and returns one call's microseconds, or None if it has failed.
Turn = Callable[[float], float | None]


def time_us(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The median time of one of the `calls` calls that `work` makes, in microseconds.

    On a GPU, `work` is captured in a graph and its replays are timed with events. It must have run
    before, so that its kernels are loaded. On the CPU it is timed by the clock.
    """
    if device.type == "cpu":
        return statistics.median(_by_clock(work) for _ in range(3)) / calls
    replay = _captured(work)
    times = [_by_events(replay) for _ in range(18)]
    return statistics.median(times[3:]) / calls


def steady(work: Callable[[], object], device: torch.device, calls: int = 1) -> Turn:
    """Turns that repeat `work` with no pause. The arguments are those of `time_us`."""
    once, measure = (work, _by_clock) if device.type == "cpu" else (_captured(work), _by_events)
    once()  # A graph's first replay uploads it.
    once_us = measure(once)

    def turn(seconds: float) -> float:
        nonlocal once_us
        repeats = max(round(seconds * 1e6 / once_us), 1)
        once_us = measure(lambda: [once() for _ in range(repeats)]) / repeats
        return once_us / calls

    return turn


def take_turns(
    contenders: Mapping[str, Turn], rounds: int = 5, seconds: float = 0.1
) -> dict[str, float]:
    """Each contender's median over `rounds` turns, after one more round that heats the card.

    A card throttles under load, so only times taken in the same heat can be compared. A contender
    that fails is left out.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name in list(times):
            if (us := contenders[name](seconds)) is None:
                del times[name]
            else:
                times[name].append(us)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def _captured(work: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def _by_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6


def _by_events(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_BUSY_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
