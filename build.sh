#!/usr/bin/env bash
# The one entry to tilemoe's source tree. It writes to .venv, build and build_out.
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@"
set -euo pipefail

# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"

usage() {
  cat <<'TEXT'
usage: ./build.sh COMMAND [ARGS]

  run [ARGS]     Set up, build for the devices present, and run `tilemoe run ARGS` on the best.
  test [ARGS]    Run the C++ and Python tests on the CPU twin, and on a GPU if there is one.
                 With ARGS, run only `pytest ARGS`: `-m slow` is the tier that is otherwise left out.
  bench [ARGS]   Run `tilemoe bench ARGS`.
  qualify        On a GPU machine: run every test and benchmark, and keep both in build_out.
  build [OPTS]   Only set up and build. The command is then .venv/bin/tilemoe.
  package [OPTS] Write a self-extracting installer and a wheel to build_out.
  test-package   Package a copy of the source, install it in every way, and run the examples.
  test-engines [--all] [ARGS]
                 Install vLLM and SGLang in build/engines, and test the plugins in them on the twin.
                 With --all, in every release that is supported, and with the slow tests.
                 With --install-only, just install them.
  sanitize       Run the C++ tests on the twin under ASan and UBSan, then TSan.
                 With --build-only, just compile them.
  fuzz [ARGS]    Fuzz the expression parser: a short seeded run, or as libFuzzer's ARGS say.
  lint [--fix]   Run clang-format, clang-tidy, ruff and mypy, and check docs/ops.md.
  docs           Write docs/ops.md from the op definitions, and the chart from its table.
  amd-toolchain  Without ROCm, install enough to compile and link the AMD kernels.
  onnx-headers   Get ONNX Runtime's headers, so that builds include its custom-op library.

options of build and package, each a list with commas. Their variables serve every command:
  --platforms LIST    TILEMOE_PLATFORMS    Of cpu32,cpu64,cuda,rocm. Default: all with a compiler.
  --cuda-archs LIST   TILEMOE_CUDA_ARCHS   Default: those of 80,89,90a,100,120 that nvcc has.
  --rocm-archs LIST   TILEMOE_ROCM_ARCHS   Default: those of gfx90a,gfx942,gfx950 that clang has.
  --ops-dir LIST      TILEMOE_OPS_DIRS     Folders of further ops; see docs/adding-an-op.md.

environment:
  CUDA_HOME, ROCM_PATH   Where the GPU compilers are.
  CMAKE_PREFIX_PATH      Further places to find libraries.
  PYTHON                 The interpreter to use, with its PyTorch if it has 2.10 or later.
  JOBS                   Parallel jobs. Default: one for each core.
  TILEMOE_UNITY          ON compiles each family of ops as one source: sooner from nothing on few
                         cores, slower after an edit.
TEXT
}

# Each option becomes the variable that CMake reads.
read_options() {
  local option variable
  while (($# > 0)); do
    option=${1%%=*}
    case $option in
      --platforms) variable=TILEMOE_PLATFORMS ;;
      --cuda-archs) variable=TILEMOE_CUDA_ARCHS ;;
      --rocm-archs) variable=TILEMOE_ROCM_ARCHS ;;
      --ops-dir) variable=TILEMOE_OPS_DIRS ;;
      -h | --help) usage; exit ;;
      *) die "unknown option '$1'; see ./build.sh --help" ;;
    esac
    if [[ $1 == *=* ]]; then set -- "$option" "${1#*=}" "${@:2}"; fi
    [[ -n ${2:-} ]] || die "$option needs a value"
    export "$variable=$2"
    shift 2
  done
}

# Sets what all builds share, so that they also share what ccache holds.
prepare() {
  need_build_tools
  COMMON_OPTIONS=(-DTILEMOE_WERROR="${TILEMOE_WERROR:-OFF}")
  if command -v ccache >/dev/null; then COMMON_OPTIONS+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  if [[ -d $ROCM_STAND_IN ]]; then COMMON_OPTIONS+=(-DTILEMOE_ROCM_STAND_IN="$ROCM_STAND_IN"); fi
  if [[ -d $ONNX_HEADERS ]]; then COMMON_OPTIONS+=(-DTILEMOE_ONNXRUNTIME_INCLUDE_DIR="$ONNX_HEADERS"); fi
  if [[ -n ${TILEMOE_OPS_DIRS:-} ]]; then
    local folders
    IFS=',;' read -ra folders <<<"$TILEMOE_OPS_DIRS"
    TILEMOE_OPS_DIRS=$(realpath --canonicalize-missing -- "${folders[@]}" | paste -sd,)
  fi
}

# compile DIRECTORY CMAKE_OPTION...
compile() {
  local directory=$BUILD/$1 options=("${COMMON_OPTIONS[@]}" "${@:2}")
  # Configure again when anything that decides what is built has changed.
  local settings="${options[*]}" variable
  for variable in CUDA_HOME ROCM_PATH TILEMOE_{PLATFORMS,CUDA_ARCHS,ROCM_ARCHS,CARDS,OPS_DIRS,UNITY}; do
    settings+=" $variable=${!variable:-}"
  done
  if [[ $(cat "$directory/settings" 2>/dev/null) != "$settings" ]]; then
    rm -f "$directory/CMakeCache.txt" "$directory/settings"
    cmake -S "$ROOT" -B "$directory" -G Ninja --log-level=WARNING "${options[@]}" >&2
    echo "$settings" >"$directory/settings"
  fi
  cmake --build "$directory" --parallel "$JOBS" --target "${TARGETS[@]}" >&2
}

# Builds the package into build/site, where .venv finds it. Further targets may be named.
build() {
  prepare
  need_python
  TARGETS=(all "$@")
  compile release -DTILEMOE_PYTHON=ON -DTILEMOE_TESTS=ON -DPython_EXECUTABLE="$VENV/bin/python"
  rm -rf "$BUILD/site"
  cmake --install "$BUILD/release" --component python --prefix "$BUILD/site" >/dev/null
}

# After this, a build compiles no kernel that this machine cannot launch. A tree that is built for
# every card stays so.
for_this_machine() {
  if [[ -z ${TILEMOE_CUDA_ARCHS:-}${TILEMOE_ROCM_ARCHS:-} ]] &&
    ! grep -qs ' TILEMOE_CARDS= ' "$BUILD/release/settings"; then
    export TILEMOE_CARDS=${TILEMOE_CARDS:-$(present_cards)}
  fi
}

run_tests() {
  need_packages spin=spin
  need_python pytest transformers peft compressed_tensors
  if [[ -d $ONNX_HEADERS ]]; then need_python onnx onnxruntime onnxscript; fi
  if (($# > 0)); then
    build
    exec "$VENV/bin/python" -m pytest "$@"
  fi
  build tests
  ctest --test-dir "$BUILD/release" --output-on-failure --parallel "$JOBS"
  local gpu
  gpu=$("$VENV/bin/python" -c 'from tilemoe import devices; print(devices.platform_of(devices.resolve()))')
  if [[ $gpu != cpu ]]; then TILEMOE_TEST_DEVICE=$gpu "$BUILD/release/bin/tilemoe_tests" --gtest_brief=1; fi
  cd "$ROOT"
  "$VENV/bin/python" -m pytest
}

# Benchmarks check their own results, so they run even after a test has failed.
qualify() {
  local status=0
  build
  mkdir -p "$ROOT/build_out"
  cd "$ROOT/build_out"
  "$VENV/bin/tilemoe" info | tee info.txt
  PYTEST_ADDOPTS="-m ''" "$ROOT/build.sh" test 2>&1 | tee tests.txt || status=$?
  "$VENV/bin/tilemoe" bench 2>&1 | tee bench.txt || status=$?
  return "$status"
}

test_package() {
  prepare
  need_packages git=git makeself=makeself openmpi-bin=mpirun libopenmpi-dev=mpi/mpi.h
  need_python pytest scikit_build_core
  cd "$ROOT"
  "$VENV/bin/python" -m pytest tests/package "$@"
}

fuzz() {
  need_packages clang-19=clang++-19
  local runtime fuzzer=$BUILD/fuzz/expression
  runtime=$(clang++-19 -print-runtime-dir)
  compgen -G "$runtime/libclang_rt.fuzzer*" >/dev/null || install_packages libclang-rt-19-dev
  # Arguments ask for a longer run, which builds on the corpus of earlier ones.
  if (($# == 0)); then
    rm -rf "$fuzzer.corpus"
    set -- -seed=1 -runs=50000 -verbosity=0 -print_final_stats=1
  fi
  mkdir -p "$fuzzer.corpus"
  cd "$ROOT"
  clang++-19 -std=c++20 -O1 -g1 -I. -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    tests/fuzz/expression_fuzzer.cpp op_host/definition/expression.cpp -o "$fuzzer"
  split --lines=1 --filter='tr -d "\n" >"$FILE"' tests/fuzz/expression.seeds "$fuzzer.corpus/seed-"
  setarch --addr-no-randomize "$fuzzer" -max_len=1100 -timeout=5 -artifact_prefix="$fuzzer-" \
    "$@" "$fuzzer.corpus"
}

sanitize() {
  prepare
  TARGETS=(tests)
  compile address -DTILEMOE_TESTS=ON -DTILEMOE_SANITIZE=address -DTILEMOE_PLATFORMS=cpu64
  compile thread -DTILEMOE_TESTS=ON -DTILEMOE_SANITIZE=thread -DTILEMOE_PLATFORMS=cpu32
  if [[ ${1:-} == --build-only ]]; then return; fi
  for kind in address thread; do
    # Older sanitizer runtimes cannot cope with as much address randomisation as new kernels have.
    setarch --addr-no-randomize ctest --test-dir "$BUILD/$kind" --output-on-failure
  done
}

command=${1:-help}
shift || true
case $command in
  run | bench) for_this_machine; build; exec "$VENV/bin/tilemoe" "$command" "$@" ;;
  test) for_this_machine; run_tests "$@" ;;
  qualify) for_this_machine; qualify ;;
  build) read_options "$@"; build ;;
  package) read_options "$@"; prepare; source "$ROOT/scripts/package.sh" ;;
  test-package) test_package "$@" ;;
  test-engines) source "$ROOT/scripts/engines.sh" ;;
  sanitize) sanitize "$@" ;;
  fuzz) fuzz "$@" ;;
  docs) build; for script in op_reference chart; do "$VENV/bin/python" "$ROOT/scripts/$script.py"; done ;;
  lint) build; source "$ROOT/scripts/lint.sh" ;;
  amd-toolchain) need_amd_toolchain ;;
  onnx-headers) need_onnx_headers ;;
  help | -h | --help) usage ;;
  *) usage >&2; die "unknown command '$command'" ;;
esac
