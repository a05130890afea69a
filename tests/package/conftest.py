"""Everything here is built from a copy of the source, which is gone before anything is tested."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def _run(*command, check=True, cwd=None, **environment):
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def _checkout(folder):
    """The files that git would commit, as they are now."""
    listed = _run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    yield folder
    shutil.rmtree(folder)


class Environment:
    """A new virtual environment that borrows this one's packages, PyTorch among them.

    A plain path in a .pth file does not bring that folder's own .pth files, so not its tilemoe.
    """

    def __init__(self, folder):
        _run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.python = folder, folder / "bin/python"
        [site] = folder.glob("lib/*/site-packages")
        borrowed = [path for path in sys.path if path.endswith("-packages")]
        (site / "borrowed.pth").write_text("\n".join(borrowed))

    def install(self, *arguments, **environment):
        pip = [self.python, "-m", "pip", "install", "--no-index", "--ignore-installed", "--no-deps"]
        _run(*pip, *arguments, **environment)


def _grow(definition):
    """A second version of the example op, with a kind of later attribute that no op has yet."""
    attr = "  kind: {type: dtype, default: bfloat16, since: 2}\n"
    rule = '  - {that: kind == bfloat16, else: "kind is {kind}"}\n'
    text = definition.read_text().replace("\nrequire:\n", f"{attr}\nrequire:\n{rule}")
    definition.write_text(text)


@pytest.fixture(scope="session")
def run():
    return _run


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """build_out, with the example op from a folder outside the checkout."""
    work = tmp_path_factory.mktemp("packages")
    shutil.copytree(ROOT / "examples/custom_op", work / "my_ops")
    _grow(work / "my_ops/op_host/defs/row_norms.yaml")
    with _checkout(work / "checkout") as source:
        (source / "build").mkdir()
        if (ROOT / "build/deps").exists():
            (source / "build/deps").symlink_to(ROOT / "build/deps")
        (source / ".venv").symlink_to(sys.prefix)
        _run(source / "build.sh", "package", "--ops-dir", "my_ops", cwd=work)
        shutil.move(source / "build_out", work)
    shutil.rmtree(work / "my_ops")
    return work / "build_out"


@pytest.fixture(scope="session")
def installer(packages):
    [found] = packages.glob("*.run")
    return found


@pytest.fixture(scope="session")
def from_wheel(packages, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("from_wheel"))
    environment.install(*packages.glob("*.whl"))
    return environment


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    work = tmp_path_factory.mktemp("from_git")
    environment = Environment(work / "venv")
    # These let ccache know the objects again, in the clone that pip makes under TMPDIR.
    cached = {"TMPDIR": work, "CCACHE_BASEDIR": work, "SKBUILD_BUILD_DIR": "build/package"}
    cached["CMAKE_ARGS"] = f"-DTILEMOE_WERROR={os.environ.get('TILEMOE_WERROR', 'OFF')}"
    if shutil.which("ccache"):
        cached["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    with _checkout(work / "checkout") as source:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            _run(*git, *command)
        url = f"git+file://{source}"
        environment.install("--no-build-isolation", url, TILEMOE_PLATFORMS="cpu32", **cached)
    return environment
