"""Show how a call is cut: its key, blocks, workspace and tiling struct. It needs no device."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from tilemoe import platforms
from tilemoe.cli import find_op
from tilemoe.errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP")
    add(
        "words",
        nargs="*",
        metavar="NAME=VALUE",
        help="sizes, types and attributes as `tilemoe ops OP` names them (T=4096 Row=float16), or "
        "whole tensors (x=int8[128,7168]); an optional input's bare name adds it, and NAME=none "
        "omits it; a collective also takes rank, rank_size (default: 8) and max_tokens, "
        "any of which gives moe_layer a group",
    )
    models = ", ".join(platform.name for platform in platforms.MODELS.values())
    add("--platform", default="auto", help=f"{models}; or auto, cpu, cuda or rocm if present")
    add("--cores", type=int, metavar="N", help="in place of the platform's")
    add("--tiling-key", metavar="KEY", help="force this key, by number or name")
    parser.epilog = (
        "example: tilemoe tiling dispatch T=4096 H=7168 K=8 num_experts=256 --platform MI300X"
    )


def _lines(fields: dict[str, Any], indent: str) -> Iterator[str]:
    """A struct of a few numbers takes one line."""
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        if not isinstance(value, dict):
            text = value if isinstance(value, str) else json.dumps(value)
            yield f"{indent}{name:{width}}  {text}"
        elif len(value) <= 3 and not any(isinstance(v, dict | list) for v in value.values()):
            yield f"{indent}{name:{width}}  {', '.join(f'{k} {v}' for k, v in value.items())}"
        else:
            yield f"{indent}{name}"
            yield from _lines(value, indent + "  ")


def _print(plan: dict[str, Any], platform: platforms.Platform) -> None:
    print(f"{plan['op']} on {platform}\n")
    print(f"key        {plan['key']} ({plan['key_name']})")
    for launch in plan["launches"]:
        text = "stage {stage}: {blocks} blocks of {threads} threads, {shared_bytes} shared bytes"
        origin = f"{launch['op']} key {launch['key']}, " if "op" in launch else ""
        again = f", {launch['rounds']} times" if launch.get("rounds", 1) > 1 else ""
        print(f"launch     {origin}{text.format(**launch)}{again}")
    if plan["rounds"] > 1:
        print(f"rounds     {plan['rounds']}")
    print(f"workspace  {plan['workspace_bytes']} bytes")
    if "window_bytes" in plan:
        print(f"window     {plan['window_bytes']} bytes")
    for section in ("inputs", "attrs", "outputs", "group", "tiling"):
        if plan.get(section):
            print(f"\n{section}", *_lines(plan[section], "  "), sep="\n")
    shown = plan["tiling"]
    for number, launch in enumerate(plan["launches"], 1):
        if launch["tiling"] != shown:
            shown = launch["tiling"]
            print(f"\ntiling from launch {number}", *_lines(shown, "  "), sep="\n")


def main(args: argparse.Namespace) -> int:
    from tilemoe._call_spec import CallSpec

    op, platform = find_op(args.op), platforms.find(args.platform)
    if args.cores is not None:
        if not 1 <= args.cores < 2**31:
            raise InvalidArgumentError(f"--cores is {args.cores}, not a possible count")
        platform = dataclasses.replace(platform, cores=args.cores)
    names = {key["key"]: key["name"] for key in op.keys}
    forced = [key for key, name in names.items() if args.tiling_key in (str(key), name)]
    if args.tiling_key is not None and not forced:
        known = ", ".join(f"{key} ({name})" for key, name in names.items())
        raise InvalidArgumentError(f"{op.name} has no tiling key {args.tiling_key}, only {known}")

    plan = CallSpec(op, args.words).plan(platform, *forced)
    plan = {
        "op": op.name,
        "platform": dataclasses.asdict(platform),
        "key": plan["key"],
        "key_name": names[plan["key"]],
        "blocks": max((launch["blocks"] for launch in plan["launches"]), default=0),
    } | plan
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        _print(plan, platform)
    return 0
