"""A small call of any op, from its single-op cases, so that tests of all ops need no list."""

import contextlib
import dataclasses
import math
from pathlib import Path

import torch

import tilemoe
from tilemoe import st
from tilemoe.definitions import DEFINITIONS
from tilemoe.st.runner import _BrokenCaseError, _Run

CASES = Path(__file__).parents[2] / "st"
CPU = torch.device("cpu")


def _preference(case):
    """Small ones first, but none so small that PyTorch would take a size for a constant."""
    call = case.calls[0]
    shapes = [desc.shape for desc in call.inputs.values() if desc.shape is not None]
    return min(min(shape) for shape in shapes) < 2, len(case.calls) > 1, sum(map(math.prod, shapes))


@contextlib.contextmanager
def sample(name):
    """Version 1's arguments, in order. A collective gets a group of one rank."""
    op = DEFINITIONS[name]
    released = [a["name"] for a in op.inputs + op.attrs if a["since"] == 1]
    cases = [
        case
        for path in CASES.glob(f"{name}.*")
        for case in st.load(path)
        if case.op is op and not (case.expects_failure or case.equal_nan or case.platforms)
    ]
    for case in sorted(cases, key=_preference):
        alone = dataclasses.replace(case, calls=case.calls[:1])
        with contextlib.ExitStack() as cleanup:
            try:
                run = _Run(alone, CPU, st.Result(alone), cleanup)
                values = dict.fromkeys(op.parameters) | op.defaults | alone.calls[0].attrs
                values |= run.inputs[0]
                groups = [attr["name"] for attr in op.attrs if attr["type"] == "group"]
                values |= {name: run.ranks[0].name for name in groups if run.ranks}
                arguments = tuple(values[parameter] for parameter in released)
                getattr(tilemoe.ops, name)(*arguments)
                if run.ranks:
                    run.ranks.check()
            except (tilemoe.Error, _BrokenCaseError):  # It needs the ranks that were taken away.
                continue
            yield arguments
            return
    raise LookupError(f"{name} needs a case that passes on one rank")


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def bits(tensor):
    return tensor.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def unwritten(name, arguments):
    """For each output, a mask of the elements that the call leaves unspecified."""
    function = getattr(tilemoe.ops, name)
    runs = [as_tuple(function(*arguments)) for _ in range(2)]
    for poison, outputs in enumerate(runs):
        function(
            *arguments,
            out=[t if t is None else bits(t).fill_(poison).view(t.dtype) for t in outputs],
        )
    return [a if a is None else bits(a) != bits(b) for a, b in zip(*runs, strict=True)]
