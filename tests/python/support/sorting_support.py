"""Checks an op against its golden, exactly, with poisoned outputs, scratch and guard bytes."""

import contextlib

import sorting_golden
import torch

from tilemoe import ops

POISON = 0xFB
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def random_ids(tokens, topk, experts, dtype=torch.int32):
    """With repeats, and with invalid ids on both sides."""
    generator = torch.Generator().manual_seed(tokens + experts)
    return torch.randint(-2, experts + 1, (tokens, topk), generator=generator, dtype=dtype)


def moved(argument, device):
    """A tensor keeps its strides, its offset and whatever lies between its elements."""
    if not isinstance(argument, torch.Tensor) or argument.numel() == 0:
        return argument.to(device) if isinstance(argument, torch.Tensor) else argument
    storage = argument.new_empty(0).set_(argument.untyped_storage()).to(device)
    return storage.as_strided(argument.shape, argument.stride(), argument.storage_offset())


@contextlib.contextmanager
def poisoned_scratch():
    """In this mode PyTorch fills new bytes with 0xff, which is -1 and NaN."""
    torch._C._set_deterministic_algorithms(True)  # The public function imports the compiler.
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def check(name, device, *arguments, key=-1, guard=64):
    """Returns the outputs, on the CPU. A `guard` that is no multiple of 16 misaligns them."""
    wanted = getattr(sorting_golden, name)(*arguments)
    wanted = [wanted] if isinstance(wanted, torch.Tensor) else wanted
    buffers, outputs = [], []
    for like in wanted:
        if like is None:
            outputs.append(None)
            continue
        margin = -(-guard // like.itemsize) * like.itemsize
        buffer = torch.full((like.nbytes + 2 * margin,), POISON, dtype=torch.uint8, device=device)
        buffers += [buffer[:margin], buffer[-margin:]]
        outputs.append(buffer[margin:-margin].view(like.dtype).view(like.shape))

    arguments = [moved(argument, device) for argument in arguments]
    with poisoned_scratch():
        result = getattr(ops, name)(*arguments, out=outputs, tiling_key=key)
    result = [result] if isinstance(result, torch.Tensor) else result
    result = [None if output is None else output.cpu() for output in result]
    torch.testing.assert_close(result, list(wanted), rtol=0, atol=0)
    assert (torch.cat(buffers) == POISON).all()
    return result
