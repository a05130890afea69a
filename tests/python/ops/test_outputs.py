"""What every op does with `out=`, and with the arguments of its later versions."""

import pytest
import torch
from op_samples import as_tuple, bits, sample, unwritten

import tilemoe
from tilemoe import ops
from tilemoe.definitions import DEFINITIONS

IDS = torch.tensor([[0, 1], [1, 3], [-1, 2]])
IN_PLACE = [name for name, op in DEFINITIONS.items() if op.outputs[0]["in_place"]]


@pytest.fixture
def group():
    with tilemoe.LocalGroup(1, num_experts=4, hidden=8, max_tokens=5, device="cpu") as ranks:
        yield ranks[0]


def laid_at(memory, like, offset=0):
    size = like.numel() * like.itemsize
    return memory[offset : offset + size].view(like.dtype).view(like.shape)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_an_output_that_overlaps_any_input_is_refused_before_it_is_written(name):
    op, function = DEFINITIONS[name], getattr(ops, name)
    with sample(name) as arguments:
        outputs = as_tuple(function(*arguments))
        place, like = next((i, t) for i, t in enumerate(outputs) if t is not None and t.numel())
        for index, tensor in enumerate(arguments):
            if not isinstance(tensor, torch.Tensor) or tensor.nbytes == 0:
                continue
            memory = torch.zeros(tensor.nbytes + like.nbytes + 8, dtype=torch.uint8)
            moved = laid_at(memory, tensor).copy_(tensor)
            before = memory.clone()
            out = {op.returned[place]: laid_at(memory, like, (tensor.nbytes - 1) // 8 * 8)}
            with pytest.raises(tilemoe.InvalidArgumentError, match=r"is written, and overlaps"):
                function(*arguments[:index], moved, *arguments[index + 1 :], out=out)
            assert torch.equal(memory, before)


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_output_in_place_has_the_same_bits(name):
    function = getattr(ops, name)
    with sample(name) as (x, *rest):
        [unspecified], y = unwritten(name, (x, *rest)), function(x, *rest)
        # Rows of one pitch, which holds either dtype.
        pitch = x.shape[-1] * max(x.itemsize, y.itemsize)
        memory = torch.zeros(max(len(x), len(y)), *x.shape[1:-1], pitch, dtype=torch.uint8)
        rows, out = (memory.view(t.dtype)[: len(t), ..., : t.shape[-1]] for t in (x, y))
        function(rows.copy_(x), *rest, out=out)
        assert ((bits(out) == bits(y)) | unspecified).all()


def test_two_outputs_cannot_share_memory_but_columns_of_one_matrix_do_not():
    both = torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(tilemoe.InvalidArgumentError, match="is written, and overlaps"):
        ops.topk_softmax(torch.randn(3, 8), 2, out=(both.view(torch.float32), both, None))

    matrix, w = torch.randn(5, 24).bfloat16(), torch.randn(8, 16).bfloat16()
    expected = ops.linear(matrix[:, :16], w)
    assert torch.equal(ops.linear(matrix[:, :16], w, out=matrix[:, 16:]), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, group: ops.moe_sum(torch.ones(3, 2, 4), out=y),
        lambda y, group: torch.ops.tilemoe.moe_sum.out(torch.ones(3, 2, 4), -1, y),
        lambda y, group: ops.notify_dispatch(y.view(-1), group=group),
        lambda y, group: ops.notify_dispatch(y.view(-1), group=group, out={}),
        lambda y, group: ops.dispatch(
            torch.ones(3, 4), IDS, group=group, num_experts=4, capacity=3, out={"recv_x": y}
        ),
    ],
)
def test_autograd_learns_that_a_saved_tensor_was_overwritten(write, group):
    y = torch.zeros(3, 4)
    loss = (torch.ones(3, 4, requires_grad=True) * y).sum()
    write(y, group)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class NamedRoundTrip(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group.name

    def forward(self, x, ids, router):
        name = ids.new_zeros(1, dtype=torch.int32)
        later = {"layer_id": router, "token_bound": 4, "out": {"dispatch_id_out": name}}
        got = ops.dispatch(x, ids, group=self.group, num_experts=4, **later)
        assert len(got) == 9
        handle = got.token_slots_out, got.rank_counts_out
        return ops.combine(got.recv_x, *handle, group=self.group, dispatch_id=name), name


@pytest.mark.parametrize("engine", ["eager", "compile", "export", "onnx", "make_fx"])
def test_later_arguments_and_outputs_work_in_every_engine(engine, group):
    torch._dynamo.reset()
    function, arguments = NamedRoundTrip(group), (torch.randn(3, 4), IDS, torch.randn(4, 4))
    if engine == "compile":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    elif engine == "export":
        function = torch.export.export(function, arguments).run_decompositions().module()
    elif engine == "make_fx":
        function = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(
            *arguments
        )
    elif engine == "onnx":
        from onnx_support import exported

        function = exported(function, *arguments)
    for _ in range(2):
        y, name = function(*arguments)
        assert torch.equal(y, arguments[0])
        assert name.item() == group.status().epoch  # One more than the dispatch's.


def test_a_later_argument_follows_the_tiling_key_in_a_schema(group):
    released = (torch.randn(3, 4), IDS, None, None, None, None, group.name, 4, -1, 0, "all", -1)
    assert len(torch.ops.tilemoe.dispatch(*released, token_bound=3)) == 9
    with pytest.raises(RuntimeError, match="token_bound is 2, but x has 3 tokens"):
        torch.ops.tilemoe.dispatch(*released, None, None, 2)
