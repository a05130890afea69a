"""Which compiler and architectures a build chooses, and what the newer NVIDIA chips get."""

import re
import subprocess
import sys

import pytest
from build_tree import RELEASE, ROOT, built_archs, cmake_setting


@pytest.mark.parametrize(
    ("setting", "cards", "chosen"),
    [
        ("auto", "", "80;90a"),  # Not 120, which this compiler lacks.
        ("auto", "86", "86"),
        ("auto", "86;130", "80;90a"),  # The card that it lacks takes PTX.
        ("89", "86", "89"),
    ],
)
def test_auto_builds_for_the_cards_that_are_present(setting, cards, chosen, tmp_path):
    script = tmp_path / "choose.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        set(TILEMOE_SM90_SOURCE sm90)
        include({ROOT}/cmake/Gpu.cmake)
        function(knows arch result)
          string(REGEX MATCH "^[89].*" known ${{arch}})
          set(${{result}} ${{known}} PARENT_SCOPE)
        endfunction()
        tilemoe_choose_archs(archs "{setting}" "{cards}" "80;90a;120" knows)
        message(STATUS "${{archs}}")
    """)
    assert subprocess.check_output(["cmake", "-P", script], text=True) == f"-- {chosen}\n"


@pytest.mark.parametrize(
    ("platform", "knows", "good", "bad"),
    [
        ("cuda", "tilemoe_nvcc_knows", "80", ["sm_80", "8.0", "75", "990"]),
        ("rocm", "tilemoe_clang_knows", "gfx90a:xnack-", ["942", "gfx908", "gfx1100", "gfx99z"]),
    ],
)
def test_an_architecture_that_cannot_be_built_is_refused(platform, knows, good, bad, tmp_path):
    if not built_archs(platform):
        pytest.skip(f"the kernels for {platform} were not built")
    compiler = "TILEMOE_NVCC" if platform == "cuda" else "TILEMOE_HIP_COMPILER"
    script = tmp_path / "choose.cmake"
    for arch in bad:
        script.write_text(f"""
            cmake_minimum_required(VERSION 3.22)
            set(TILEMOE_SM90_SOURCE sm90)
            set({compiler} {cmake_setting(compiler)})
            include({ROOT}/cmake/Gpu.cmake)
            tilemoe_choose_archs(archs "{good};{arch}" "" "{good}" {knows})
        """)
        result = subprocess.run(["cmake", "-P", script], capture_output=True, text=True)
        assert result.returncode != 0
        assert f"Cannot build for '{arch}'" in result.stderr


def test_the_drivers_cards_are_read(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '9.0\\n12.0\\n9.0\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for node, version in enumerate([0, 90010, 90402, 90500]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"gfx_target_version {version}\n")
    script = f"source scripts/setup.sh; PATH={tmp_path}:$PATH KFD_NODES={tmp_path}; present_cards"
    cards = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True)
    assert cards == "gfx90a,gfx942,gfx950,sm_120,sm_90\n"


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_hoppers_kernels_are_in_a_build_for_hopper_and_in_no_other(platform):
    if not (archs := built_archs(platform)):
        pytest.skip(f"the kernels for {platform} were not built")
    library = (RELEASE / f"lib/libtilemoe_{platform}.so").read_bytes()
    assert b"gemm_portable" in library
    assert (b"gemm_sm90" in library) == ("90a" in archs)


# CI leaves these chips out of its build, so this is what compiles their branches.
def test_blackwell_multiplies_fp8_natively_and_starts_early(tmp_path):
    nvcc = cmake_setting("TILEMOE_NVCC")
    if not built_archs("cuda") or b"sm_120" not in subprocess.check_output([nvcc, "-code-ls"]):
        pytest.skip("NVIDIA's kernels were not built, or nvcc lacks sm_120")
    flags = ["-x", "cu", "-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}"]
    source, ptx = ROOT / "op_kernel/gemm/portable/gemm_portable.hip", tmp_path / "gemm.ptx"
    command = [nvcc, *flags, f"-I{RELEASE}/include", "-arch=sm_120", "-ptx", source, "-o", ptx]
    subprocess.run(command, check=True)
    instructions = set(re.findall(r"^\s*([a-z][\w.]+)", ptx.read_text(), re.M))
    assert "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" in instructions
    assert "cvt.rn.f16x2.e4m3x2" not in instructions
    assert "griddepcontrol.wait" in instructions


def test_rocm_is_found_in_its_wheels(tmp_path):
    clang = tmp_path / "_rocm_sdk_devel/lib/llvm/bin/amdclang++"
    clang.parent.mkdir(parents=True)
    clang.touch(0o755)
    (tmp_path / "rocm_sdk.py").write_text(f"print('{tmp_path}/_rocm_sdk_devel')")
    (tmp_path / "find.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        unset(ENV{{ROCM_PATH}})
        set(Python_EXECUTABLE {sys.executable})
        include({ROOT}/cmake/Rocm.cmake)
        message(STATUS "${{TILEMOE_HIP_COMPILER}}")
    """)
    found = subprocess.check_output(["cmake", "-P", "find.cmake"], cwd=tmp_path, text=True)
    assert found == f"-- {clang}\n"
