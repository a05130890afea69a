"""tilemoe.compat.deep_ep under DeepEP's own name, for programs that cannot be edited."""

from tilemoe.compat import deep_ep as _ours
from tilemoe.compat.deep_ep import *  # noqa: F403

from . import utils as utils

__all__ = [*_ours.__all__, "utils"]
