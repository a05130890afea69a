"""The SGLang plugin: where it hooks in."""

import functools
from typing import Any

from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton import layer as layers
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.model_executor.model_runner import ModelRunner

from tilemoe.engines import exchange
from tilemoe.engines.hooks import follow
from tilemoe.engines.report import Declined
from tilemoe.engines.sglang import without_deepep
from tilemoe.engines.sglang.method import REPORT, take_over


@functools.cache
def start() -> None:
    stock_dispatcher, stock_stream = (
        layers.create_moe_dispatcher,
        SchedulerOutputStreamer.stream_output,
    )

    def create_moe_dispatcher(config: Any, quant_method: Any) -> Any:
        """A layer's last step of construction, when its weights have their shapes."""
        layer = config.layer
        try:
            return take_over(layer)
        except Declined as reason:
            REPORT.declined(layer.layer_name, reason)
            return stock_dispatcher(config, quant_method)

    def stream_output(*arguments: Any, **keywords: Any) -> Any:
        exchange.check()
        return stock_stream(*arguments, **keywords)

    layers.create_moe_dispatcher = create_moe_dispatcher
    SchedulerOutputStreamer.stream_output = stream_output
    follow(Scheduler, "process_batch_result", lambda _: exchange.check())
    follow(ModelRunner, "load_model", lambda _: REPORT.write())
    if utils.get_moe_a2a_backend().is_deepep():
        without_deepep.waive_kernels()
        without_deepep.count_loads_at_the_router()
