"""Who computes which layer, for the engine's log."""

import itertools
import logging
import re
from collections import defaultdict


class Declined(Exception):
    """The layer goes back to the engine. The message completes "because"."""


def decline_if(reasons: dict[str, object]) -> None:
    for reason, holds in reasons.items():
        if holds:
            raise Declined(reason)


class Report:
    """Layers that fare alike share a line."""

    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine, self._logger = engine, logger
        self._layers: dict[str, tuple[bool, str]] = {}

    def taken(self, layer: str, how: str) -> None:
        self._layers[layer] = True, how

    def declined(self, layer: str, reason: Declined) -> None:
        self._layers[layer] = False, str(reason)

    def write(self) -> None:
        """Once a model is loaded."""
        alike = defaultdict(list)
        for layer, fate in self._layers.items():
            alike[fate].append(layer)
        self._layers.clear()
        for (taken, words), layers in alike.items():
            if taken:
                self._logger.info("tilemoe computes %s: %s", _abridged(layers), words)
            else:
                line = "tilemoe leaves %s to %s, because %s"
                self._logger.warning(line, _abridged(layers), self._engine, words)
        if not alike:
            line = "tilemoe computes nothing, because the model has none of %s's common MoE layers"
            self._logger.warning(line, self._engine)


def _abridged(names: list[str]) -> str:
    """As in model.layers.{0-2,5}.mlp.experts."""
    numbers, others = defaultdict(list), []
    for name in names:
        if parts := re.fullmatch(r"(\D*)(\d+)(.*)", name):
            numbers[parts[1], parts[3]].append(int(parts[2]))
        else:
            others.append(name)
    runs = [f"{head}{{{_runs(found)}}}{tail}" for (head, tail), found in numbers.items()]
    return ", ".join(runs + others)


def _runs(numbers: list[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in pairs] for _, pairs in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
