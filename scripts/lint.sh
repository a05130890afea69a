# shellcheck shell=bash
# ./build.sh lint [--fix] [FILE...]. With files, only those C++ files are given to clang-tidy.

need_packages clang-format-19=clang-format-19 clang-tidy-19=clang-tidy-19 clang-tidy-22=clang-tidy-22 \
  openmpi-bin=mpicc libopenmpi-dev=mpi/mpi.h
need_python ruff mypy
cd "$ROOT" || exit

mapfile -t sources < <(find . \( -name '.?*' -o -name build -o -name build_out \) -prune -o \
  -regex '.*\.\(c\|h\|cpp\|cu\|hip\)' -printf '%P\n' | sort)

if [[ ${1:-} == --fix ]]; then
  shift
  clang-format-19 -i "${sources[@]}"
  "$VENV/bin/python" -m ruff check --quiet --fix-only .
  "$VENV/bin/python" -m ruff format --quiet .
  "$VENV/bin/python" scripts/op_reference.py
fi
"$VENV/bin/python" scripts/op_reference.py --check
clang-format-19 --dry-run --Werror "${sources[@]}"
"$VENV/bin/python" -m ruff format --check .
"$VENV/bin/python" -m ruff check .
if (($# > 0)); then sources=("$@"); fi
"$VENV/bin/python" -m mypy &
mypy=$!
status=0
"$VENV/bin/python" scripts/tidy.py "$BUILD/release" "$JOBS" "${sources[@]}" || status=$?
wait "$mypy" || status=$?
exit "$status"
