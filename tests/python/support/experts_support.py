"""Random experts, and what they give in float64, with and without quantisation on the way."""

from dataclasses import dataclass

import torch
from st_goldens import functions
from torch.nn.functional import pad, silu

from tilemoe import ops
from tilemoe.quantization import Packing, round_to_nearest

FP8 = torch.float8_e4m3fn


def quantised(weights, dtype, block):
    """The values, their scales, and what the two stand for. `block` is (rows, columns)."""
    if dtype.itemsize == 2:
        return weights.to(dtype), None, weights.to(dtype).double()
    experts, rows, columns = weights.shape
    height, width = min(block[0], rows), min(block[1], columns)
    blocks = weights.view(experts, rows // height, height, columns // width, width)
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    # In float32 a GPU multiplies by the reciprocal, and a scale's last bit decides many ties.
    scales = (blocks.abs().amax((2, 4), keepdim=True).double() / largest).float()
    values = (blocks / scales if dtype.is_floating_point else (blocks / scales).round()).to(dtype)
    real = (values.double() * scales).view_as(weights)
    return values.view_as(weights), scales[:, :, 0, :, 0], real


def off_by_one(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def through(dtype, rows, width=128):
    """What is left of rows that are kept in `dtype`, with a scale for each `width` columns."""
    columns = rows.shape[1]
    padded = pad(rows[None].float(), (0, -columns % min(width, columns)))
    return quantised(padded, dtype, (1, width))[2][0, :, :columns] if len(rows) else rows


@dataclass
class Experts:
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    block: tuple = (128, 128)
    tokens: int = 20
    topk: int = 2
    experts: int = 3
    hidden: int = 256
    intermediate: int = 128
    gated: bool = True

    def __post_init__(self):
        torch.manual_seed(0)

        def matrices(rows, columns):
            weights = torch.randn(self.experts, rows, columns, device=self.device) / columns**0.5
            return quantised(weights, self.dtype, self.block)

        rows = self.intermediate * (2 if self.gated else 1)
        self.w1, self.w1_scale, self.real1 = matrices(rows, self.hidden)
        self.w2, self.w2_scale, self.real2 = matrices(self.hidden, self.intermediate)
        x = torch.randn(self.tokens, self.hidden, device=self.device)
        self.x = x.to(self.dtype if self.dtype.itemsize == 2 else torch.bfloat16)
        self.weights = torch.rand(self.tokens, self.topk, device=self.device) + 0.1
        self.ids = torch.randint_like(self.weights, self.experts, dtype=torch.int32)

    def run(self, tokens=slice(None), **changes):
        arguments = {
            "x": self.x[tokens],
            "w1": self.w1,
            "w2": self.w2,
            "topk_ids": self.ids[tokens],
            "topk_weights": self.weights[tokens],
            "w1_scale": self.w1_scale,
            "w2_scale": self.w2_scale,
        }
        return ops.fused_experts(**arguments | changes)

    def exact(self, act=silu, weight_first=False, smooth1=None, smooth2=None):
        y = torch.zeros_like(self.x, dtype=torch.float64)
        for e in range(self.experts):
            tokens, choices = torch.where(self.ids == e)
            weights = self.weights[tokens, choices, None]
            rows = self.x[tokens].double() * (1 if smooth1 is None else smooth1[e])
            z = rows @ self.real1[e].T * (weights if weight_first else 1)
            h = act(z[:, : self.intermediate]) * (z[:, self.intermediate :] if self.gated else 1)
            h = h * (1 if smooth2 is None else smooth2[e])
            y.index_add_(0, tokens, h @ self.real2[e].T * (1 if weight_first else weights))
        return y

    def rounded(self):
        """As `exact`, but x and h take the steps of rounding or quantisation that the op does."""
        x = through(self.dtype, self.x, self.block[1])
        y = torch.zeros_like(x)
        for e in range(self.experts):
            tokens, choices = torch.where(self.ids == e)
            gate, up = (x[tokens] @ self.real1[e].T).tensor_split([self.intermediate], 1)
            rows = through(self.dtype, silu(gate) * (up if self.gated else 1)) @ self.real2[e].T
            y.index_add_(0, tokens, rows * self.weights[tokens, choices, None])
        return y

    def check_closely(self, y):
        """Also, each row is within 2.5% of `rounded` in 8 bits, and 0.5% in 16."""
        self.check(y)
        self._within(y, self.rounded(), 0.005 if self.dtype.itemsize == 2 else 0.025)

    def check(self, y, expected=None):
        """Each row is within 1% in 16 bits, and 8% in 8 bits."""
        expected = self.exact() if expected is None else expected
        self._within(y, expected, 0.01 if self.dtype.itemsize == 2 else 0.08)

    @staticmethod
    def _within(y, expected, share):
        limit = share * expected.norm(dim=-1)
        errors = (y - expected).norm(dim=-1)
        assert (errors <= limit).all(), (
            f"the worst row is at {(errors / limit).max():.3} of its limit"
        )


def packed_experts(device, dtype, weight_format, group, tokens, hidden, width, gate):
    """The experts, and the options to run them with."""
    sizes = {"tokens": tokens, "experts": 2, "hidden": hidden, "intermediate": width}
    experts = Experts(device, dtype, gated=gate is not None, **sizes)
    weights_of = functions("packed")["weights_of"]

    def like(weights):
        packed = round_to_nearest(weights, Packing(weight_format, group)).packed()
        described = {"value": packed.cpu().numpy(), "shape": packed.shape}
        return packed, torch.from_numpy(weights_of(described, weight_format, group)).to(device)

    experts.w1, experts.real1 = like(experts.w1)
    experts.w2, experts.real2 = like(experts.w2)
    if gate == "interleaved":
        experts.real1 = torch.cat([experts.real1[:, 0::2], experts.real1[:, 1::2]], 1)
    options = {"weight_format": weight_format, "group_size": group}
    return experts, options | {"interleaved": gate == "interleaved"}
