"""Time checked ops beside their floor, plain PyTorch, and any peer that is installed."""

import argparse
import dataclasses
import importlib
import json
import os
from pathlib import Path

import torch

from tilemoe import _memory, devices
from tilemoe.cli import add_device_argument, compile_filter, load_routing
from tilemoe.errors import InvalidArgumentError, UnavailableError
from tilemoe.run import launch

# benchmarks/ in the source tree.
_benchmarks = importlib.import_module("tilemoe.benchmarks")

# In the exchange's suite a recorded token is 2,048 values of 16 bits: sent, received and summed.
_RECORDED_TOKEN_BYTES = 3 * 2 * 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", choices=_benchmarks.suite_names(), help="default: all")
    add("--filter", default="", metavar="REGEX", help="only the cases that it matches")
    peers = parser.add_mutually_exclusive_group().add_argument
    peers("--no-peers", action="store_true", help="time tilemoe and the floor alone, in bursts")
    peers("--peers", metavar="A,B", help=f"the experts' peers, of {', '.join(_benchmarks.PEERS)}")
    add("--routing", type=Path, metavar="FILE", help="also time on recorded routing")
    add("--layer", type=int, metavar="N", help="of a routing file that holds several")
    add("--every-key", action="store_true", help="also time the experts under each tiling key")
    add_device_argument(parser)


def _check_routing(args: argparse.Namespace, device: torch.device) -> None:
    """Before any case is timed, since those on recorded routing come last."""
    routes = load_routing(args.routing, None, args.layer) if args.routing else None
    if args.layer not in (None, routes and routes.layer):
        raise InvalidArgumentError(f"--layer needs a routing file that holds layer {args.layer}")
    if routes and args.suite in (None, "exchange"):
        tokens = len(routes.topk_ids)
        _memory.require(tokens * _RECORDED_TOKEN_BYTES, device, f"{tokens} recorded tokens")


def _named_peers(text: str | None, device: torch.device) -> list[str]:
    names = [] if text is None else text.split(",")
    for name in names:
        if name not in _benchmarks.PEERS:
            known = ", ".join(_benchmarks.PEERS)
            raise InvalidArgumentError(f"--peers names {name!r}, which is none of {known}")
        if reason := _benchmarks.PEERS[name].why_unavailable(device):
            raise UnavailableError(f"the peer {name} is not available: {reason}")
    return names


def main(args: argparse.Namespace) -> int:
    wanted = compile_filter(args.filter)
    device = devices.resolve(args.device)
    if launch.torchrun_ranks():
        if args.suite != "links":
            raise InvalidArgumentError("under torchrun, only the suite links runs")
        if device.type != "cpu":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
    _check_routing(args, device)
    bench = _benchmarks.Bench(
        device,
        wanted,
        peers=not args.no_peers,
        routing=args.routing,
        every_key=args.every_key,
        layer=args.layer,
        named_peers=_named_peers(args.peers, device),
    )
    if not launch.speaks():
        list(bench.run(args.suite))
        return 0
    if not args.json:
        rate = f"reading {bench.read_gb_per_s:.0f} GB/s"
        print(f"{bench.device_name}, {rate}; times in us, of bursts unless marked steady")
        print(f"{'case':44} {'tilemoe':>10} {'floor':>10}  peers")

    rows = []
    for suite in [args.suite] if args.suite else _benchmarks.suite_names():
        for row in bench.run(suite):
            rows.append(dataclasses.asdict(row))
            if not args.json:
                others = [f"{name} {us:.1f}" for name, us in row.peers.items()]
                others += [f"({name} {value})" for name, value in row.notes.items()]
                others += [f"[steady: {', '.join(row.settings.values())}]"] if row.steady else []
                case = f"{row.suite}/{row.case}"
                print(
                    f"{case:44} {row.us:10.1f} {row.floor_us:10.1f}  {' '.join(others)}", flush=True
                )
    if not rows:
        raise InvalidArgumentError(f"no case matches {args.filter!r}")
    if args.json:
        print(json.dumps(rows, indent=2))
    return 0
