# shellcheck shell=bash
# ./build.sh package. pip builds the wheel in build/package; the installer takes the same libraries.

need_packages makeself=makeself
need_python scikit_build_core

work=$BUILD/package
archive=$work/archive
rm -rf "$work/CMakeCache.txt" "$archive" "$work/out"

say "building the wheel"
CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "$VENV/bin/python" -m pip wheel "$ROOT" --wheel-dir "$work/out" \
  --quiet --no-deps --no-build-isolation --disable-pip-version-check -Cbuild-dir="$work" \
  "${COMMON_OPTIONS[@]/#-D/-Ccmake.define.}" >&2

say "building the installer"
cmake --install "$work" --component vendor --strip --prefix "$archive/tilemoe" >/dev/null
install "$ROOT/scripts/installer/uninstall.sh" "$archive/tilemoe/bin"
install "$ROOT/scripts/installer/install.sh" "$archive"
(cd "$archive/tilemoe" && find . -xtype f -printf '%P\0' | sort -z | xargs -0 sha256sum) >"$work/manifest"
mv "$work/manifest" "$archive/tilemoe/share/tilemoe/manifest.sha256"

# makeself refuses flags that it does not know, so its header learns ours, and passes on --quiet.
makeself=$(realpath "$(command -v makeself)")
header=$(find "${makeself%/*}"/{,../share/makeself,../libexec} -maxdepth 1 -name makeself-header.sh \
  -print -quit 2>/dev/null || true)
[[ -n $header ]] || die "makeself-header.sh was not found near $makeself"
sed -e '/^ *-h | --help)$/i --install-path=*) export TILEMOE_INSTALL_PATH="\\${1#*=}"; shift ;;' \
  -e '/^ *-q | --quiet)$/a export TILEMOE_INSTALL_QUIET=1' "$header" >"$work/header.sh"
(($(grep -c TILEMOE_INSTALL "$work/header.sh") == 2)) || die "$header is not as makeself 2.4 has it"

version=$(sed -n 's/^version=//p' "$work/version.info")
(cd "$work" && makeself --quiet --tar-quietly --sha256 --nomd5 --nocrc --nox11 --noprogress \
  --keep-umask --header ./header.sh --help-header "$ROOT/scripts/installer/help.txt" \
  archive "out/tilemoe-$version-linux-$(uname -m).run" "tilemoe $version" bash install.sh >/dev/null)

mkdir -p "$ROOT/build_out"
rm -f "$ROOT"/build_out/tilemoe-*.{run,whl}
mv "$work"/out/* "$ROOT/build_out"
printf '%s\n' "$ROOT"/build_out/tilemoe-*.{run,whl}
