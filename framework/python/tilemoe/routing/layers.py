"""One layer's part of a recording that holds several."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path

from tilemoe._files import FileError, brief
from tilemoe.routing.recording import Recording

_CHOOSE = "choose one with --layer"


def _listed(held: Collection[int]) -> str:
    is_run = max(held) - min(held) + 1 == len(held)
    return f"{min(held)} to {max(held)}" if is_run else brief(sorted(held))


def pick(path: Path, held: Collection[int], layer: int | None) -> int:
    """A file of one layer gives that one, whichever is asked for."""
    if len(held) == 1:
        return min(held)
    if layer is not None and layer in held:
        return layer
    advice = _CHOOSE if layer is None else f"there is no layer {layer}"
    raise FileError(path, None, f"holds the layers {_listed(held)}; {advice}")


def _of_array(found: Recording, layer: int | None) -> Recording:
    """Of [tokens, layers, top-k], as vLLM captures it."""
    shape, weights = found.ids.shape, found.weights
    if weights is not None and weights.shape != shape:
        cause = f"topk_weights is {list(weights.shape)}, not numbers {list(shape)} like the ids"
        raise FileError(found.path, None, cause)
    layer = pick(found.path, range(shape[1]), layer)
    ids = found.ids[:, layer]
    if shape[2] > 1 and not ids.any() and found.ids.any():
        cause = f"layer {layer} has only zeros, which is how a layer without experts is captured"
        raise FileError(found.path, None, cause)
    weights = None if weights is None else weights[:, layer]
    return dataclasses.replace(found, ids=ids, weights=weights, layer=layer)


def _of_rows(found: Recording, layer: int | None) -> Recording:
    """Of rows that name their layer, as `12` or `model.layers.12.mlp`."""
    assert found.layers is not None
    assert found.lines is not None
    numbers = {name: re.search(r"\d{1,9}", name) for name in dict.fromkeys(found.layers)}
    by_name = {name: int(number[0]) for name, number in numbers.items() if number}
    if len(held := set(by_name.values())) <= 1:  # One layer, which the rows need not repeat.
        return dataclasses.replace(found, layer=min(held, default=found.layer))
    if len(held) == len(found.layers):
        raise FileError(found.path, None, "has a row for each layer, and not for each token")
    if layer is None:
        found.notes.append(f"took the rows of layers {_listed(held)} as one; {_CHOOSE}")
        return found
    if unnumbered := [name for name in numbers if name not in by_name]:
        cause = f"has the layer {brief(unnumbered[0])}, which holds no number"
        raise found.error(found.layers.index(unnumbered[0]), cause)
    layer = pick(found.path, held, layer)
    rows = [row for row, name in enumerate(found.layers) if by_name[name] == layer]
    return dataclasses.replace(
        found,
        ids=found.ids[rows],
        weights=None if found.weights is None else found.weights[rows],
        lines=[found.lines[row] for row in rows],
        layer=layer,
    )


def choose(found: Recording, layer: int | None) -> Recording:
    if found.ids.ndim == 3 and found.ids.shape[1] > 0:
        found = _of_array(found, layer)
    elif found.layers:
        found = _of_rows(found, layer)
    if layer not in (None, found.layer):
        held = "names no layer" if found.layer is None else f"holds only layer {found.layer}"
        found.notes.append(f"{held}, and was taken for layer {layer}")
    return found
