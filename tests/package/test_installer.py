import os
import re
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "a prefix"


@pytest.fixture
def tree(installer, run, prefix):
    result = run(installer, f"--install-path={prefix.name}", "--quiet", cwd=prefix.parent)
    assert result.stdout + result.stderr == ""
    return prefix / "vendors/tilemoe"


def test_the_tree_says_what_it_holds(tree):
    info = dict(line.split("=") for line in (tree / "version.info").read_text().splitlines())
    kernels = {path.stem.removeprefix("libtilemoe_") for path in tree.glob("lib/libtilemoe_*.so")}
    definitions = {path.stem for path in tree.glob("share/tilemoe/defs/*.yaml")}
    assert kernels - {"onnx"} == set(info["platforms"].split(","))
    assert "onnx" in kernels or not (EXAMPLES.parent / "build/deps/onnxruntime").exists()
    assert definitions == set(info["ops"].split(",")) > {"dispatch", "row_norms"}
    assert "tilemoeRowNormsGetWorkspaceSize" in (tree / "include/tilemoe/ops.h").read_text()
    assert "Jesse Beder" in (tree / "share/tilemoe/NOTICE").read_text()


def test_the_mpi_examples_build_against_a_moved_tree(tree, run, tmp_path):
    moved, build = tree.rename(tmp_path / "moved tree"), tmp_path / "build"
    configure = 'source "$0/bin/set_env.bash" && cmake -G Ninja -S "$1" -B "$2"'
    run("bash", "-c", configure, moved, EXAMPLES / "mpi", build, CFLAGS="-Wall -Wextra -Werror")
    run("cmake", "--build", build)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += ["--mca", "btl", "self,vader", "-n"]
    for example, done in ("exchange", r"received [1-9]\d* rows"), ("layer", "ran a prefill .*?"):
        output = run(*mpirun, 3, build / example).stdout
        right = re.findall(rf"rank (\d) of 3 on .*: {done}, 0 values wrong", output)
        assert sorted(right) == ["0", "1", "2"]

        output = run(*mpirun, 4, build / example, "cpu", 2).stdout  # Two nodes of two.
        right = re.findall(r"rank (\d) of 4 .* 0 values wrong, [1-9]\d* bytes to other", output)
        assert sorted(right) == ["0", "1", "2", "3"]


def test_an_upgrade_replaces_our_files_and_keeps_others(installer, tree, run, prefix):
    (tree / "lib/mine.txt").write_text("mine")
    wanted = contents(prefix)
    (tree / "version.info").write_text("version=0.0.1\n")
    (tree / "lib/retired.so").touch()
    with (tree / "share/tilemoe/manifest.sha256").open("a") as manifest:
        manifest.write(f"{0:064}  lib/retired.so\n")
    assert f"Installed in {tree}" in run(installer, f"--install-path={prefix}").stdout
    assert contents(prefix) == wanted


@pytest.mark.parametrize(
    ("tool", "fault", "message"),
    [
        ("cp", '"$real" "$@"; exit 1', "is as it was"),
        ("cp", '"$real" "$@"; : >"$3/version.info"; exit', "the copy is damaged"),
        ("ldd", "echo 'version GLIBC_9 not found'; exit", "cannot load on this system"),
        ("mv", "case $2 in */new) exit 1 ;; esac", "is as it was"),
        ("mv", 'case $3 in */old) "$real" "$@"; kill $PPID; exit ;; esac', "is as it was"),
    ],
    ids=["full disk", "bad copy", "old system", "last step", "interrupted"],
)
def test_a_failed_upgrade_changes_nothing(installer, tree, run, prefix, tool, fault, message):
    (tree / "version.info").write_text("version=0.0.1\n")
    before = contents(prefix)
    faulty = prefix.with_name(tool)
    faulty.write_text(f'#!/bin/sh\nreal={shutil.which(tool)}\n{fault}\nexec "$real" "$@"\n')
    faulty.chmod(0o755)
    path = f"{faulty.parent}:{os.environ['PATH']}"
    result = run(installer, f"--install-path={prefix}", check=False, PATH=path)
    assert result.returncode != 0
    assert message in result.stderr
    assert contents(prefix) == before


def test_a_damaged_archive_is_refused(installer, run, prefix, tmp_path):
    data = bytearray(installer.read_bytes())
    data[-1000] ^= 1
    (tmp_path / "damaged.run").write_bytes(data)
    damaged = ["sh", tmp_path / "damaged.run", f"--install-path={prefix}"]
    result = run(*damaged, check=False, TMPDIR=tmp_path)
    assert result.returncode != 0
    assert "SHA256" in result.stderr
    assert not prefix.exists()


def test_uninstalling_leaves_only_what_is_not_ours(tree, run):
    (tree / "lib/mine.txt").write_text("mine")
    run(tree / "bin/uninstall.sh")
    assert contents(tree) == {tree / "lib": False, tree / "lib/mine.txt": b"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--platform=cpu32"], "unknown option '--platform=cpu32'"), (["--ops-dir"], "needs a value")],
)
def test_a_bad_option_is_named(run, options, message):
    result = run(EXAMPLES.parent / "build.sh", "package", *options, check=False)
    assert result.returncode == 2
    assert message in result.stderr
