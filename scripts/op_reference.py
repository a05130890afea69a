"""op_reference.py [--check]: writes docs/ops.md from the definitions, or fails if it is stale."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tilemoe.definitions import DEFINITIONS, Definition

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/ops.md"

_OPENING = """\
# Op reference

`./build.sh docs` writes this page from `op_host/defs/`. `tilemoe ops OP` prints the same.

Each op is `tilemoe.ops.<op>` and `torch.ops.tilemoe.<op>` in Python, and a pair of functions in the
[C API](c-api.md). A Python function returns its one output, or a named tuple in which the outputs
that a call lacks are `None`; `out=` gives tensors to fill, and `tiling_key=` forces a variant.
An output of [a later version](c-api.md#versions) is written only if `out=` names it. Tensors are
contiguous unless noted, and a written one shares no memory with another unless it "may be" that
one. [Adding an op](adding-an-op.md) explains the notation."""

_STRIDES = {"contiguous": "", "rows": "rows may be strided", "any": "any strides"}


def _code(text: object) -> str:
    return "" if text is None else f"`{text}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if it has no rows."""
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    head = [" | ".join(header), " | ".join("---" for _ in header)]
    return "\n".join(f"| {line} |" for line in head + lines) if lines else ""


def _since(argument: dict[str, Any]) -> str:
    return f"since version {argument['since']}" if argument["since"] > 1 else ""


def _tensor(tensor: dict[str, Any], is_input: bool) -> list[str]:
    notes = [
        "optional" if tensor["optional"] else "",
        "written" if is_input and tensor["written"] else "",
        f"if `{tensor['when']}`" if tensor["when"] else "",
        _STRIDES[tensor["strides"]],
        "in 16 bits, may be a transposed view" if tensor["transposable"] else "",
        f"may be `{tensor['in_place']}`" if tensor["in_place"] else "",
        _since(tensor),
    ]
    kind = ", ".join(filter(None, [_code(tensor["type"]), *notes]))
    return [_code(tensor["name"]), kind, tensor["doc"]]


def _attr(attr: dict[str, Any]) -> list[str]:
    kind = ", ".join(map(_code, attr["choices"])) or attr["type"]
    kind = ", ".join(filter(None, [kind, _since(attr)]))
    return [_code(attr["name"]), kind, _code(attr["default"]), attr["doc"]]


def _bullets(title: str, items: Sequence[str]) -> str:
    return "\n".join([f"{title}:\n", *(f"- {item}" for item in items)]) if items else ""


def _section(op: Definition) -> Iterator[str]:
    yield f"## {op.name}"
    yield textwrap.fill(f"{op.summary} {op.doc}".strip(), 100, break_on_hyphens=False)
    yield _table(["Input", "Type", "Meaning"], (_tensor(t, True) for t in op.inputs))
    yield _table(["Attribute", "Type", "Default", "Meaning"], map(_attr, op.attrs))
    yield _table(["Output", "Type", "Meaning"], (_tensor(t, False) for t in op.outputs))
    types = [f"`{name}` is one of {', '.join(dtypes)}" for name, dtypes in op.types.items()]
    yield _bullets("Where", types + [f"`{name} = {value}`" for name, value in op.let.items()])
    yield _bullets("It requires", [_code(rule["that"]) for rule in op.require])
    if op.gradient:
        yield f"Its gradient comes from {', '.join(f'[{n}](#{n})' for n in op.gradient_ops)}."
        yield _bullets("That requires", [_code(rule["that"]) for rule in op.gradient["require"]])
    yield _table(
        ["Tiling key", "Name", "Allowed if", "Meaning"],
        ([str(key["key"]), key["name"], _code(key["when"]), key["doc"]] for key in op.keys),
    )


def render() -> str:
    # The library may also hold ops from other folders.
    ops = [DEFINITIONS[name] for name in sorted(p.stem for p in ROOT.glob("op_host/defs/*.yaml"))]
    index = _table(["Op", "Summary"], ([f"[{op.name}](#{op.name})", op.summary] for op in ops))
    blocks = [_OPENING, index, *(block for op in ops for block in _section(op))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def main() -> int:
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(render(), encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != render():
        print("docs/ops.md differs from the op definitions; run ./build.sh docs", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
