"""The tilemoe command. Each module here is a subcommand, with `add_arguments` and `main`."""

import argparse
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import tilemoe
from tilemoe import _memory, routing
from tilemoe._defaults import plain_torch
from tilemoe._files import legible, suggest
from tilemoe.definitions import DEFINITIONS, Definition
from tilemoe.group.local import MAX_QUEUES, QUEUE_SETTINGS


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda", "rocm"],
        default="auto",
        help="auto takes a GPU if there is one, and otherwise the CPU twin",
    )


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not positive")
    return value


def compile_filter(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise tilemoe.InvalidArgumentError(
            f"--filter {pattern!r} is not a regex: {error}"
        ) from None


def load_routing(path: Path, experts: int | None, layer: int | None) -> routing.Routing:
    """Tells what reading the file left out or assumed."""
    routes = routing.load(path, experts, layer)
    for note in routes.notes:
        print(legible(f"tilemoe: {path}: {note}"), file=sys.stderr)
    return routes


def find_op(name: str) -> Definition:
    """By its name in snake_case or CamelCase."""
    for op in DEFINITIONS.values():
        if op.name.replace("_", "") == name.replace("_", "").lower():
            return op
    raise tilemoe.InvalidArgumentError(f"there is no op {name!r}; {suggest(name, DEFINITIONS)}")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check failed, 2 on an error, and 130 after Ctrl-C."""
    for variable, _ in QUEUE_SETTINGS.values():
        os.environ.setdefault(variable, str(MAX_QUEUES))

    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may lie outside the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")

    parser = argparse.ArgumentParser(prog="tilemoe", description=tilemoe.__doc__)
    parser.add_argument("--version", action="version", version=f"tilemoe {tilemoe.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        command = commands.add_parser(found.name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(main=module.main)

    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0] in commands.choices:  # Options may stand between its other arguments.
        args = commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    else:
        args = parser.parse_args(argv)
    args.argv = argv
    try:
        with plain_torch(), _memory.reporting_failures():
            return int(args.main(args))
    except tilemoe.Error as error:
        print(legible(f"tilemoe: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
