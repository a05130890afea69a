"""Show versions, the devices that were found, and why a platform is missing."""

import argparse
import ctypes
import dataclasses
import itertools
import json
import os
import sys
from typing import Any

import torch

import tilemoe
from tilemoe import _native, devices, platforms
from tilemoe.definitions import DEFINITIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _survey(vendor: str) -> tuple[list[platforms.Platform], str | None]:
    """The devices that the library sees, and why Python cannot use them."""
    count = ctypes.c_int32()
    _native.lib.tilemoeGetDeviceCount(_native.PLATFORMS.index(vendor), ctypes.byref(count))
    try:
        found = [platforms.present(vendor, index) for index in range(count.value)]
    except tilemoe.Error as error:  # Such as a GPU that no kernel was built for.
        return [], str(error)
    return found, devices.why_unavailable(vendor)


def _links(vendor: str, devices_found: int) -> list[dict[str, Any]]:
    """From each device to each other."""
    links = []
    for source, peer in itertools.permutations(range(devices_found), 2):
        link, device = _native.PeerInfo(), _native.Device(_native.PLATFORMS.index(vendor), source)
        _native.check(_native.lib.tilemoeGetPeerInfo(device, peer, ctypes.byref(link)))
        abilities = {"peer_access": link.access, "native_atomics": link.native_atomics}
        links.append({"device": source, "peer": peer} | abilities)
    return links


def _describe_links(links: list[dict[str, Any]], device: int) -> str:
    def peers(ability: str) -> str:
        able = [str(link["peer"]) for link in links if link["device"] == device and link[ability]]
        return ", ".join(able) or "none"

    return f"peer access to {peers('peer_access')}; native atomics to {peers('native_atomics')}"


def main(args: argparse.Namespace) -> int:
    surveyed = {vendor: _survey(vendor) for vendor in _native.PLATFORMS}
    libraries = sorted(_native.LIBRARY_DIR.glob("libtilemoe_*.so"))
    names = [path.stem.removeprefix("libtilemoe_") for path in libraries]
    info: dict[str, Any] = {
        "version": tilemoe.__version__,
        "python": sys.version.split()[0],
        "torch": torch.__version__,
        "libraries": str(_native.LIBRARY_DIR),
        "built": [name for name in names if name.startswith(_native.PLATFORMS)],
        "ops": len(DEFINITIONS),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith("TILEMOE_")},
    }
    if args.json:
        info["platforms"] = {
            vendor: {
                "available": reason is None,
                "reason": reason,
                "devices": [dataclasses.asdict(platform) for platform in found],
                "links": _links(vendor, len(found)),
            }
            for vendor, (found, reason) in surveyed.items()
        }
        print(json.dumps(info, indent=2))
        return 0

    print("tilemoe {version} with {ops} ops, Python {python}, PyTorch {torch}".format(**info))
    print(f"kernels for {', '.join(info['built']) or 'nothing'} in {info['libraries']}\n")
    for vendor, (found, reason) in surveyed.items():
        links = _links(vendor, len(found))
        for index, platform in enumerate(found):
            print(f"{f'{vendor}:{index}':7} {platform}")
            if links:
                print(f"{'':7} {_describe_links(links, index)}")
        if reason:
            print(f"{vendor:7} not available: {reason}")
    if info["environment"]:
        print("", *(f"{name}={value}" for name, value in info["environment"].items()), sep="\n")
    return 0
