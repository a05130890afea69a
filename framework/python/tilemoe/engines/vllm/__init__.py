"""The vLLM plugin: where it hooks in."""

import functools
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import reload
from vllm.v1.outputs import AsyncModelRunnerOutput

from tilemoe.engines import exchange
from tilemoe.engines.hooks import follow
from tilemoe.engines.report import Declined
from tilemoe.engines.vllm.method import REPORT, take_over
from tilemoe.engines.vllm.options import options_of


def start(worker: Any) -> None:
    options_of(worker.vllm_config)
    _hook_layers()
    _hook_reloading()
    follow(worker, "load_model", lambda _: REPORT.write())
    for step in "execute_model", "sample_tokens", "execute_dummy_batch":
        follow(worker, step, _check_step)


def _check_step(output: Any) -> None:
    exchange.check()
    if isinstance(output, AsyncModelRunnerOutput):
        _check_on_arrival(output.__class__)


@functools.cache
def _check_on_arrival(kind: Any) -> None:
    """Outputs of this kind are still on the device. get_output waits for them."""
    follow(kind, "get_output", lambda _: exchange.check())


@functools.cache
def _hook_layers() -> None:
    """On the base classes, since models bring subclasses that a registered layer would miss."""
    stock_method, stock_init = RoutedExperts._get_quant_method, MoERunner.__init__

    def get_quant_method(layer: Any, prefix: str, *arguments: Any) -> Any:
        make = functools.partial(stock_method, layer, prefix, *arguments)
        if options := options_of(config := get_current_vllm_config()):
            try:
                return take_over(layer, make, config, options)
            except Declined as reason:
                REPORT.declined(prefix, reason)
        return make()

    @functools.wraps(stock_init)
    def init(runner: Any, *arguments: Any, **keywords: Any) -> None:
        stock_init(runner, *arguments, **keywords)
        if hasattr(method := runner.routed_experts.quant_method, "adopt_router"):
            method.adopt_router(runner)

    RoutedExperts._get_quant_method, MoERunner.__init__ = get_quant_method, init


@functools.cache
def _hook_reloading() -> None:
    """From 0.36 vLLM loads new weights straight into the old tensors, unless a module refuses. It
    then loads fresh tensors, has them converted, and copies the results to where graphs read."""
    if not hasattr(reload, "direct"):
        return
    stock = reload.direct._module_refusal

    def refusal(model: Any) -> Any:
        for layer in model.modules():
            served = getattr(getattr(layer, "quant_method", None), "served", None)
            if isinstance(layer, RoutedExperts) and served and served.format.replaces(layer):
                return f"{served.format} weights that tilemoe rearranges"
        return stock(model)

    reload.direct._module_refusal = refusal
