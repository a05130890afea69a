"""How the benchmark in vLLM judges and compares its engines, with stand-ins for them."""

import sys

import pytest
import torch
from tilemoe.benchmarks.in_vllm import __main__ as in_vllm


class Engine:
    """Stock takes 10 us, Marlin 8 and tilemoe 4."""

    fault = None

    def __init__(self, case, name, logs, _environment):
        self.name, self.log = name, logs / f"{case}.{name}.log"
        declined = self.fault == "declined"
        self.log.write_text("" if declined else "tilemoe computes model.layers.{0-3}")

    def ask(self, message):
        self.asked = message

    def answer(self):
        if self.fault == self.name:
            raise in_vllm.FailedError("it died")
        if self.asked is True:
            return {"decode 1": {"stock": 10, "marlin": 8, "tilemoe": 4}[self.name]}
        ours = self.asked.get("additional_config") == {"tilemoe": True}
        return {"a graph": [-9.0 + (ours and self.fault == "wrong")] * 3, "no graph": [-9.0] * 9}

    def stop(self):
        pass


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (None, 0, "decode 1 8.0 4.0 0.500 marlin"),
        ("marlin", 0, "decode 1 10.0 4.0 0.400 stock"),
        ("tilemoe", 1, "there is nothing to compare"),
        ("declined", 1, "the layers are not tilemoe's"),
        ("wrong", 1, "with a graph, results differ from stock's by 1.000"),
    ],
)
def test_only_right_results_are_timed(monkeypatch, capsys, tmp_path, fault, status, words):
    monkeypatch.setattr(Engine, "fault", fault)
    monkeypatch.setattr(in_vllm, "Side", Engine)
    monkeypatch.setattr(in_vllm.checkpoints, "write", lambda *_: None)
    monkeypatch.setattr(in_vllm.devices, "resolve", lambda _: torch.device("cpu"))
    monkeypatch.setattr(sys, "argv", ["", "--cases", "mxfp4", "--logs", str(tmp_path)])
    assert in_vllm.main() == status
    printed = " ".join("".join(capsys.readouterr()).split())
    assert words in printed
    assert ("decode" in printed) == (status == 0)


def test_an_engine_that_dies_is_reported_with_its_last_words(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('no such engine')")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        side = in_vllm.Side("bf16", "stock", tmp_path, {})
    side.ask({})
    with pytest.raises(in_vllm.FailedError, match="ImportError: no such engine"):
        side.answer()
    side.stop()
