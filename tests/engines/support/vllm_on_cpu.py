"""Starts vLLM on the CPU, and asks it for log-probabilities."""

import contextlib

import vllm
from checkpoints import PROMPTS, VOCABULARY
from vllm.distributed import cleanup_dist_env_and_memory

SETTINGS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 192,
    "max_num_batched_tokens": 192,
    "max_num_seqs": 4,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 1 << 24,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "additional_config": {"tilemoe": True},
}
NEW_TOKENS = 4
LAYER_CALLS = 2 * NEW_TOKENS  # For `sequences`, whose prompts fit one step.


@contextlib.contextmanager
def engine(folder, **changes):
    llm = vllm.LLM(str(folder), **(SETTINGS | changes))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def sequences(llm, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    """Each prompt with what follows it, and all log-probabilities from its second token on."""
    asked = vllm.SamplingParams(
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
    )
    found = []
    for result in llm.generate([{"prompt_token_ids": p} for p in prompts], asked, use_tqdm=False):
        [output] = result.outputs
        rows = [*result.prompt_logprobs[1:], *output.logprobs]
        table = [[row[token].logprob for token in range(VOCABULARY)] for row in rows]
        found.append(([*result.prompt_token_ids, *output.token_ids], table))
    return found
