"""The entry points that vLLM and SGLang load in every process, whether or not tilemoe is wanted.

They stand outside the package so that nothing of it is imported until its flag is seen.
"""

import functools
import importlib
import logging
from typing import Any


def vllm() -> None:
    """vllm serve MODEL --additional-config '{"tilemoe": true}'"""
    try:
        base = importlib.import_module("vllm.v1.worker.worker_base").WorkerBase
    except (ImportError, AttributeError) as error:
        logging.getLogger("vllm.tilemoe").warning("tilemoe cannot serve this vLLM: %s", error)
        return
    stock = base.__init__

    @functools.wraps(stock)
    def start(worker: Any, *arguments: Any, **keywords: Any) -> None:
        stock(worker, *arguments, **keywords)
        extras = worker.vllm_config.additional_config
        if isinstance(extras, dict) and extras.get("tilemoe", False) is not False:
            importlib.import_module("tilemoe.engines").start("vllm", worker)

    base.__init__ = start


def sglang() -> None:
    """sglang serve --model-path MODEL --moe-runner-backend tilemoe"""
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    moe = importlib.import_module("sglang.srt.layers.moe.utils")
    stock = moe.resolve_moe_runner_backend

    def resolve(_: Any, backend: Any) -> Any:
        """To the rest of SGLang the flag means "auto", which then serves any layer we decline."""
        return stock("auto" if backend == "tilemoe" else backend)

    def start(*_: Any) -> None:
        if moe.get_exec().moe.moe_runner_backend == "tilemoe":
            importlib.import_module("tilemoe.engines").start("sglang")

    # SGLang only logs a plugin that raises. The flag, which comes last, is then refused as unknown.
    for target, hook, kind in (
        (moe.initialize_moe_config, start, "AFTER"),
        (stock, resolve, "AROUND"),
    ):
        hooks.HookRegistry.register(f"{moe.__name__}.{target.__name__}", hook, hooks.HookType[kind])
    importlib.import_module("sglang.srt.server_args").add_moe_runner_backend_choices(["tilemoe"])
