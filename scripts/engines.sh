# shellcheck shell=bash
# ./build.sh test-engines [--all] [PYTEST_ARGS]
#
# Each engine is installed without its dependencies, most of which serve GPUs, so that it runs on
# .venv's PyTorch. What it needs on the CPU goes into an environment that is layered over .venv.

ENGINES=$BUILD/engines
releases=(vllm-0.33.0 sglang-1.0.1)
selection=(-m "not slow")
if [[ ${1:-} == --all ]]; then
  shift
  releases=(vllm-0.33.0 vllm-0.36.0 sglang-1.0.1)
  selection=()
fi

need_python pytest transformers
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

cd "$ROOT" || exit
for release in "${releases[@]}"; do
  if [[ ! -d $ENGINES/$release ]]; then
    say "installing $release in $ENGINES"
    rm -rf "$ENGINES/partial"
    "${pip[@]}" --no-deps --target "$ENGINES/partial" "${release/-/==}" >&2
    mv "$ENGINES/partial" "$ENGINES/$release"
  fi
  say "testing in $release"
  # pytest's status 5 means that ARGS chose none of this engine's tests.
  PYTHONPATH=$ENGINES/$release "$python" -m pytest "tests/engines/in_${release%-*}" \
    "${selection[@]}" "$@" || (($? == 5 && $# > 0))
done
