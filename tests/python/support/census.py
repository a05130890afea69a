"""Which of transformers' MoE models run on tilemoe. Run this file to write docs/models.md's table.

A model's first and last blocks are compared with themselves in float32, in three ways:

    experts   under experts_implementation="tilemoe"
    routers   then after replace_routers
    layer     as MoELayer.from_pretrained reads them: one as published, one as it is held
"""

import copy
import re
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from small_models import transformers
from tiny_models import inputs, moe_configs, tiny_model

import tilemoe

PAGE = Path(__file__).parents[3] / "docs/models.md"
TOLERANCE = 0.025  # A row's distance from float32, relative to its norm. bfloat16 gives 0.5%.
YES, DECLINED, WARNED = "yes", "declined", "warned"


def first(result):
    return result if isinstance(result, torch.Tensor) else first(result[0])


def widened(value):
    if isinstance(value, dict):
        return {key: widened(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(widened, value))
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


class Call:
    """One call of a module, and what float32 makes of it."""

    def __init__(self, name, module, args, kwargs):
        self.name, self.module, self.args, self.kwargs = name, module, args, kwargs
        self.exact = first(copy.deepcopy(module).float()(*widened(args), **widened(kwargs)))

    def verdict(self, result=None):
        """A near tie may send a token or two elsewhere."""
        y = first(self.module(*self.args, **self.kwargs) if result is None else result)
        y, exact = (t.float().reshape(-1, t.shape[-1]) for t in (y, self.exact))
        errors = (y - exact).norm(dim=1) / exact.norm(dim=1)
        error = errors.nan_to_num(torch.inf).quantile(0.8, interpolation="lower")
        return YES if error <= TOLERANCE else f"WRONG by {error:.1%}"


class Branch(torch.nn.Module):
    """As a block, the router and experts that Gemma 4 keeps on its decoder layer."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.experts = layer.router, layer.experts

    def forward(self, x):
        _, weights, ids = self.router(x)
        return self.experts(x, ids, weights)


class Subject:
    def __init__(self, model_type):
        self.model, seen = tiny_model(model_type), []
        blocks = {n: m for n, m in self.model.named_modules() if "experts" in m._modules}

        def watch(name, block):
            bare = hasattr(block, "self_attn")
            entry, whole = (block.router, Branch(block)) if bare else (block, block)
            return entry.register_forward_pre_hook(
                lambda _, *call: seen.append((name, whole, *call)), with_kwargs=True
            )

        hooks = [watch(name, block) for name, block in blocks.items()]
        self.model(**inputs(self.model))
        for hook in hooks:
            hook.remove()
        self.seen = seen[:1] + seen[1:][-1:]
        self.calls = []

    def _calls(self):
        self.calls = self.calls or [Call(*call) for call in self.seen]
        return self.calls

    def _blocks_with(self, *ops):
        """The blocks must agree, and call one of these ops."""
        spies = {op: mock.Mock(wraps=getattr(tilemoe.ops, op)) for op in ops}
        with mock.patch.multiple(tilemoe.ops, **spies):
            verdicts = [call.verdict() for call in self.calls]
        return verdicts if any(spy.called for spy in spies.values()) else ["IGNORED"]

    def experts(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.model.set_experts_implementation("tilemoe")
        if any("has no effect" in str(warning.message) for warning in caught):
            return [WARNED]
        self.model.set_experts_implementation("eager")
        self._calls()
        self.model.set_experts_implementation("tilemoe")
        return self._blocks_with("fused_experts", "fused_topk_experts")

    def routers(self):
        tilemoe.replace_routers(self.model)
        routers = "topk_softmax", "grouped_topk", "biased_grouped_topk", "topk_route"
        return self._blocks_with(*routers, "fused_topk_experts")

    def layer(self):
        verdicts = []
        for place, name in enumerate([name for name, *_ in self.seen] or ["0"]):
            with tempfile.TemporaryDirectory() as folder:
                self.model.save_pretrained(folder, save_original_format=place == 0)
                number = int(re.search(r"\d+", name)[0])
                layer = tilemoe.MoELayer.from_pretrained(folder, number, device="cpu")
            call = self._calls()[place]
            x = call.args[0] if call.args else call.kwargs["hidden_states"]
            verdicts.append(call.verdict(layer(x, input_ids=call.kwargs.get("input_ids"))))
        return verdicts


def attempt(check):
    try:
        return next((verdict for verdict in check() if verdict != YES), YES)
    except tilemoe.Error:
        return DECLINED
    except Exception as error:
        return f"CRASH: {error!r}"


@torch.no_grad()
def examine(model_type):
    """Nothing, if transformers alone cannot make or run the model."""
    try:
        subject = Subject(model_type)
    except Exception:
        return None
    return tuple(attempt(check) for check in (subject.experts, subject.routers, subject.layer))


def take():
    transformers.logging.disable_progress_bar()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On such small tensors, more would only wait for each other.
    try:
        return {model_type: examine(model_type) for model_type in sorted(moe_configs())}
    finally:
        torch.set_num_threads(threads)


def table(census):
    """Model types with the same three results share a row."""
    rows = {}
    for model_type, results in census.items():
        rows.setdefault(results or ("untested",) * 3, []).append(f"`{model_type}`")
    counts = [sum(results[i] == YES for results in census.values() if results) for i in range(3)]
    lines = [
        f"| `model_type`, of {len(census)} in transformers {transformers.__version__} "
        f"| Backend: {counts[0]} | Routers: {counts[1]} | `MoELayer`: {counts[2]} |",
        "|---|---|---|---|",
    ]
    for results, names in sorted(rows.items(), key=lambda row: (-row[0].count(YES), row[0])):
        lines.append(f"| {', '.join(names)} | {' | '.join(results)} |")
    return "\n".join(lines) + "\n"


def documented():
    return re.search(r"^\| `model_type`, of.*\n(\|.*\n)+", PAGE.read_text(), re.M)[0]


def parsed(text):
    rows = [line.strip("| ").split(" | ") for line in text.splitlines()[2:]]
    return {
        name: tuple(results) for names, *results in rows for name in re.findall(r"`(.+?)`", names)
    }


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().replace(documented(), table(take())))
