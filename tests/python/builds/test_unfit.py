"""What a card or a HIP runtime is told that the build does not fit. Both are mocks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from build_tree import built_archs, cmake_setting

from tilemoe import _native

# Loads libraries in order, and prints why the first AMD device does not open.
OPEN = """
import ctypes, sys
*_, core = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[1:]]
core.tilemoeLastError.restype = ctypes.c_char_p
class Device(ctypes.Structure):
    _fields_ = [("platform", ctypes.c_int32), ("index", ctypes.c_int32)]
assert core.tilemoeGetDeviceInfo(Device(2, 0), ctypes.create_string_buffer(1024))
print(core.tilemoeLastError().decode())
"""


@pytest.fixture(scope="module")
def refusal(tmp_path_factory):
    if not built_archs("rocm"):
        pytest.skip("AMD's kernels were not built")
    folder = tmp_path_factory.mktemp("mock_hip")
    kernels = _native.LIBRARY_DIR / "libtilemoe_rocm.so"
    imports = subprocess.check_output([cmake_setting("CMAKE_OBJDUMP"), "-pT", kernels], text=True)
    linked_to = re.search(r"NEEDED +(libamdhip64\S+)", imports)[1]
    # Whatever else the kernels' library imports succeeds, and does nothing.
    stubs = [
        f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}'
        for name in re.findall(r"\*UND\*.* (_*hip\w+)$", imports, re.M)
    ]
    (folder / "stubs.cpp").write_text("\n".join(stubs))
    sources = [Path(__file__).with_name("mock_hip.cpp"), folder / "stubs.cpp"]
    flags = ["-D__HIP_PLATFORM_AMD__", "-I", cmake_setting("TILEMOE_HIP_INCLUDE_DIR"), "-fPIC"]

    def with_mock(card="", soname=linked_to):
        mock = folder / soname
        if not mock.exists():
            link = ["-shared", f"-Wl,-soname,{soname}", "-o", mock]
            compiler = cmake_setting("CMAKE_CXX_COMPILER")
            subprocess.run([compiler, *flags, *sources, *link], check=True)
        command = [sys.executable, "-c", OPEN, mock, _native.lib._name]
        return subprocess.check_output(command, env=os.environ | {"MOCK_CARD": card}, text=True)

    return with_mock


def test_a_card_without_kernels_is_named_with_the_option_to_rebuild(refusal):
    assert (
        f"A mock card is gfx960, but this build's kernels are for {','.join(built_archs('rocm'))};"
        " rebuild with --rocm-archs gfx960"
    ) in refusal("gfx960")


@pytest.mark.parametrize("card", ["gfx908", "gfx1100"])
def test_a_card_that_no_build_serves_is_not_told_to_rebuild(refusal, card):
    message = refusal(card)
    assert f"is {card}, but tilemoe's kernels need CDNA 2 (gfx90a) or later" in message
    assert "rebuild" not in message


def test_a_second_hip_runtime_is_never_loaded(refusal):
    message = refusal(soname="libamdhip64.so.99")
    assert "this process runs HIP 99.1 from " in message
    assert "rebuild with ROCM_PATH" in message
