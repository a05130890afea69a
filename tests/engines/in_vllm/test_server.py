"""`vllm serve` with the one flag."""

import json
import time

import requests
from checkpoints import CLOSE, PROMPTS, VOCABULARY
from launching import PATIENCE_S, free_port, python
from vllm_on_cpu import SETTINGS


def flags():
    for name, value in SETTINGS.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value)}"


def test_a_request_over_http(checkpoint, tmp_path):
    model, port, log = checkpoint("qwen3_moe"), free_port(), tmp_path / "log"
    command = "-m", "vllm.entrypoints.cli.main", "serve", model.folder, *flags()
    client, deadline = requests.Session(), time.monotonic() + PATIENCE_S
    client.trust_env = False  # No proxy.
    with python(log, *command, "--host=127.0.0.1", f"--port={port}") as server:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.2)
        request = {"prompt": PROMPTS[0], "max_tokens": 1, "temperature": 0}
        request["prompt_logprobs"] = VOCABULARY
        reply = client.post(f"http://127.0.0.1:{port}/v1/completions", json=request, timeout=300)
    assert reply.ok, reply.text
    rows = reply.json()["choices"][0]["prompt_logprobs"][1:]
    table = [[row[str(token)]["logprob"] for token in range(VOCABULARY)] for row in rows]
    model.verify([(PROMPTS[0], table)], CLOSE)
    assert "tilemoe computes model.layers.{0-1}.mlp.experts: 16-bit" in log.read_text()
