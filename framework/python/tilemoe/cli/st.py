"""Run single-op test cases, in msopst's JSON format or the same in YAML."""

import argparse
import dataclasses
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tilemoe import devices
from tilemoe._files import FileError, legible, write_text
from tilemoe.cli import add_device_argument, compile_filter, find_op
from tilemoe.errors import InvalidArgumentError

if TYPE_CHECKING:
    from tilemoe.st import Case, Result

_SUFFIXES = (".json", ".yaml", ".yml")
_REPORT, _JUNIT = "st_report.json", "st_report.xml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", type=Path, metavar="CASES", help="case files, or folders of them")
    add("--filter", default="", metavar="REGEX", help="only the cases whose name it matches")
    add("--tiling-key", metavar="KEY", help="force this key, by number or name, or 'all' that fit")
    add("--out", type=Path, default=Path(), metavar="DIR", help=f"for {_REPORT} and {_JUNIT}")
    add("--create", metavar="OP", help="print a draft of cases for this op, and run nothing")
    add_device_argument(parser)


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):  # Path.is_dir raises on a name that is too long.
        return [path]
    found = [f for f in sorted(path.iterdir()) if f.suffix in _SUFFIXES and f.name != _REPORT]
    if not found:
        raise FileError(path, None, "this folder has no .json or .yaml file")
    return found


def _select(args: argparse.Namespace) -> list["Case"]:
    from tilemoe.st import cases

    if not args.cases:
        raise InvalidArgumentError("st needs case files, or --create OP")
    wanted = compile_filter(args.filter)
    files = [file for path in args.cases for file in _files(path)]
    chosen = [case for file in files for case in cases.load(file) if wanted.search(case.name)]
    if not chosen:
        raise InvalidArgumentError(f"no case matches {args.filter!r}")
    if args.tiling_key is None:
        return chosen
    try:
        return [
            dataclasses.replace(case, keys=cases.tiling_keys(case.op, args.tiling_key))
            for case in chosen
        ]
    except ValueError as error:
        raise InvalidArgumentError(f"--tiling-key: {error}") from None


def _outcome(result: "Result") -> str:
    if result.problems:
        lines = [f"FAILED ({result.case.path}, line {result.case.line})", *result.problems]
        return "\n    ".join(lines)
    if result.skipped:
        return f"skipped: {result.skipped}"
    if result.error:
        return f"ok, failed as expected: {result.error}"
    keys = f"key {', '.join(map(str, result.keys))}"
    return f"ok, {keys}" if result.compared else f"ran with {keys}; no golden, so not compared"


def main(args: argparse.Namespace) -> int:
    from tilemoe.st import draft, reports, run

    if args.create:
        if args.cases:
            raise InvalidArgumentError("--create prints its draft, and takes no case files")
        print(draft.draft(find_op(args.create)))
        return 0

    out = args.out.absolute()  # A case's own code may change the working directory.
    cases, device = _select(args), devices.resolve(args.device)
    progress, results = sys.stderr if args.json else sys.stdout, []
    for number, case in enumerate(cases, 1):
        count = f"{number:{len(str(len(cases)))}}/{len(cases)}"
        title = legible(case.name).replace("\n", "\\n")
        print(f"[{count}] {case.op.name} {title} ... ", end="", file=progress, flush=True)
        results.append(run(case, device))
        print(legible(_outcome(results[-1])), file=progress, flush=True)

    name = devices.name_of(device)
    report = reports.st_report(results, shlex.join(["tilemoe", *args.argv]), name)
    write_text(out / _REPORT, json.dumps(report, indent=2) + "\n")
    write_text(out / _JUNIT, reports.junit(results, name))
    counts = "{success count} passed, {failed count} failed, {skipped count} skipped".format(
        **report
    )
    print(legible(f"{counts} on {name}; see {args.out / _REPORT}"), file=progress)
    if args.json:
        print(json.dumps(report, indent=2))
    if any(result.too_large for result in results):
        return 2
    return 1 if report["failed count"] or not report["success count"] else 0
