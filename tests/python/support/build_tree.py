"""What ./build.sh has built in this checkout, and with what."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RELEASE = ROOT / "build/release"


def _value(file, name):
    text = file.read_text() if file.exists() else ""
    found = re.search(rf"^{name}(?::\w+)?=(.*)$", text, re.M)
    return found[1] if found else ""


def cmake_setting(name):
    return _value(RELEASE / "CMakeCache.txt", name)


def built_archs(platform):
    """Of "cuda" or "rocm". There are none if the platform was left out."""
    return re.findall(r"\w+", _value(RELEASE / "version.info", f"{platform}_archs"))
