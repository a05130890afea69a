# shellcheck shell=bash
# Gets what build.sh needs. Each need_* function returns at once if it is there already.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
BUILD=$ROOT/build
VENV=$ROOT/.venv
JOBS=${JOBS:-$(nproc)}
ROCM_STAND_IN=$BUILD/deps/rocm
ONNX_HEADERS=$BUILD/deps/onnxruntime/include/onnxruntime/core/session
KFD_NODES=/sys/class/kfd/kfd/topology/nodes

# Without root, Debian packages are unpacked here.
UNPACKED=$BUILD/deps/root
MULTIARCH=$(uname -m)-linux-gnu
export PATH=$PATH:$UNPACKED/usr/bin
export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$UNPACKED/usr
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$UNPACKED/usr/lib/$MULTIARCH
export CCACHE_BASEDIR=$ROOT CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_NOHASHDIR=1

say() { echo "build.sh: $*" >&2; }
die() { say "$@"; exit 2; }

# A probe is a header's path, a library's name, or else a command.
present() {
  local prefix prefixes path paths
  case $1 in
    *.h | *.hpp) paths=(include{,/"$MULTIARCH"}/"$1") ;;
    lib*) paths=(lib{,64,/"$MULTIARCH"}/"$1".{a,so}) ;;
    *) command -v "$1" >/dev/null; return ;;
  esac
  IFS=':;' read -ra prefixes <<<"$CMAKE_PREFIX_PATH:/usr:/usr/local"
  for prefix in "${prefixes[@]}"; do
    for path in "${paths[@]}"; do
      [[ -e $prefix/$path ]] && return
    done
  done
  return 1
}

install_packages() {
  command -v apt-get >/dev/null ||
    die "install the equivalents of these Debian packages, or name their prefix in CMAKE_PREFIX_PATH: $*"
  if ((EUID == 0)) && [[ -z ${UNPACK:-} ]]; then
    say "installing $*"
    apt-get update -qq >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=300 \
      --no-install-recommends "$@" >&2
    return
  fi
  say "unpacking $* under $UNPACKED"
  local state=$BUILD/deps/apt archive
  local apt=(apt-get -qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Debug::NoLocking=1)
  mkdir -p "$state/lists/partial" "$state/archives/partial" "$UNPACKED"
  "${apt[@]}" update >&2
  "${apt[@]}" install -y --download-only --no-install-recommends "$@" >&2
  for archive in "$state"/archives/*.deb; do
    dpkg-deb --extract "$archive" "$UNPACKED"
    rm "$archive"
  done
  # g++ looks beside itself for the parts of GCC, some of which the system may already have.
  if [[ -d $UNPACKED/usr/lib/gcc && -d /usr/lib/gcc ]]; then
    cp --recursive --symbolic-link --no-clobber /usr/lib/gcc "$UNPACKED/usr/lib" || true
  fi
  # A link to a library that the system already has points at nothing here.
  find "$UNPACKED" -xtype l -name '*.so' | while read -r link; do
    ln -sf "$(dirname "${link#"$UNPACKED"}")/$(readlink "$link")" "$link"
  done
}

# need_packages PACKAGE=PROBE...
need_packages() {
  local pair missing=()
  for pair in "$@"; do
    present "${pair#*=}" || missing+=("${pair%%=*}")
  done
  if ((${#missing[@]} > 0)); then install_packages "${missing[@]}"; fi
}

LIBRARIES=(libyaml-cpp-dev=yaml-cpp/yaml.h nlohmann-json3-dev=nlohmann/json.hpp
  libboost-context-dev=libboost_context)

need_libraries() { need_packages "${LIBRARIES[@]}"; }

need_build_tools() {
  need_packages "g++=${CXX:-g++}" cmake=cmake ninja-build=ninja "${LIBRARIES[@]}" \
    libgtest-dev=gtest/gtest.h libgmock-dev=gmock/gmock.h
  CXX=${CXX:-$(command -v c++ || command -v g++)}
  export CXX
  # The C library's headers and start files do not work from another folder.
  if [[ $CXX == "$UNPACKED"/* ]] && ! "$CXX" -x c++ - -o /dev/null <<<$'#include <cstdio>\nint main() {}'; then
    die "g++ cannot work here without root; have g++ installed, or name a C++20 compiler in CXX"
  fi
}

# Prints the folder that holds the interpreter's PyTorch, if that is 2.10 or later.
installed_torch() {
  "$1" - <<'PYTHON'
from importlib import metadata
try:
    torch = metadata.distribution("torch")
    if tuple(map(int, torch.version.split(".")[:2])) >= (2, 10):
        print(torch.locate_file(""))
except metadata.PackageNotFoundError:
    pass
PYTHON
}

make_venv() {
  local python=${PYTHON:-python3} site torch
  need_packages "python3=$python"
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || die "$python is older than 3.10"
  say "making $VENV"
  if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv "$VENV"
  else
    local wheels=({,"$UNPACKED"}/usr/share/python-wheels)
    compgen -G "${wheels[0]}/pip-*.whl" >/dev/null || install_packages python3-pip-whl
    "$python" -m venv --without-pip "$VENV"
    local wheel
    wheel=$(find "${wheels[@]}" -name 'pip-*.whl' -print -quit 2>/dev/null || true)
    "$VENV/bin/python" "$wheel/pip" install --quiet "$wheel" >&2
  fi

  site=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$BUILD/site" >"$site/tilemoe.pth"
  torch=$(installed_torch "$python")
  if [[ -n $torch ]]; then
    say "using the PyTorch in $torch"
    echo "import site; site.addsitedir('$torch')" >>"$site/tilemoe.pth"
  fi
  printf '#!/bin/sh\nexec "%s" -m tilemoe "$@"\n' "$VENV/bin/python" >"$VENV/bin/tilemoe"
  chmod +x "$VENV/bin/tilemoe"
}

# need_python [PACKAGE...]. Only .venv is ever written, and nothing that is present is upgraded.
need_python() {
  [[ -x $VENV/bin/tilemoe ]] || make_venv
  local missing
  missing=$("$VENV/bin/python" -c '
import sys
from importlib.util import find_spec
print(*(name for name in sys.argv[1:] if not find_spec(name)))' \
    torch numpy safetensors charset_normalizer huggingface_hub matplotlib yaml "$@")
  [[ -n $missing ]] || return 0

  local requirements
  if [[ $missing == torch* && -e /dev/kfd ]]; then
    say "PyPI's PyTorch cannot use an AMD GPU; to use yours, set PYTHON to one with PyTorch for ROCm"
  fi
  missing=${missing/yaml/PyYAML}
  say "installing $missing in $VENV"
  read -ra requirements <<<"${missing/torch/torch>=2.10}"
  # Few of the modules are ever imported, so each is compiled then, if Python may keep the result.
  [[ -n ${PYTHONDONTWRITEBYTECODE:-} ]] || requirements+=(--no-compile)
  "$VENV/bin/python" -m pip install --quiet "${requirements[@]}" >&2
}

# Prints the architectures of this machine's GPUs, as gfx942,sm_90, or none.
present_cards() {
  local cards
  cards=$({
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sed -En 's/^([0-9]+)\.([0-9])$/sm_\1\2/p' || true
    # The driver writes gfx90a as 90010, and gives a CPU the version 0.
    awk '$1 == "gfx_target_version" && $2 > 0 { printf "gfx%d%x%x\n", $2 / 10000, $2 / 100 % 100, $2 % 100 }' \
      "$KFD_NODES"/*/properties || true
  } 2>/dev/null | sort -u | paste -sd,)
  # A driver that does not say what it drives gets every architecture.
  if [[ -z $cards && (-e /dev/nvidiactl || -e /dev/kfd) ]]; then cards=any; fi
  echo "${cards:-none}"
}

# stub_hip_runtime LIBRARY. conda-forge's needs the rest of ROCm and a newer libstdc++ to load. This
# replaces it by one with the same functions that finds no device, so that the kernels' library loads.
stub_hip_runtime() {
  local soname
  soname=$(objdump -p "$1" | awk '$1 == "SONAME" { print $2 }')
  {
    echo 'const char* hipGetErrorString() { return "this build has only a stand-in for ROCm"; }'
    nm --dynamic --defined-only --without-symbol-versions "$1" |
      awk '$2 == "T" && $3 ~ /^_*hip/ && $3 != "hipGetErrorString" && !seen[$3]++ {
        print "int " $3 "() { return 100; /* hipErrorNoDevice */ }" }'
  } >"${1%/*}/stub.c"
  rm "$1"*
  clang++-22 -x c -shared -fPIC -Wl,-soname,"$soname" "${1%/*}/stub.c" -o "${1%/*}/$soname"
  ln -s "$soname" "$1"
}

# Lays out a stand-in for ROCm, which compiles and links but runs nothing: Debian's clang, the HIP 7
# headers in Triton's wheel, conda-forge's device libraries, and a stub of its runtime.
need_amd_toolchain() {
  need_packages clang-22=clang++-22 lld-22=ld.lld-22 clang-tools-22=clang-offload-bundler-22 \
    llvm-22=llvm-objdump-22
  [[ -f $ROCM_STAND_IN/lib/stub.c ]] && return
  command -v micromamba >/dev/null || die "micromamba is needed to get conda-forge's ROCm packages"
  need_python triton
  local work=$ROCM_STAND_IN.partial triton
  triton=$("$VENV/bin/python" -c 'from importlib.util import find_spec; print(find_spec("triton").origin)')
  rm -rf "$work"
  micromamba create --yes --quiet --no-deps --prefix "$work" --channel conda-forge \
    rocm-device-libs=6.4.3 hip-runtime-amd=6.3.3 >&2
  mkdir -p "$work"/{bin,include,share/hip}
  cp --recursive "${triton%/*}/backends/amd/include/hip" "$work/include"
  # Clang declares device math only if it finds HIP's version here.
  sed -En 's/^#define (HIP_VERSION_(MAJOR|MINOR|PATCH)) /\1=/p' "$work/include/hip/hip_version.h" \
    >"$work/share/hip/version"
  ln -s lib/amdgcn "$work/amdgcn"
  ln -s "$(command -v clang++-22)" "$work/bin/clang++"
  stub_hip_runtime "$work/lib/libamdhip64.so"
  rm -rf "$ROCM_STAND_IN"
  mv "$work" "$ROCM_STAND_IN"
}

# PyPI's ONNX Runtime has no headers. Those of any version from 1.18 on serve them all.
need_onnx_headers() {
  [[ -d $ONNX_HEADERS ]] && return
  command -v micromamba >/dev/null ||
    die "micromamba is needed to get conda-forge's onnxruntime-cpp; or name a prefix with the headers in CMAKE_PREFIX_PATH"
  micromamba create --yes --quiet --no-deps --prefix "$BUILD/deps/onnxruntime" \
    --channel conda-forge 'onnxruntime-cpp>=1.18[build=*cpu*]' >&2
}
