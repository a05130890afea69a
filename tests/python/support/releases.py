"""What a release offers and stores. To record one, run this file with that release's Python:

python tests/python/support/releases.py tests/python/released/v1 INCLUDE_DIR...
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

import torch

import tilemoe

MODULES = ("", ".ops", ".layer", ".onnx", ".st", ".compat.aiter", ".compat.deep_ep")
CONFIG = tilemoe.LayerConfig(
    hidden=16, intermediate=8, num_experts=4, topk=2, shared_intermediate=8
)


def _parameters(function):
    """Each as its name, with = and a plain default, or ? for another. * starts the keywords."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        plain = type(p.default) in (bool, int, float, str, type(None))
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=?"
        variadic = p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        words.append(f"...{p.name}=?" if variadic else p.name + default.replace(" ", "_"))
    return words


def _python():
    for module in (importlib.import_module("tilemoe" + name) for name in MODULES):
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isfunction(value):
                yield f"call {path}", _parameters(value)
            elif inspect.isclass(value) and issubclass(value, tuple):
                yield f"tuple {path}", list(value._fields)
            elif inspect.isclass(value):
                for member, method in inspect.getmembers(value, inspect.isroutine):
                    ours = (getattr(method, "__module__", None) or "").startswith("tilemoe")
                    if ours and (member[0] != "_" or member == "__init__"):
                        yield f"call {path}.{member}", _parameters(method)


def _schemas():
    for name in tilemoe.ops.__all__:
        for overload in ("default", "out"):
            schema = getattr(getattr(torch.ops.tilemoe, name), overload)._schema
            words = [
                f"{a.type}:{a.name}" + (f"={a.default_value!r}" if a.has_default_value() else "")
                for a in schema.arguments
            ]
            yield f"call torch.ops.tilemoe.{name}.{overload}", words
            yield (
                f"tuple torch.ops.tilemoe.{name}.{overload}",
                [str(r.type) for r in schema.returns],
            )


def _c_api(folders):
    text = "\n".join(header.read_text() for f in folders for header in sorted(f.glob("*.h")))
    text = re.sub(r"/\*.*?\*/|^#[^\n]*", " ", text, flags=re.S | re.M)
    for declared, name in re.findall(r"TILEMOE_API ([^;(]*?(\w+)\([^;]*\));", text):
        yield f"c {name}", declared.split()
    for body, name in re.findall(r"typedef (?:struct|union) \{([^}]*)\} (\w+);", text):
        yield f"c {name}", body.split()
    for name, value in re.findall(r"(TILEMOE_\w+) = (\d+)", text):
        yield f"c {name}", [value]


def surface(include_folders):
    return dict([*_python(), *_schemas(), *_c_api(include_folders)])


def keeps(name, then, now):
    """A call may gain optional arguments: last, or among its keywords. Nothing else may change."""
    if now is None or not name.startswith("call "):
        return now == then

    def split(words):
        star = words.index("*") if "*" in words else len(words)
        return words[:star], set(words[star + 1 :])

    (by_position, by_name), (now_by_position, now_by_name) = split(then), split(now)
    added = {*now_by_position[len(by_position) :], *now_by_name}
    return (
        now_by_position[: len(by_position)] == by_position
        and by_name <= added
        and all("=" in word for word in added - by_name)
    )


def stored_group():
    sizes = {"num_experts": 4, "hidden": 16, "max_tokens": 8, "ll_max_tokens": 4}
    return tilemoe.LocalGroup(1, **sizes, name="stored", device="cpu")


class Model(torch.nn.Module):
    """A layer in both exchanges, and then the ops on their own, with an output to fill."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.group = layer, layer.group.name

    def forward(self, x):
        x = self.layer(self.layer(x, 4), 8)
        ids = self.layer.route(x)[1]
        got = tilemoe.ops.dispatch(x, ids, group=self.group, num_experts=4)
        handle = got.token_slots_out, got.rank_counts_out
        return tilemoe.ops.combine(got.recv_x, *handle, group=self.group, out=torch.empty_like(x))


def record(folder, include_folders):
    lines = (f"{name}: {' '.join(words)}" for name, words in surface(include_folders).items())
    (folder / "surface.txt").write_text("".join(line.rstrip() + "\n" for line in lines))

    x = torch.randn(3, 16, generator=torch.manual_seed(0)).half()
    with stored_group() as ranks:
        model = Model(tilemoe.MoELayer.from_seed(CONFIG, 7, ranks[0], dtype=x.dtype)).eval()
        torch.save({"state": model.layer.state_dict(), "x": x, "y": model(x)}, folder / "layer.pt")

        # Neither file may keep the paths of the machine that made it.
        program = torch.export.export(model, (x,)).run_decompositions()
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / "model.pt2")
        exported = torch.onnx.export(model, (x,), verbose=False)
        for node in exported.model.graph:
            node.metadata_props.clear()
        exported.save(folder / "model.onnx")


if __name__ == "__main__":
    record(Path(sys.argv[1]), [Path(folder) for folder in sys.argv[2:]])
