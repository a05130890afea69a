# shellcheck shell=bash
# ./build.sh test-engines [--all] [--install-only | PYTEST_ARGS]
#
# Each engine is installed without its dependencies, most of which serve GPUs, so that it runs on
# .venv's PyTorch. What it needs on the CPU goes into an environment that is layered over .venv.

ENGINES=$BUILD/engines
releases=(vllm-0.33.0 sglang-1.0.1)
selection=()
if [[ ${1:-} == --all ]]; then
  shift
  releases=(vllm-0.33.0 vllm-0.36.0 sglang-1.0.1)
  selection=(-m "")
fi

need_python pytest transformers
unset PYTHONDONTWRITEBYTECODE  # Each engine is imported several times.
python=$ENGINES/venv/bin/python
pip=("$python" -m pip install --quiet --no-compile --disable-pip-version-check --no-warn-conflicts)
site_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

if ! cmp --silent "$ROOT/tests/engines/requirements.txt" "$ENGINES/venv/requirements.txt"; then
  say "installing what the engines import in $ENGINES"
  "$VENV/bin/python" -m venv --clear --without-pip "$ENGINES/venv"
  echo "import site; site.addsitedir('$(site_of "$VENV/bin/python")')" >"$(site_of "$python")/base.pth"
  "${pip[@]}" --requirement "$ROOT/tests/engines/requirements.txt" >&2
  # These would bring their own PyTorch.
  "${pip[@]}" --no-deps xgrammar==0.2.8 apache-tvm-ffi==0.1.11 compressed-tensors==0.17.0 torchvision >&2
  cp "$ROOT/tests/engines/requirements.txt" "$ENGINES/venv"
fi

for release in "${releases[@]}"; do
  folder=$ENGINES/$release
  [[ ! -d $folder ]] || continue
  say "installing $release in $ENGINES"
  rm -rf "$folder.partial"
  "${pip[@]}" --no-deps --target "$folder.partial" "${release/-/==}" >&2
  mv "$folder.partial" "$folder"
done
if [[ ${1:-} == --install-only ]]; then exit; fi
build

# test_in RELEASE PYTEST_ARG...
test_in() {
  local folder=$ENGINES/$1
  # pytest's status 5 means that the arguments chose none of this engine's tests.
  PYTHONPATH=$folder "$python" -m pytest "tests/engines/in_${1%-*}" --basetemp="$folder.tmp" \
    "${selection[@]}" "${@:2}" || (($? == 5 && $# > 1))
}

# An engine spends most of its time importing, on one core.
cd "$ROOT" || exit
say "testing in ${releases[*]}, side by side"
declare -A jobs
for release in "${releases[@]}"; do
  test_in "$release" "$@" >"$ENGINES/$release.log" 2>&1 &
  jobs[$release]=$!
done
status=0
for release in "${releases[@]}"; do
  wait "${jobs[$release]}" || status=$?
  say "in $release:"
  cat "$ENGINES/$release.log"
done
exit "$status"
