"""tidy.py BUILD_DIR JOBS FILE...: runs clang-tidy on each file, with the flags it is built with.

Headers are checked through the files that include them, and kernels as the twin compiles them.
"""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Flags that only GCC, or only a real compilation, has a use for.
_DROPPED = re.compile(
    r"-Winvalid-pch|-include \S+cmake_pch\S+|-Wno-maybe-uninitialized|-Werror|-o \S+|-c \S+"
)


def _parts(build: Path, source: Path) -> list[Path]:
    """The sources of a unity build are checked one by one, which shows that each stands alone."""
    if (build / "unity").resolve() not in source.resolve().parents:
        return [source]
    return [Path(name).absolute() for name in re.findall(r'"(.+)"', source.read_text())]


def _flags(build: Path) -> dict[Path, list[list[str]]]:
    """For each file, its flags: once, or for the GPU backend once for each vendor."""
    flags: dict[Path, list[list[str]]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = shlex.split(_DROPPED.sub("", entry["command"]))[1:]
        for file in _parts(build, Path(entry["file"])):
            if file not in flags or file.name == "gpu_backend.cpp":
                flags.setdefault(file, []).append(command)
    return flags


def _device_header_flags(build: Path, header: Path) -> list[list[str]]:
    """No host compilation includes a GPU vendor's device code, so a header is parsed on its own."""
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.M))
    common = ["-std=c++20", f"-I{Path.cwd()}", "-Wno-pragma-once-outside-header"]
    if header.parent.name == "amd" and (include := cache.get("TILEMOE_HIP_INCLUDE_DIR")):
        root = f"--rocm-path={Path(include).parent}"
        headers = [] if include == "/usr/include" else ["-isystem", include]
        return [["-x", "hip", "--offload-arch=gfx942", "-nogpulib", root, *headers, *common]]
    if header.parent.name == "nvidia" and (include := cache.get("TILEMOE_CUDA_INCLUDE_DIR")):
        cuda = ["-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90", "-nocudainc"]
        cuda += ["-nocudalib", "-Wno-unknown-cuda-version", "-isystem", include]
        return [[*cuda, "-include", "scripts/nvcc_builtins.h", *common]]
    return []


def _example_flags(build: Path, file: Path) -> list[list[str]]:
    """The examples are built against a package, and so are not in the build."""
    if file.suffix == ".c":
        mpi = subprocess.check_output(["mpicc", "--showme:incdirs"], text=True).split()
        return [[*(f"-isystem{path}" for path in mpi), "-Iop_host/include", f"-I{build}/include"]]
    ops, generated = file.parents[1], build / "tidy"
    definitions = ops.glob("op_host/defs/*.yaml")
    subprocess.run([build / "bin/tilemoe_opgen", generated, *definitions], check=True)
    includes = [f"-I{path}" for path in (Path.cwd(), ops, generated)]
    return [["-x", "c++", "-std=c++20", "-DTILEMOE_TWIN_WAVE=32", *includes]]


def _tidy(file: Path, flags: list[str]) -> bool:
    # 22 skips system headers, and so is three times as fast. But it cannot parse ROCm 5's headers,
    # and takes different asm statements for the same.
    version = 19 if file.suffix == ".h" else 22
    command = [f"clang-tidy-{version}", "--quiet", str(file), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build, jobs = Path(sys.argv[1]), int(sys.argv[2])
    known = _flags(build)
    work = []
    for file in (Path(name).absolute() for name in sys.argv[3:]):
        if file.suffix == ".cu":  # Only nvcc can parse it.
            continue
        if file.name != "runtime.h" and file.parent.name in ("amd", "nvidia"):
            variants = _device_header_flags(build, file)
        elif file.suffix == ".h":
            continue
        elif file.parent.name == "fuzz":
            variants = [["-std=c++20", f"-I{Path.cwd()}"]]
        elif (Path.cwd() / "examples") in file.parents:
            variants = _example_flags(build, file)
        else:
            variants = known.get(file, [])
        if not variants:
            print(f"clang-tidy: skipped {file}, which is not part of this build")
        work += [(file, flags) for flags in variants]
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(lambda item: _tidy(*item), work))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
