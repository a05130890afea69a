import logging
import os
import tempfile
from importlib import metadata

import pytest

_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"VLLM_CACHE_ROOT": _CACHE.name, "TRITON_INTERPRET": "1"}

# Later releases have only the second model runner, whose kernels are Triton's.
if metadata.version("vllm").startswith("0.33."):
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM, finding no driver, would disable Triton.


@pytest.fixture
def log():
    """Our lines in vLLM's log. A filter collects them, since vLLM resets the handlers."""
    logger, lines = logging.getLogger("vllm.tilemoe"), []

    def collect(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(collect)
    yield lines.copy
    logger.removeFilter(collect)
