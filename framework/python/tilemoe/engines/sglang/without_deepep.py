"""What SGLang expects of DeepEP, in whose place our exchange runs."""

import functools
from typing import Any, NoReturn

from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.moe_runner.base import FusedOpPool
from sglang.srt.runtime_context import get_exec


def waive_kernels() -> None:
    """Beside DeepEP, SGLang refuses to build a layer unless its own kernels could run it."""
    stock_init = DeepEPMoE.__init__

    def marlin(*_: Any) -> NoReturn:
        raise NotImplementedError("tilemoe left this layer to SGLang, whose Marlin lacks DeepEP")

    @functools.wraps(stock_init)
    def init(layer: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            stock_init(layer, *arguments, **keywords)
        except AssertionError as error:  # Its last statement asks for DeepGEMM.
            if not ("requires deep_gemm" in str(error) and hasattr(layer.quant_method, "served")):
                raise

    if FusedOpPool.get_fused_func("deepep", "marlin") is None:
        FusedOpPool.register_fused_func("deepep", "marlin", marlin)
    DeepEPMoE.__init__ = init


def count_loads_at_the_router() -> None:
    """EPLB would take them from DeepEP's dispatches, and so see none."""
    gatherer = expert_distribution._SinglePassGatherer
    if get_exec().moe.expert_distribution_recorder_mode != "per_token":
        gatherer.init_new = staticmethod(expert_distribution._SelectExpertsSinglePassGatherer)
