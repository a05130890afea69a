"""Keeps PyTorch's data parallelism off the experts of a layer on a group.

It takes parameters of one name for copies of one tensor. DistributedDataParallel would overwrite
each rank's experts with the first rank's, and FSDP would join slices of different ranks' experts.
"""

import re
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.layer.parameters import Parameters

_OF_EXPERTS = re.compile(r"(parametrizations\.)?w[12](_scale|_bias)?(\.|$)")
_CHECKED: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def expert_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """By their names in `model`, the routed experts of its layers on groups. These differ between
    the ranks, and each rank has a copy of all the other parameters."""
    return {name: parameter for name, parameter, _ in _experts_of(model)}


def _experts_of(model: torch.nn.Module) -> Iterable[tuple[str, torch.nn.Parameter, Group]]:
    for path, layer in model.named_modules():
        if isinstance(layer, Parameters) and layer.group is not None:
            for name, parameter in layer.named_parameters():
                if _OF_EXPERTS.match(name):
                    yield f"{path}.{name}".lstrip("."), parameter, layer.group


def check_sharding(name: str, value: Any, group: Group | None) -> None:
    """Of a value that is being assigned to a layer, as `fully_shard` assigns its DTensors."""
    if group is None or not hasattr(value, "placements") or not _OF_EXPERTS.match(name):
        return
    if peers := group._peers.intersection(value.device_mesh.mesh.flatten().tolist()):
        raise InvalidArgumentError(
            f"layer: {name} would be sharded with rank {min(peers)}, which holds other experts; "
            "give fully_shard ignored_params=set(tilemoe.layer.expert_parameters(model).values())"
        )


def check_replication() -> None:
    """Of the DistributedDataParallel whose forward pass is running, if there is one."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None or wrapper in _CHECKED:
        return
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    copied, ignored = set(wrapper._module_parameters), wrapper.parameters_to_ignore
    for name, parameter, group in _experts_of(wrapper.module):
        if not (peers := group._peers.intersection(ranks)):
            continue
        if parameter in copied:
            cause = (
                f"layer: DistributedDataParallel takes {name} for a copy of rank {min(peers)}'s, "
                "which holds other experts; before wrapping, set model."
                "_ddp_params_and_buffers_to_ignore = list(tilemoe.layer.expert_parameters(model))"
            )
            if parameter.requires_grad:
                raise InvalidArgumentError(cause)
            # Frozen experts are sound with init_sync=False, or if they were loaded afterwards.
            warnings.warn(cause, RuntimeWarning, stacklevel=1)
        elif parameter.requires_grad and "." not in name and f".{name}" not in ignored:
            # Its reducer, unlike its constructor, puts a dot before the root module's names.
            raise InvalidArgumentError(
                f"layer: DistributedDataParallel averages the gradient of {name}, though told "
                "to ignore it; wrap a module that holds the layer, and not the layer itself"
            )
    _CHECKED.add(wrapper)


# torch.compile runs it once, while it traces.
check_replication._dynamo_marked_constant = True  # type: ignore[attr-defined]
