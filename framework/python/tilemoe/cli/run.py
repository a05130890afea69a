"""Send tokens through a whole layer on several ranks, check each row, and time each stage."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tilemoe import devices
from tilemoe.cli import add_device_argument, load_routing, positive
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group, LocalGroup
from tilemoe.layer import PRESETS, LayerConfig, MoELayer
from tilemoe.layer.checkpoint import Checkpoint
from tilemoe.layer.config import WEIGHT_FORMATS
from tilemoe.layer.sources import source_of
from tilemoe.quantization import PLAIN, Packing
from tilemoe.run import launch, nodes, sizes
from tilemoe.run.exchange import Job, Report
from tilemoe.run.layer import LayerJob

_DEFAULT = LayerConfig(hidden=2048, intermediate=1408, num_experts=64, topk=6, renormalize=True)
_TOKENS = 4096
_TWIN_SIZES = {"hidden": 256, "intermediate": 64}
_TWIN_TOKENS, _TWIN_MODEL_TOKENS = 512, 16

# The low-latency exchange serves this many tokens a rank, and an invariant layer as many as it can.
_FEW_TOKENS = 128
_MOST_SLOTS = 131_072


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    one_of("--model", help="a Hugging Face checkpoint: a folder, or a name on the hub")
    one_of("--preset", choices=list(PRESETS), help="that model's shape, with seeded weights")
    add("--layer", type=int, metavar="N", help="of the model, of the routing file, or of both")
    add(
        "--routing",
        type=Path,
        metavar="FILE",
        help="safetensors, .npy, .npz, CSV, TSV or JSON Lines, in place of the layer's router",
    )
    add("--ranks", type=positive, metavar="R", help="default: 8, or with --nodes torchrun's")
    add("--nodes", type=positive, metavar="N", help="make the ranks processes, on N nodes")
    add("--hidden", type=positive, metavar="H", help="default: 2048; on the twin, 256")
    add("--intermediate", type=positive, metavar="I", help="default: 1408; on the twin, 64")
    add("--experts", type=positive, metavar="E", help="default: the file's, or 64")
    add(
        "--tokens",
        type=positive,
        metavar="T",
        help="over all ranks, without a file; default: 4096; on the twin, fewer",
    )
    add("--topk", type=positive, metavar="K", help="without a file; default: 6")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16")
    add("--quantize", choices=WEIGHT_FORMATS[1:], help="round 16-bit experts to this format")
    add("--group-size", type=positive, metavar="G", help="for --quantize; default: by channel")
    add("--invariant", action="store_true", help="the same bits for any batch and any ranks")
    add("--combine", choices=["pull", "push"], default="pull", help="for the stage of that name")
    add("--blocks", type=positive, help="for each rank's exchange")
    add("--plot", type=Path, metavar="FILE", help="draw loads and traffic, as .png, .svg or .pdf")
    add("--trace", type=Path, metavar="FILE", help="record who waited for whom, for Perfetto")
    add("--seed", type=int, default=0)
    add_device_argument(parser)


def _check(args: argparse.Namespace) -> None:
    if args.routing and (args.tokens or args.topk):
        raise InvalidArgumentError("--tokens and --topk come from the file when --routing is given")
    if args.model and (args.hidden or args.intermediate or args.experts or args.topk):
        raise InvalidArgumentError(
            "--hidden, --intermediate, --experts and --topk come from the model when it is given"
        )
    if args.group_size and not args.quantize:
        raise InvalidArgumentError("--group-size needs --quantize")
    if args.nodes and args.trace:
        raise InvalidArgumentError("--trace covers one node, so it cannot go with --nodes")
    if not -(2**63) <= args.seed < 2**64:
        raise InvalidArgumentError(f"--seed is {args.seed}, which does not fit 64 bits")
    if args.layer is not None and not (args.model or args.routing):
        raise InvalidArgumentError("--layer needs --model or --routing")


def _seeded_config(args: argparse.Namespace, experts: int | None, on_twin: bool) -> LayerConfig:
    config = PRESETS.get(args.preset, _DEFAULT)
    usual = _TWIN_SIZES if on_twin else dataclasses.asdict(config)
    experts = experts or config.num_experts
    width = args.intermediate or usual["intermediate"]
    return dataclasses.replace(
        config,
        hidden=args.hidden or usual["hidden"],
        intermediate=width,
        shared_intermediate=config.shared_intermediate // config.intermediate * width,
        num_experts=experts,
        topk=args.topk or min(config.topk, experts),
    )


def _quantized(make_layer: Callable[[Group], MoELayer], packing: Packing, group: Group) -> MoELayer:
    return make_layer(group).quantized(*packing)


def _print(report: Report) -> None:
    print(
        f"{report.tokens} tokens, hidden {report.hidden} in {report.dtype}, "
        f"top-{report.topk} of {report.experts} experts, {report.ranks} ranks on {report.device}"
    )
    print(f"\n{'rank':>4} {'rows':>8}  load")
    busiest = max(*report.rows_per_rank, 1)
    for rank, rows in enumerate(report.rows_per_rank):
        print(f"{rank:4} {rows:8}  {'#' * round(40 * rows / busiest)}")
    print(f"\n{'stage':16} {'time (us)':>12} {'GB/s':>9}")
    for stage in report.stages:
        print(f"{stage.name:16} {stage.us:12.1f} {stage.gb_per_s:9.2f}")
    if layer := report.layer:
        print(f"{'whole layer':16} {layer.us:12.1f}")
        print(
            f"\n{layer.weights} experts of width {layer.intermediate}, {layer.exchange} exchange"
            f"{', invariant' if layer.invariant else ''}; relative error {layer.error:.1e}"
        )
    if isinstance(report, nodes.NodesReport):
        print(f"\n{report.traffic_table()}")
    print("\nok: every row matches the reference" if report.ok else "\nFAILED")
    for problem in report.problems:
        print(f"  {problem}")


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def main(args: argparse.Namespace) -> int:
    _check(args)
    if args.plot:
        from tilemoe.run import plot  # Matplotlib takes a while to load.

        plot.check_path(args.plot)
    device = devices.resolve(args.device)
    on_twin = device.type == "cpu"

    checkpoint = Checkpoint(source_of(args.model)) if args.model else None
    named = checkpoint.config if checkpoint else PRESETS.get(args.preset)
    if named and named.identity_experts:
        raise InvalidArgumentError("run checks an exchange of all routes, so no identity experts")
    experts = args.experts or (named.num_experts if named else None)
    routes = load_routing(args.routing, experts, args.layer) if args.routing else None
    if routes and not checkpoint and args.layer not in (None, routes.layer):
        raise InvalidArgumentError(
            f"--layer needs --model, or a file that holds layer {args.layer}"
        )
    config = (
        checkpoint.config
        if checkpoint
        else _seeded_config(args, routes.num_experts if routes else experts, on_twin)
    )
    if routes:
        tokens, topk = routes.topk_ids.shape
    else:
        on_this = (_TWIN_MODEL_TOKENS if checkpoint else _TWIN_TOKENS) if on_twin else _TOKENS
        tokens, topk = args.tokens or on_this, config.topk

    # Rows of float32 can be exchanged, but experts multiply in 16 bits.
    narrow = checkpoint.dtype if checkpoint else torch.bfloat16
    dtype = getattr(torch, args.dtype) if args.dtype else narrow
    options = {"invariant": args.invariant, "dtype": narrow if dtype.itemsize > 2 else dtype}

    make_layer: Callable[[Group], MoELayer]
    packing = Packing(args.quantize, args.group_size or 0) if args.quantize else PLAIN
    if checkpoint:
        layer = checkpoint.first_sparse_layer() if args.layer is None else args.layer
        make_layer = functools.partial(MoELayer.from_pretrained, args.model, layer, **options)
        if packing != PLAIN:
            make_layer = functools.partial(_quantized, make_layer, packing)
    else:
        config = config.packed_as(packing)
        make_layer = functools.partial(MoELayer.from_seed, config, args.seed, **options)

    size = args.ranks or (args.nodes and launch.torchrun_ranks()) or 8
    launch.check_ranks(size, args.nodes or 1)
    bound = max(-(-tokens // size), 1)
    sizes.check_limits(config, bound, topk)
    sharing = launch.ranks_on_a_device(size, on_gpu=not on_twin) if args.nodes else size
    sizes.check_memory(
        config,
        tokens,
        topk,
        device,
        weight_bytes=packing.bits / 8 if args.quantize else 0.5 if checkpoint else 2,
        uses_router=routes is None,
        ranks=size,
        ranks_here=sharing,
        processes_here=sharing if args.nodes else 1,
    )
    low_latency = bound * size <= _MOST_SLOTS and (bound <= _FEW_TOKENS or args.invariant)
    settings: dict[str, Any] = {
        "num_experts": config.num_experts,
        "hidden": config.hidden,
        "max_tokens": bound,
        "ll_max_tokens": bound if low_latency else None,
        "ll_combine_rows": size * bound * topk if low_latency else None,
        "dtype": dtype,
        "blocks": args.blocks,
        "device": device,
    }
    push = args.combine == "push"
    report: Report
    if args.nodes:
        given = args.nodes, settings, make_layer, routes or tokens, args.seed, push
        report = launch.run(functools.partial(nodes.run, *given), args.nodes, size, not on_twin)
        if not launch.speaks():
            return 0 if report.ok else 1
    else:
        # A group reads the variable when it is made.
        tracing = {"TILEMOE_TRACE": str(args.trace)} if args.trace else {}
        with _environment(tracing), LocalGroup(size, **settings) as ranks:
            layers = [make_layer(group) for group in ranks]
            whole = LayerJob(ranks, layers, routes or tokens, args.seed)
            report = Job(ranks, whole.routing, seed=args.seed, push=push).run()
            report.layer, problems = whole.run()
            for group in ranks:
                group._window.save_trace()
        report.problems += problems
        report.ok = not report.problems

    if args.json:
        skipped = {"skipped_records": routes.skipped_records if routes else 0}
        print(json.dumps(dataclasses.asdict(report) | skipped))
    else:
        _print(report)
    if args.plot:
        plot.draw(report, args.plot)
    return 0 if report.ok else 1
