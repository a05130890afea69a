import json
import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_the_command_works_without_the_checkout(origin, request, run):
    folder = request.getfixturevalue(origin).folder
    sizes = ["--ranks", 2, "--tokens", 64, "--hidden", 64]
    report = json.loads(run(folder / "bin/tilemoe", "run", *sizes, "--json", cwd=folder).stdout)
    assert (report["ok"], report["tokens"]) == (True, 64)

    [notice] = folder.glob("lib/*/site-packages/tilemoe-*.dist-info/licenses/NOTICE")
    assert "Jesse Beder" in notice.read_text()
    metadata = (notice.parents[1] / "METADATA").read_text()
    assert "Requires-Dist: charset-normalizer" in metadata
    assert re.search(r"Requires-Dist: matplotlib; extra == .plot.", metadata)

    entries = (notice.parents[1] / "entry_points.txt").read_text()
    assert "[vllm.general_plugins]\ntilemoe = tilemoe_plugins:vllm" in entries
    assert (notice.parents[2] / "tilemoe_plugins.py").exists()


def test_an_op_from_another_folder_is_like_any_other(from_wheel, run):
    script = """
import pathlib, sys, torch, tilemoe
maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
assert all(sys.prefix in line for line in maps if "libtilemoe" in line or "libyaml-cpp" in line)

device = tilemoe.devices.resolve()
for dtype in torch.float32, torch.bfloat16:
    x = torch.randn(300, 90, device=device).to(dtype)[:, :77]
    wanted = (x.double().square().sum(1) + 0.5).sqrt().float()
    torch.testing.assert_close(tilemoe.ops.row_norms(x, epsilon=0.5), wanted)
assert tilemoe.ops.row_norms(x[:0]).shape == (0,)
assert tilemoe.ops.row_norms(x.to("meta")).shape == (300,)
tilemoe.ops.row_norms(x[:, :0])
"""
    error = run(from_wheel.python, "-c", script, check=False).stderr
    assert error.endswith("row_norms: x has 0 columns, but a norm needs at least 1\n"), error


def test_a_later_dtype_attribute_has_its_default_or_the_value_given(from_wheel, run):
    script = """
import pytest, torch, tilemoe
x, op, wanted = torch.ones(3, 4), torch.ops.tilemoe.row_norms, [2.0] * 3
for call in op, tilemoe.ops.row_norms, torch.compile(tilemoe.ops.row_norms, backend="aot_eager"):
    assert call(x).tolist() == call(x, kind=torch.bfloat16).tolist() == wanted
    with pytest.raises((RuntimeError, tilemoe.InvalidArgumentError), match="kind is float8_e4m3fn"):
        call(x, kind=torch.float8_e4m3fn)
op.out(x, 0.0, -1, norms := torch.empty(3))
assert norms.tolist() == op(x, 0.0, -1, None).tolist() == wanted
assert op(x.to("meta")).shape == (3,)
"""
    run(from_wheel.python, "-c", script)


def test_its_cases_pass(from_wheel, run, tmp_path):
    run(from_wheel.folder / "bin/tilemoe", "st", EXAMPLES / "custom_op/tests/st", cwd=tmp_path)


def test_the_torchrun_example(from_wheel, run):
    torchrun = [from_wheel.python, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = run(*torchrun, *options, EXAMPLES / "torchrun/exchange.py", GLOO_SOCKET_IFNAME="lo")
    right = re.findall(r"rank (\d) on \S+ received \d+ rows, output is right", result.stdout)
    assert sorted(right) == ["0", "1"]
