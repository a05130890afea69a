"""Exporting to ONNX, and ONNX Runtime's CPU provider with the custom-op library."""

import contextlib

import pytest
import torch
from onnx_support import exported, onnx
from op_samples import as_tuple, bits, sample, unwritten

import tilemoe
from tilemoe import ops
from tilemoe.definitions import DEFINITIONS


class EveryOp(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, *tensors):
        """Each op's outputs, and then the inputs that it writes."""
        given, results = iter(tensors), []
        for name, sampled in self.samples.items():
            arguments = [next(given) if isinstance(a, torch.Tensor) else a for a in sampled]
            for i in written_inputs(name, sampled):
                arguments[i] = arguments[i].clone()
            results += as_tuple(getattr(ops, name)(*arguments))
            results += [arguments[i] for i in written_inputs(name, sampled)]
        # PyTorch 2.11 cannot fetch this flavour of fp8 from ONNX Runtime. Widening it is exact.
        fnuz = torch.float8_e4m3fnuz
        return [t.float() if t.dtype == fnuz else t for t in results if t is not None]


def written_inputs(name, arguments):
    inputs = enumerate(DEFINITIONS[name].inputs)
    return [i for i, tensor in inputs if tensor["written"] and arguments[i] is not None]


def test_every_op_gives_the_same_bits_in_onnx_runtime():
    with contextlib.ExitStack() as groups:
        samples = {name: groups.enter_context(sample(name)) for name in DEFINITIONS}
        tensors = [
            a for sampled in samples.values() for a in sampled if isinstance(a, torch.Tensor)
        ]
        masks = []
        for name, sampled in samples.items():
            masks += [(name, mask) for mask in unwritten(name, sampled) if mask is not None]
            masks += [(name, torch.tensor(False)) for _ in written_inputs(name, sampled)]

        module = EveryOp(samples)
        program = exported(module, *tensors, optimize=False)
        nodes = [node.op_type for node in program.model.graph if node.domain == "tilemoe"]
        assert nodes == list(DEFINITIONS)
        outputs = zip(masks, program(*tensors), module(*tensors), strict=True)
        for (name, unspecified), actual, expected in outputs:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
            assert ((bits(actual) == bits(expected)) | unspecified).all(), name


def run_text(node, outputs="float[2, 1] w, int32[2, 1] i"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20, "tilemoe": 1]>
        main (float[2, 4] x) => ({outputs}) {{ {node} }}""")
    x = torch.tensor([[0.0, 0, 9, 0], [0, 9, 0, 0]]).numpy()
    return tilemoe.onnx.session(model.SerializeToString()).run(None, {"x": x})


ROUTER = "w, i = tilemoe.grouped_topk<num_expert_group=2, topk_grp=1{}>(x)"


def test_a_written_node_takes_the_defaults():
    weights, ids = run_text(ROUTER.format(", topk=1"))
    assert ids.tolist() == [[2], [1]]
    assert weights.flatten().tolist() == pytest.approx([1 / (1 + 3 * 2.718282**-9)] * 2)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ("", "grouped_topk: the node needs the attribute topk, as an integer"),
        (", topk=9", "topk is 9, but gating_output has 4 experts"),
        (", topk=1, routed_scaling_factor=2", "routed_scaling_factor, as a float"),
        (', topk=1, scoring_func="tanh"', "scoring_func is 'tanh'"),
        (", topk=1, tiling_key=7", "tiling key 7"),
    ],
)
def test_a_bad_attribute_is_named(attrs, message):
    with pytest.raises(Exception, match=message):
        run_text(ROUTER.format(attrs))


def test_outputs_that_the_graph_declares_wrongly_are_refused():
    node = ROUTER.format(", topk=1")
    with pytest.raises(Exception, match=r"has topk_ids as int8\[2, 1\], not int32"):
        run_text(node, "float[2, 1] w, int8[2, 1] i")
    with pytest.raises(
        Exception, match="has 1 outputs, but this call gives topk_weights, topk_ids"
    ):
        run_text(node.replace("w, i", "w"), "float[2, 1] w")
