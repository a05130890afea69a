"""The layer, with its exchange, in each graph engine."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch
from test_layer import DEEP, GATED, PACKED, PLAIN, group_of, make, tokens
from torch._dynamo.testing import CompileCounterWithBackend

from tilemoe import MismatchError, MoELayer

LOW_LATENCY, NORMAL = 8, 24


@pytest.fixture(autouse=True)
def forget_compilations():
    torch._dynamo.reset()


class Bounded(torch.nn.Module):
    def __init__(self, layer, bound):
        super().__init__()
        self.layer, self.bound = layer, bound

    def forward(self, x):
        return self.layer(x, self.bound)


def assert_tells_layers_apart(ranks, layers, function, bound):
    """The eager peer calls another layer than the one that `function` was traced from."""
    config = layers[0].config
    other = make(config, ranks[1], invariant=layers[1].invariant)
    other.router.neg_()
    with contextlib.suppress(Exception):  # ONNX Runtime raises an error of its own.
        beside_an_eager_peer(ranks, [layers[0], other], function, tokens(3, config), bound)
    for group in ranks:
        with pytest.raises(MismatchError, match="layer"):
            group.check()


def beside_an_eager_peer(ranks, layers, function, x, bound):
    """Rank 0 runs `function`. Tracing is for one thread at a time, so its peer stays eager."""
    before, done = ranks[0].status(), threading.Event()

    def work(group):
        if group.rank == 0:
            try:
                return function(x)
            finally:
                done.set()
        while ranks[0].status() == before and not done.wait(0.01):
            pass  # A compilation must not count against the deadline.
        return layers[1](tokens(3, layers[1].config), bound)

    outputs = ranks.each(work)
    ranks.check()
    return outputs[0]


@pytest.mark.parametrize(
    ("config", "backend", "invariant"), [(DEEP, "aot_eager", True), (PLAIN, "inductor", False)]
)
def test_one_compilation_a_mode(config, backend, invariant, quick_inductor):
    counter = CompileCounterWithBackend(backend)
    with group_of(2, config, ll_max_tokens=LOW_LATENCY) as ranks:
        layers = [make(config, group, invariant=invariant) for group in ranks]
        compiled = torch.compile(layers[0], backend=counter, fullgraph=True)
        for modes, bound in enumerate((LOW_LATENCY, NORMAL), 1):
            for count in (5, 0, 1, bound):
                x = tokens(count, config)
                torch._dynamo.decorators.mark_unbacked(x, 0)
                ours, eager = (
                    beside_an_eager_peer(ranks, layers, lambda x, f=f, n=bound: f(x, n), x, bound)
                    for f in (compiled, layers[0])
                )
                assert torch.equal(ours, eager)
            assert counter.frame_count == modes


def test_dynamic_shapes_need_one_compilation_for_both_modes():
    counter = CompileCounterWithBackend("aot_eager")
    with group_of(1, DEEP, ll_max_tokens=LOW_LATENCY) as (group,):
        layer = make(DEEP, group)
        compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
        for count, bound in (5, LOW_LATENCY), (19, NORMAL):
            assert torch.equal(
                compiled(tokens(count, DEEP), bound), layer(tokens(count, DEEP), bound)
            )
    assert counter.frame_count == 1


@pytest.mark.parametrize("engine", ["compile", "export"])
def test_a_traced_layer_has_the_eager_bits_on_a_gpu(gpu, engine, quick_inductor):
    with group_of(1, PLAIN, gpu, ll_max_tokens=LOW_LATENCY) as (group,):
        layer = make(PLAIN, group)
        if engine == "compile":
            traced = torch.compile(layer, fullgraph=True, dynamic=True)
        else:
            dynamic = {"x": {0: torch.export.Dim("tokens")}, "max_tokens": torch.export.Dim.DYNAMIC}
            example = tokens(3, PLAIN, gpu), 5
            traced = torch.export.export(layer, example, dynamic_shapes=dynamic).module()
        for count, bound in (5, LOW_LATENCY), (19, NORMAL):
            x = tokens(count, PLAIN, gpu)
            assert torch.equal(traced(x, bound), layer(x, bound))
        group.check()


def test_a_layer_whose_output_is_unused_still_serves_its_peers():
    with group_of(2, PLAIN) as ranks:
        layers = [make(PLAIN, group) for group in ranks]
        compiled = torch.compile(lambda x: (layers[0](x), x + 1)[1], backend="aot_eager")
        beside_an_eager_peer(ranks, layers, compiled, tokens(4, PLAIN), NORMAL)
        assert ranks[0].status() == ranks[1].status()


def test_an_exported_layer_runs_in_a_new_process(tmp_path):
    dynamic = {"x": {0: torch.export.Dim("tokens")}, "max_tokens": torch.export.Dim.DYNAMIC}
    x = tokens(14, GATED).split([6, 8])
    with group_of(2, GATED, ll_max_tokens=LOW_LATENCY, name="experts") as ranks:
        layers = [make(GATED, group) for group in ranks]
        for rank, layer in enumerate(layers):
            program = torch.export.export(layer, (x[0][:3], 5), dynamic_shapes=dynamic)
            torch.export.save(program, tmp_path / f"{rank}.pt2")
        expected = {
            bound: ranks.each(lambda g, bound=bound: layers[g.rank](x[g.rank], bound))
            for bound in (LOW_LATENCY, NORMAL)
        }
    torch.save((x, expected), tmp_path / "data.pt")
    script = """
import torch, tilemoe
x, expected = torch.load("data.pt")
sizes = dict(num_experts=10, hidden=40, max_tokens=24, ll_max_tokens=8)
ranks = tilemoe.LocalGroup(2, **sizes, device="cpu", name="experts")
layers = [torch.export.load(f"{rank}.pt2").module() for rank in range(2)]
for bound, outputs in expected.items():
    assert all(map(torch.equal, ranks.each(lambda g: layers[g.rank](x[g.rank], bound)), outputs))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("config", "bound", "invariant"),
    [
        (DEEP, LOW_LATENCY, False),
        (GATED, NORMAL, False),
        (PLAIN, NORMAL, True),
        (PACKED, LOW_LATENCY, False),
    ],
)
def test_a_layer_runs_in_onnx_runtime(config, bound, invariant):
    from onnx_support import exported  # It skips if that is not installed.

    with group_of(2, config, ll_max_tokens=LOW_LATENCY) as ranks:
        layers = [make(config, group, invariant=invariant) for group in ranks]
        dynamic = ({0: torch.export.Dim.DYNAMIC},)
        program = exported(Bounded(layers[0], bound), tokens(3, config), dynamic_shapes=dynamic)
        for count in (1, 7):
            ours, eager = (
                beside_an_eager_peer(ranks, layers, function, tokens(count, config), bound)
                for function in (lambda x: program(x)[0], Bounded(layers[0], bound))
            )
            assert torch.equal(ours, eager)
        assert_tells_layers_apart(ranks, layers, lambda x: program(x)[0], bound)


def test_a_layer_that_has_been_trained_is_one_onnx_node_too():
    from onnx_support import exported

    layer, x = make(GATED, device="cpu").requires_grad_(), tokens(3, GATED)
    program = exported(layer, x)
    assert [node.op_type for node in program.model_proto.graph.node] == ["moe_layer"]
    assert torch.equal(program(x)[0], layer(x))


@pytest.mark.parametrize("engine", ["compile", "export"])
@pytest.mark.parametrize("bound", [LOW_LATENCY, NORMAL])
def test_a_traced_layer_is_told_from_another(engine, bound):
    with group_of(2, PLAIN, ll_max_tokens=LOW_LATENCY) as ranks:
        layers, x = [make(PLAIN, group) for group in ranks], tokens(3, PLAIN)
        if engine == "compile":
            traced = torch.compile(Bounded(layers[0], bound), backend="aot_eager", fullgraph=True)
        else:
            traced = torch.export.export(Bounded(layers[0], bound), (x,)).module()
        beside_an_eager_peer(ranks, layers, traced, x, bound)
        assert_tells_layers_apart(ranks, layers, traced, bound)


@pytest.mark.parametrize("fault", ["layer", "max_tokens"])
@pytest.mark.parametrize("bound", [LOW_LATENCY, NORMAL])
def test_replayed_graphs_that_disagree_are_caught(gpu, bound, fault):
    """Each rank has a graph of each call, and only replays them out of step."""
    with group_of(2, PLAIN, gpu, ll_max_tokens=LOW_LATENCY) as ranks:
        calls = [(0, bound), (1, bound) if fault == "layer" else (0, bound - 1)]
        x, graphs = tokens(3, PLAIN, gpu), [[], []]
        models = [[MoELayer.from_seed(PLAIN, seed, group) for seed in (0, 1)] for group in ranks]
        for layer, most in calls:
            ranks.each(lambda g, layer=layer, most=most: models[g.rank][layer](x, most))
            for model, own in zip(models, graphs, strict=True):
                own.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(own[-1]):
                    model[layer](x, most)
        for call in 0, 1:
            ranks.each(lambda g, call=call: graphs[g.rank][call].replay())
            ranks.check()
        ranks.each(lambda g: graphs[g.rank][g.rank].replay())
        torch.cuda.synchronize(gpu)
        for group in ranks:
            with pytest.raises(MismatchError, match=fault):
                group.check()


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("bound", [LOW_LATENCY, NORMAL])
def test_a_captured_layer_replays_with_new_routing(gpu, bound, invariant):
    with group_of(4, DEEP, gpu, ll_max_tokens=LOW_LATENCY) as ranks:
        layers = [make(DEEP, group, invariant=invariant) for group in ranks]
        x = tokens(4 * LOW_LATENCY, DEEP, gpu)

        def step():
            return ranks.each(lambda g: layers[g.rank](x.chunk(4)[g.rank], bound))

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = step()
        for _ in range(3):
            x.normal_()
            graph.replay()
            eager = step()
            ranks.check()
            assert all(map(torch.equal, replayed, eager))


@pytest.mark.parametrize("config", [DEEP, GATED], ids=["plain", "gated"])
def test_shared_experts_on_a_branch_of_a_graph_keep_their_bits(gpu, config):
    layer, x, graph = make(config, device=gpu), tokens(5, config, gpu), torch.cuda.CUDAGraph()

    def three_layers():
        return layer(x + layer(x + layer(x)))

    three_layers()
    with torch.cuda.graph(graph):
        replayed = three_layers()
    for _ in range(100):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, three_layers())


def test_a_graph_holds_the_layer_as_one_op():
    layer, x = make(DEEP), tokens(3, DEEP)
    nodes = torch.export.export(layer, (x,)).graph.nodes
    assert [n.target for n in nodes if n.op == "call_function"] == [
        torch.ops.tilemoe.moe_layer.default
    ]
