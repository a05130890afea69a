"""All that tiling knows of a device: one that is present, or a model by name."""

from dataclasses import dataclass

from tilemoe import _native, devices
from tilemoe._files import suggest
from tilemoe.errors import InvalidArgumentError


@dataclass(frozen=True)
class Platform:
    name: str
    vendor: str  # One of _native.PLATFORMS.
    arch: int
    cores: int
    wave: int
    max_threads: int  # In a block.
    shared_bytes: int  # For a block.

    def __str__(self) -> str:
        arch = {"cuda": f"sm_{self.arch}, ", "rocm": f"gfx{self.arch:x}, "}.get(self.vendor, "")
        return (
            f"{self.name}: {arch}{self.cores} cores, wave {self.wave}, "
            f"blocks of up to {self.max_threads} threads and {self.shared_bytes} shared bytes"
        )

    def to_native(self) -> _native.DeviceInfo:
        return _native.DeviceInfo(
            b"", self.arch, self.cores, self.wave, self.max_threads, self.shared_bytes
        )


# The LDS of a core, less what a block's vote keeps.
_AMD_SHARED = 64 * 1024 - 16
_GFX950_SHARED = 160 * 1024 - 16

MODELS = {
    platform.name.lower(): platform
    for platform in (
        Platform("A100", "cuda", 80, 108, 32, 1024, 163 * 1024),
        Platform("L40S", "cuda", 89, 142, 32, 1024, 99 * 1024),
        Platform("H100", "cuda", 90, 132, 32, 1024, 227 * 1024),
        Platform("H100-PCIe", "cuda", 90, 114, 32, 1024, 227 * 1024),
        Platform("H200", "cuda", 90, 132, 32, 1024, 227 * 1024),
        Platform("B200", "cuda", 100, 148, 32, 1024, 227 * 1024),
        Platform("RTX-PRO-6000", "cuda", 120, 188, 32, 1024, 99 * 1024),
        Platform("MI210", "rocm", 0x90A, 104, 64, 1024, _AMD_SHARED),
        Platform("MI250X", "rocm", 0x90A, 110, 64, 1024, _AMD_SHARED),  # Each of its two dies.
        Platform("MI300A", "rocm", 0x942, 228, 64, 1024, _AMD_SHARED),
        Platform("MI300X", "rocm", 0x942, 304, 64, 1024, _AMD_SHARED),
        Platform("MI325X", "rocm", 0x942, 304, 64, 1024, _AMD_SHARED),
        Platform("MI350X", "rocm", 0x950, 256, 64, 1024, _GFX950_SHARED),
        Platform("MI355X", "rocm", 0x950, 256, 64, 1024, _GFX950_SHARED),
        Platform("cpu32", "cpu", 0, 4, 32, 128, 227 * 1024),
        Platform("cpu64", "cpu", 0, 4, 64, 128, 64 * 1024),
    )
}


def present(vendor: str, index: int = 0) -> Platform:
    info = devices.info_of(_native.Device(_native.PLATFORMS.index(vendor), index))
    sizes = (info.arch, info.cores, info.wave, info.max_threads, info.shared_bytes)
    return Platform(info.name.decode(), vendor, *sizes)


def find(name: str) -> Platform:
    """A model; or "auto", "cpu", "cuda" or "rocm" for the first such device that is present."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    if name == "auto":
        return present(devices.platform_of(devices.resolve()))
    if name in _native.PLATFORMS:
        return present(name)
    known = [*MODELS, "auto", *_native.PLATFORMS]
    raise InvalidArgumentError(f"there is no platform {name!r}; {suggest(name, known)}")
