"""Every op, as a function made from its definition.

    tilemoe.ops.<op>(*inputs, *attributes, out=None, tiling_key=-1)

An op returns its one output, or a named tuple in which those that the call lacks are None. `out`
gives tensors to fill: one, a sequence in order, or a mapping by name; any left out are allocated.
An output that a later version of the op brought is never returned: name it in `out` to have it.
`tiling_key` forces a variant. `help(tilemoe.ops.<op>)` and `tilemoe ops <op>` describe each.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilemoe import _autograd, _graphs
from tilemoe._functions import make_function
from tilemoe.definitions import DEFINITIONS

__all__ = list(DEFINITIONS)

for _op in DEFINITIONS.values():
    globals()[_op.name] = _autograd.FUNCTIONS[_op.name] = make_function(_op)
    _graphs.register(_op)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
