"""SGLang's JSON library has orjson's interface, and vLLM needs that one anyway."""

import sys

import orjson

sys.modules[__name__] = orjson
