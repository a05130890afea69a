"""What AMD's compiled kernels must not do. Each rule yields what it finds in one kernel.

No test without a card can see these: they cost time, or lose a race that the twin does not have.
"""

import re

_STORE = r"(global|flat|buffer)_(store|atomic)"
_DRAIN = r"s_waitcnt.* vmcnt\(0\)"

# The deepest that each chip has for float16, bfloat16, int8 and its own fp8.
MFMAS = {
    "gfx90a": {"f32_16x16x16f16", "f32_16x16x16bf16_1k", "i32_16x16x16i8"},
    "gfx942": {"f32_16x16x16_f16", "f32_16x16x16_bf16", "i32_16x16x32_i8", "f32_16x16x32_fp8_fp8"},
    "gfx950": {"f32_16x16x32_f16", "f32_16x16x32_bf16", "i32_16x16x64_i8", "f32_16x16x128_f8f6f4"},
}
MFMAS["gfx950"].add("f32_16x16x32_fp8_fp8")  # For scale blocks of fewer than 128 columns.


def matching(pattern, code):
    return [text for text in code if re.match(pattern, text)]


def mfmas_in(kernel):
    found = matching("v_mfma", kernel.code.values())
    return {text.split()[0].removeprefix("v_mfma_") for text in found}


def steady_loops(kernel):
    """The loops that load words and multiply, and have no inner loop for ragged rows."""
    for loop in kernel.loops:
        innermost = sum(map(len, loop.own_blocks)) == len(loop.body)
        if innermost and all(matching(p, loop.body) for p in ("v_mfma", r"\w+_load_dwordx4")):
            yield loop.body


def unawaited_write_back(kernel):
    """A flag could pass the data."""
    after = kernel.first_after("buffer_wbl2", f"{_DRAIN}|{_STORE}|s_barrier")
    yield from (text for text in after if not re.match(_DRAIN, text))


def write_back_by_every_wave(kernel):
    """L2 is written back for a flag, after the barrier, and not by each wave before it."""
    yield from matching("s_barrier", kernel.first_after("buffer_wbl2", f"{_STORE}|s_barrier"))


def acquiring_poll(kernel):
    """Each look at a flag would invalidate the caches of the other blocks."""
    polls = [loop for loop in kernel.loops if any(matching("s_sleep", b) for b in loop.own_blocks)]
    for loop in polls:
        flag_loaded = False
        for text in loop.body:
            if flag_loaded and re.match("buffer_(inv|wbinvl1)", text):
                yield text
            if not text.startswith("s_waitcnt"):
                flag_loaded = bool(re.match(r"\w+_load.* (sc1|glc)", text))


def exposed_load(kernel):
    """A load must stay in flight for at least half of its loop's MFMAs."""
    for body in steady_loops(kernel):
        mfmas, issued, in_flight = len(matching("v_mfma", body)), 0, []
        for text in body * 2:
            if text.startswith("v_mfma"):
                issued += 1
            elif re.match(r"(global|flat|buffer)_load", text):
                in_flight.append((text, issued))
            elif wait := re.match(r"s_waitcnt.* vmcnt\((\d+)\)", text):
                while len(in_flight) > int(wait[1]):
                    load, since = in_flight.pop(0)
                    if 2 * (issued - since) < mfmas:
                        yield f"{load} is awaited after {issued - since} of {mfmas} MFMAs"


def masked_whole_tile(kernel):
    for body in steady_loops(kernel):
        yield from matching(r"v_cndmask\S* v\d+,.* v\d", body)  # A select of data.


def flat_access(kernel):
    """Every wait for LDS would wait for it too. as_global() mends it."""
    yield from matching("flat_", kernel.code.values())


def dispatch_packet_read(kernel):
    """The packet is in uncached host memory."""
    if kernel.descriptor["user_sgpr_dispatch_ptr"]:
        yield "dispatch_ptr 1"


def scratch_memory(kernel):
    if size := kernel.descriptor["private_segment_fixed_size"]:
        yield f"{size} bytes a lane"


def shallow_mfma(kernel):
    yield from mfmas_in(kernel) - MFMAS[kernel.arch]


RULES = [
    unawaited_write_back,
    write_back_by_every_wave,
    acquiring_poll,
    exposed_load,
    masked_whole_tile,
    flat_access,
    dispatch_packet_read,
    scratch_memory,
    shallow_mfma,
]
