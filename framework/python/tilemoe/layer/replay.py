"""The routes that a layer gives for a loss or a record, and takes back to replay them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe.errors import InvalidArgumentError
from tilemoe.layer import router
from tilemoe.layer.config import LayerConfig

_OF_CHOOSING = "correction_bias", "bias_on_logits", "num_expert_group", "topk_group", "group_best"


class Routes(NamedTuple):
    """Those of this rank's tokens, flattened. The logits and the weights have gradients."""

    logits: Tensor | None  # float32 [tokens, experts], before any cap. None if weights were given.
    weights: Tensor  # [tokens, top-k]
    ids: Tensor  # [tokens, top-k]; -1 is no expert.
    counts: Tensor  # int32 [experts]: the routes to each.


def routes_of(config: LayerConfig, logits: Tensor | None, named: dict[str, Any]) -> Routes:
    """Of a call of `moe_layer` with these arguments."""
    ids = router.unpadded(named["topk_ids"], named["padding"], named["num_tokens"])
    counts = ops.dispatch_layout(ids, config.choices, 1).tokens_per_expert
    return Routes(logits, named["topk_weights"], ids, counts)


def given_ids(config: LayerConfig, x: Tensor, ids: Tensor) -> Tensor:
    """A record of any width, as `topk_route` takes it."""
    shapes = (*x.shape[:-1], config.topk), (x.shape[:-1].numel(), config.topk)
    integers = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
    if not integers or tuple(ids.shape) not in shapes:
        raise InvalidArgumentError(
            f"layer: routing is a tensor of {ids.dtype} {list(ids.shape)}, "
            f"but must be (weights, ids), or integer ids {list(shapes[0])}"
        )
    if torch.iinfo(ids.dtype).max < config.choices - 1:
        raise InvalidArgumentError(
            f"layer: routing is {ids.dtype}, which cannot name all of {config.choices} experts"
        )
    wide = ids.to(torch.int32 if ids.itemsize < 4 or ids.dtype == torch.int32 else torch.int64)
    return wide.reshape(-1, config.topk)


def choice(usual: dict[str, Any], ids: Tensor) -> dict[str, Any]:
    """The arguments with which `topk_route` weighs these ids, in place of its `usual` choice."""
    kept = {name: value for name, value in usual.items() if name not in _OF_CHOOSING}
    return kept | {"given_ids": ids}
