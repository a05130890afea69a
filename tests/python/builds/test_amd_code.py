"""The disassembly of the AMD kernels that were built, held to the rules of amd_rules.py."""

import shutil
import subprocess
from pathlib import Path

import pytest
from amd_assembly import disassemble
from amd_rules import MFMAS, RULES, mfmas_in, steady_loops
from build_tree import built_archs, cmake_setting

from tilemoe import _native


@pytest.fixture(scope="module")
def clang():
    if not built_archs("rocm"):
        pytest.skip("AMD's kernels were not built")
    return cmake_setting("TILEMOE_HIP_COMPILER")


@pytest.fixture(scope="module")
def objdump(clang):
    return subprocess.check_output([clang, "-print-prog-name=llvm-objdump"], text=True).strip()


@pytest.fixture(scope="module", params=MFMAS)
def arch(request, clang):
    if request.param not in built_archs("rocm"):
        pytest.skip(f"{request.param} was not built")
    return request.param


@pytest.fixture(scope="module")
def code_objects(objdump, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code_objects")
    library = shutil.copy(_native.LIBRARY_DIR / "libtilemoe_rocm.so", folder)
    subprocess.run([objdump, "--offloading", library], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def kernels(objdump, code_objects, arch):
    files = code_objects.glob(f"*{arch}*")
    return [kernel for file in files for kernel in disassemble(objdump, file, arch)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_no_kernel_has(rule, kernels):
    assert {kernel.name: found for kernel in kernels if (found := list(rule(kernel)))} == {}


def test_the_rules_see_the_code_that_they_are_for(kernels, arch):
    assert set().union(*map(mfmas_in, kernels)) == MFMAS[arch]
    for kernel in kernels:
        if mfmas_in(kernel):
            assert any(steady_loops(kernel)), kernel.name
    collectives = [kernel for kernel in kernels if "s_sleep 1" in kernel.code.values()]
    waiting = "notify_dispatch", "dispatch", "combine", "ll_dispatch", "ll_dispatch_by_expert"
    for family in (*waiting, "ll_combine", "moe_layer", "internode"):
        assert any(f"{len(family)}{family}" in kernel.name for kernel in collectives), family
    for kernel in collectives:
        assert any(kernel.first_after("buffer_wbl2", "s_waitcnt")), kernel.name
        assert any("s_sleep 1" in loop.body for loop in kernel.loops), kernel.name


def test_each_rule_finds_the_fault_planted_for_it(clang, objdump, arch, tmp_path):
    source, code_object = Path(__file__).with_name("planted_faults.hip"), tmp_path / "planted"
    flags = ["-O3", "-nogpuinc", "-nogpulib", "--cuda-device-only", "--no-gpu-bundle-output"]
    subprocess.run([clang, f"--offload-arch={arch}", *flags, source, "-o", code_object], check=True)
    broken = {
        kernel.name: [rule.__name__ for rule in RULES if any(rule(kernel))]
        for kernel in disassemble(objdump, code_object, arch)
    }
    assert broken == {"sound": []} | {rule.__name__: [rule.__name__] for rule in RULES}
