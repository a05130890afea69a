"""Starts SGLang on the CPU, and writes log-probabilities: sglang_client.py RESULT FLAGS..."""

import json
import sys
from pathlib import Path


def main(result, *flags):
    import sglang
    from checkpoints import PROMPTS, VOCABULARY
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    engine = sglang.Engine(server_args=prepare_server_args(list(flags)))
    found = []
    for prompt in PROMPTS:
        reply = engine.generate(
            input_ids=prompt,
            sampling_params={"max_new_tokens": 3, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
            token_ids_logprob=list(range(VOCABULARY)),
        )
        info = reply["meta_info"]
        rows = info["input_token_ids_logprobs"][1:] + info["output_token_ids_logprobs"]
        found.append((prompt + reply["output_ids"], [[entry[0] for entry in row] for row in rows]))
    print("update:", *engine.update_weights_from_disk(engine.server_args.model_path)[:2])
    Path(result).write_text(json.dumps(found))
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
