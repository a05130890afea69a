"""A plugin that writes our calls in each of SGLang's schedulers to $PROBE/RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def _after_forward(*_arguments, **_keywords):
    engines = sys.modules.get("tilemoe.engines")
    file = Path(os.environ["PROBE"], f"{torch.distributed.get_rank()}.json")
    file.write_text(json.dumps(engines.calls if engines else {}))


def install():
    target = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(target, _after_forward, HookType.AFTER)
