"""Streams that own only part of a GPU, and threads that own none of it."""

import ctypes
import threading

import pytest
import torch

import tilemoe
from tilemoe import _native, devices


@pytest.fixture
def driver(gpu):
    if devices.platform_of(gpu) != "cuda":
        pytest.skip("contexts are CUDA's")
    library = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        assert getattr(library, name)(*arguments) == 0, name

    return call


@pytest.fixture
def stream_of_16_cores(driver, gpu):
    torch.zeros(1, device=gpu)
    whole, part = ctypes.create_string_buffer(512), ctypes.create_string_buffer(512)
    description, green, stream = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    driver("cuDeviceGetDevResource", gpu.index, whole, 1)
    driver("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, None, 0, 16)
    driver("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    driver("cuGreenCtxCreate", ctypes.byref(green), description, gpu.index, 1)
    driver("cuGreenCtxStreamCreate", ctypes.byref(stream), green, 1, 0)
    return torch.cuda.ExternalStream(stream.value, gpu)


def test_more_blocks_than_a_green_context_has_cores_are_refused(gpu, stream_of_16_cores):
    x, ids = torch.randn(4, 8, device=gpu).bfloat16(), torch.zeros(4, 1, device=gpu).int()
    sizes = {"num_experts": 1, "hidden": 8, "max_tokens": 4}
    with tilemoe.LocalGroup(1, **sizes, timeout_s=5, device=gpu) as ranks:
        torch.cuda.synchronize(gpu)
        with torch.cuda.stream(stream_of_16_cores):
            with pytest.raises(tilemoe.InvalidArgumentError, match=r"32 blocks .* only 16 cores"):
                ranks[0].dispatch(x, ids)
            assert torch.equal(ranks[0].dispatch(x, ids, blocks=16).x, x)
        ranks.check()


def test_a_thread_that_chose_no_device_makes_no_context_on_the_first(driver, gpu):
    if (last := torch.cuda.device_count() - 1) == 0:
        pytest.skip("it needs two GPUs")
    context = ctypes.c_void_p(1)

    def allocate_on_the_last():
        device, data = devices.to_native(torch.device("cuda", last)), ctypes.c_void_p()
        _native.check(_native.lib.tilemoeMalloc(device, ctypes.c_size_t(8), ctypes.byref(data)))
        _native.check(_native.lib.tilemoeFree(data))
        driver("cuCtxGetCurrent", ctypes.byref(context))

    thread = threading.Thread(target=allocate_on_the_last)
    thread.start()
    thread.join()
    assert context.value is None
