"""AMD code objects as llvm-objdump shows them: kernels, their basic blocks and their loops."""

import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import networkx as nx

_SYMBOL = re.compile(r"^[0-9a-f]{16} <(.+)>:\n", re.M)
_INSTRUCTION = re.compile(r"^\t(\S.*?) *// ([0-9A-F]{12}):", re.M)
_DESCRIPTOR = re.compile(r"^\.amdhsa_kernel (\S+)\n(.*?)^\.end_amdhsa_kernel", re.M | re.S)


@dataclass
class Loop:
    body: list[str]  # In an order in which one iteration can run it, with any inner loops.
    own_blocks: list[list[str]]  # Without them.


@dataclass
class Kernel:
    name: str
    arch: str
    descriptor: dict[str, int]
    code: dict[int, str]  # By address.

    @cached_property
    def graph(self):
        """Basic blocks, named by address. Each has its instructions as "code"."""
        jumps = {
            at: at + 4 + 4 * ((int(text.split()[1]) + 0x8000) % 0x10000 - 0x8000)
            for at, text in self.code.items()
            if text.startswith(("s_branch", "s_cbranch"))
        }
        # A far jump adds an offset to the address that s_getpc gives, which is that of the add.
        for (at, text), (after, add) in pairwise(self.code.items()):
            if text.startswith("s_getpc"):
                far = after + (int(add.split()[-1], 0) + 2**31) % 2**32 - 2**31
            elif text.startswith("s_setpc"):
                jumps[at] = far
        starts = {min(self.code), *jumps.values()}
        starts |= {after for at, after in pairwise(self.code) if at in jumps}

        graph = nx.DiGraph()
        block, falls_through = None, False
        for at, text in self.code.items():
            if at in starts or not falls_through:
                graph.add_node(at, code=[])
                if falls_through:
                    graph.add_edge(block, at)
                block = at
            graph.nodes[block]["code"].append(text)
            if at in jumps:
                graph.add_edge(block, jumps[at])
            falls_through = not text.startswith(("s_branch", "s_setpc", "s_endpgm"))
        return graph

    @cached_property
    def loops(self):
        """Every loop, at every depth."""
        found = []

        def search(graph):
            looping = set()
            for blocks in nx.strongly_connected_components(graph):
                inside = graph.subgraph(blocks).copy()
                if not inside.edges:
                    continue
                head = min(b for b in blocks if set(self.graph.pred[b]) - blocks)
                inside.remove_edges_from(list(inside.in_edges(head)))
                order = list(nx.dfs_postorder_nodes(inside, head))[::-1]
                inner = search(inside)
                code = inside.nodes(data="code")
                body = [text for block in order for text in code[block]]
                found.append(Loop(body, [code[block] for block in order if block not in inner]))
                looping |= blocks
            return looping

        search(self.graph)
        return found

    def first_after(self, start, stop):
        """The first instructions that match `stop`, on all paths from those that match `start`."""
        code = self.graph.nodes(data="code")
        paths = [
            (block, i + 1)
            for block, texts in code
            for i, text in enumerate(texts)
            if re.match(start, text)
        ]
        seen = set(paths)
        while paths:
            block, first = paths.pop()
            if hit := next((text for text in code[block][first:] if re.match(stop, text)), None):
                yield hit
                continue
            further = {(after, 0) for after in self.graph.succ[block]} - seen
            seen |= further
            paths += further


def disassemble(objdump, code_object, arch):
    """The kernels of one code object."""

    def dump(*options):
        command = [objdump, f"--mcpu={arch}", *options, code_object]
        return subprocess.check_output(command, text=True)

    descriptors = {
        name: {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", fields)}
        for name, fields in _DESCRIPTOR.findall(dump("--disassemble-all", "--section=.rodata"))
    }
    _, *parts = _SYMBOL.split(dump("--disassemble"))
    return [
        Kernel(
            name,
            arch,
            descriptors[name],
            {int(at, 16): text for text, at in _INSTRUCTION.findall(listing)},
        )
        for name, listing in zip(parts[::2], parts[1::2], strict=True)
    ]
