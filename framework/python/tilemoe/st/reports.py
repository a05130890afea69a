"""Results as msopst's st_report.json, and as JUnit XML."""

from collections import Counter
from typing import Any
from xml.etree import ElementTree

from tilemoe._files import legible
from tilemoe.st.runner import Result


def _encodable(value: Any) -> Any:
    """JSON can spell half a surrogate pair, but strict readers refuse it."""
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _entry(result: Result) -> dict[str, Any]:
    case = result.case
    failed = result.error is not None or bool(result.problems)
    return {
        "case_name": case.name,
        "status": "skipped" if result.verdict == "skipped" else "failed" if failed else "success",
        "expect": "failed" if case.expects_failure else "success",
        "verdict": result.verdict,
        "trace_detail": {
            "op": case.op.name,
            "file": str(case.path),
            "line": case.line,
            "rank_size": len(case.calls),
            "seed": case.seed,
            "tiling_keys": result.keys,
            "compared": result.compared,
            "error": result.error,
            "problems": result.problems,
            "skipped": result.skipped,
            "seconds": round(result.seconds, 4),
        },
    }


def st_report(results: list[Result], command: str, device: str) -> dict[str, Any]:
    counts = Counter(result.verdict for result in results)
    report = {
        "run_cmd": command,
        "device": device,
        "test case count": len(results),
        "success count": counts["passed"],
        "failed count": counts["failed"],
        "skipped count": counts["skipped"],
        "report_list": [_entry(result) for result in results],
    }
    return dict(_encodable(report))


def junit(results: list[Result], device: str) -> str:
    def add(parent: Any, tag: str, **attributes: Any) -> Any:
        return ElementTree.SubElement(parent, tag, {k: str(v) for k, v in attributes.items()})

    counts, root = Counter(result.verdict for result in results), ElementTree.Element("testsuites")
    suite = add(
        root,
        "testsuite",
        name=f"tilemoe st on {device}",
        tests=len(results),
        failures=counts["failed"],
        errors=0,
        skipped=counts["skipped"],
        time=f"{sum(result.seconds for result in results):.3f}",
    )
    for result in results:
        case = result.case
        where = {"classname": case.op.name, "name": case.name, "file": case.path, "line": case.line}
        element = add(suite, "testcase", **where, time=f"{result.seconds:.3f}")
        if result.problems:
            add(element, "failure", message=result.problems[0]).text = "\n".join(result.problems)
        elif result.skipped:
            add(element, "skipped", message=result.skipped)
    ElementTree.indent(root)
    return legible(ElementTree.tostring(root, "unicode")) + "\n"
