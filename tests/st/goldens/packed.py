"""Version 2 of the packed order, written and read as whole arrays."""

import numpy as np
import torch

FORMATS = ["plain", "mxfp4", "nvfp4", "int4", "uint4", "int8", "fp8", "mxfp8"]
OWN_GROUP = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.arange(256).byte().view(torch.float8_e4m3fn).double().numpy()

# For each of a half part's four codes, where its bits go, from the lowest up.
E2M1_BITS = np.array([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [10, 11, 13, 14]])
INTEGER_BITS = np.arange(16).reshape(4, 4)


def _e4m3_bytes(values):
    return torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _bytes(array, dtype):
    return np.ascontiguousarray(array, dtype).view(np.uint8)


class Order:
    """For rows of k columns. Arrays have a row for each row of each expert, padded to records."""

    def __init__(self, name, group_size, k):
        self.name, self.k = name, k
        self.group = OWN_GROUP.get(name, group_size)
        self.bits = 8 if name.endswith("8") else 4
        self.records = -(-k // 64)
        self.groups = -(-k // self.group) if self.group else 1
        self.slot_columns = min(self.group or 64, 64)
        self.slots = 64 // self.slot_columns
        self.scale_type = np.uint8 if name in OWN_GROUP else np.float16
        # In a record: of codes, of scales and of zero points.
        self.sizes = [
            256 * self.bits,
            32 * self.slots * np.dtype(self.scale_type).itemsize * (self.group > 0),
            16 * self.slots * (name == "uint4"),
        ]
        self.factors_at = self.records * sum(self.sizes)
        mark = 2 if name in OWN_GROUP else {128: 0}.get(self.group, self.group // 64)
        spare = 2 * mark + (name == "fp8") if self.bits == 8 else mark
        self.row_bytes = -(-(self.factors_at + 128) // 32) + 1 + k % 64 // 32 + spare

    @classmethod
    def of(cls, packed, name, group_size):
        orders = (cls(name, group_size, k) for k in range(32, 2 * packed.shape[2], 32))
        return next(order for order in orders if order.row_bytes == packed.shape[2])

    def by_slot(self, by_group):
        """A long group is repeated in each record, and a slot past the row's groups holds 0."""
        starts = np.arange(0, 64 * self.records, self.slot_columns)
        return np.pad(by_group, [(0, 0), (0, 4)])[:, starts // (self.group or 1 << 30)]

    def by_group(self, by_slot):
        return by_slot[:, :: (self.group or 1 << 30) // self.slot_columns][:, : self.groups]

    def _places(self):
        """For each row and column of a record, where each bit of its code lies."""
        row, column = np.indices((32, 64))
        j, lane, half = column // 8 % 4, column // 2 % 4, column % 2
        part = (row // 2 * 4 + lane) * 4 + row % 2 * 2
        if self.bits == 4:
            bits = (E2M1_BITS if "fp" in self.name else INTEGER_BITS)[j]
            part += column // 32
        else:
            bits = (j % 2 * 8)[..., None] + np.arange(8)
            part += column // 32 * 256 + j // 2
        return (32 * part + 16 * half)[..., None] + bits

    def _by_record(self, array, rows=32):
        return array.reshape(-1, rows, self.records, array.shape[1] // self.records).swapaxes(1, 2)

    def write(self, codes, scales, zeros, factors):
        codes = self._by_record(codes.astype(np.uint8))
        bits = np.zeros((*codes.shape[:2], 8 * self.sizes[0]), np.uint8)
        bits[..., self._places()] = codes[..., None] >> np.arange(self.bits) & 1
        sections = [
            np.packbits(bits, -1, "little"),
            _bytes(self._by_record(scales), self.scale_type),
            _bytes(self._by_record(zeros[::2] | zeros[1::2] << 4, 16), np.uint8),
        ]
        kept = [
            s.reshape(*bits.shape[:2], n) for s, n in zip(sections, self.sizes, strict=True) if n
        ]
        tag = [0xA5 << 24 | 2 << 16 | FORMATS.index(self.name) << 12 | self.group, self.k]
        panels = np.zeros((len(codes), 32 * self.row_bytes), np.uint8)
        records, ends = np.split(panels, [self.factors_at], 1)
        records[:] = np.concatenate(kept, -1).reshape(records.shape)
        ends[:, :128] = _bytes(factors.reshape(-1, 32), np.float32)
        ends[:, 128:136] = _bytes(tag, np.uint32)
        return panels

    def read(self, packed):
        """Codes, scales and zero points as write() takes them, and factors."""
        panels = packed.reshape(-1, 32 * self.row_bytes)
        records = panels[:, : self.factors_at].reshape(-1, self.records, sum(self.sizes))
        codes, scales, zeros = np.split(records, np.cumsum(self.sizes)[:2], -1)

        def by_row(array, rows=32):
            width = array.shape[2] // rows
            array = array.reshape(len(panels), self.records, rows, width).swapaxes(1, 2)
            return array.reshape(len(panels) * rows, self.records * width)

        bits = np.unpackbits(codes, -1, bitorder="little")[
            ..., self._places().reshape(-1, self.bits)
        ]
        zeros = by_row(zeros, 16).repeat(2, 0)
        zeros[1::2] >>= 4
        return (
            by_row(np.packbits(bits, -1, "little")[..., 0]),
            by_row(scales.copy().view(self.scale_type)),
            zeros & 15,
            panels[:, self.factors_at :][:, :128].copy().view(np.float32).ravel(),
        )


def pack_weights(codes, scales, zero_points, row_scale, weight_format, group_size):
    experts, rows, width = codes["value"].shape
    name, count = weight_format, experts * rows

    def flat(tensor, otherwise):
        return otherwise if tensor is None else tensor["value"].reshape(count, *tensor["shape"][2:])

    given = flat(codes, None)
    if name.endswith("4"):
        given = np.stack([given & 15, given >> 4], -1).reshape(count, 2 * width)
    order = Order(name, group_size, given.shape[1])
    zeros = order.by_slot(flat(zero_points, np.zeros((count, order.groups), np.uint8)))
    stored = zeros.repeat(order.slot_columns, 1) + np.uint8({"int4": 8, "int8": 128}.get(name, 0))
    stored[:, : order.k] = (
        given.astype(int) + 128
        if name == "int8"
        else _e4m3_bytes(given)
        if "fp8" in name
        else given
    )

    scales = flat(scales, np.ones((count, 1))).astype(np.float64)
    factors = flat(row_scale, np.ones(count)).astype(np.float64)
    if name == "nvfp4":
        stored[:, : order.k] ^= np.signbit(scales).repeat(16, 1) * np.uint8(8)
        scales = _e4m3_bytes(scales)
    elif name in OWN_GROUP:
        top = scales.max(1)
        scales, factors = scales + 254 - top[:, None], factors * 2 ** (top - 127)
    elif order.group:
        top = np.abs(scales).max(1)
        unit = 2.0 ** (np.frexp(top)[1] - 1)
        scales, factors = scales / unit[:, None] * 2**14, np.where(top > 0, factors * unit, 0)
    else:
        factors = factors * scales[:, 0]
    panels = order.write(stored, order.by_slot(scales), zeros, factors)
    return panels.reshape(experts, rows, order.row_bytes)


def unpack_weights(packed, weight_format, group_size):
    """For factors that are finite and not 0."""
    name, order = weight_format, Order.of(packed["value"], weight_format, group_size)
    codes, scales, zeros, factors = order.read(packed["value"])
    codes, scales = codes[:, : order.k], order.by_group(scales)
    mantissas, exponents = np.frexp(factors)
    if name == "nvfp4":
        codes = codes ^ (scales >> 7).repeat(16, 1) * 8
        scales, row_scale = E4M3[scales], factors
    elif name in OWN_GROUP:
        scales, row_scale = scales + exponents[:, None] - 128, 2 * mantissas
    elif order.group:
        scales, row_scale = scales * 2.0 ** (exponents[:, None] - 15), 2 * mantissas
    else:
        scales, row_scale = factors[:, None], np.ones_like(factors)
    if order.bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    else:
        codes = codes.astype(int) - 128 if name == "int8" else E4M3[codes]
    outputs = [codes, scales, order.by_group(zeros) if name == "uint4" else None, row_scale]
    return [o if o is None else o.reshape(*packed["shape"][:2], *o.shape[1:]) for o in outputs]


def weights_of(packed, weight_format, group_size, dtype="float64"):
    """In float64, after code × scale is rounded to the precision of `dtype`."""
    name, order = weight_format, Order.of(packed["value"], weight_format, group_size)
    codes, scales, zeros, factors = order.read(packed["value"])
    if "fp" in name:
        values = (E2M1 if order.bits == 4 else E4M3)[codes]
    else:
        zeros = zeros.repeat(order.slot_columns, 1) if name == "uint4" else 1 << order.bits - 1
        values = codes.astype(np.float64) - zeros
    if name == "nvfp4":
        values *= np.abs(E4M3[scales]).repeat(16, 1)
    elif name in OWN_GROUP:
        values *= 2 ** (scales.astype(np.float64) - 254).repeat(32, 1)
    elif order.group:
        values *= scales.astype(np.float64).repeat(order.slot_columns, 1) / 2**14
    mantissas, exponents = np.frexp(values)
    rounded = torch.from_numpy(mantissas).to(getattr(torch, dtype)).double().numpy()
    values = np.ldexp(rounded, exponents)
    return (values * factors[:, None])[:, : order.k].reshape(*packed["shape"][:2], order.k)


def random_packed(rng, shape, name, group_size):
    """Weights of [E, N, K] with every finite code, whose products with ±1 sum to about 1."""
    experts, rows, k = shape
    order = Order(name, group_size, k)
    by_group = (experts, rows, order.groups)
    if order.bits == 4:
        codes = rng.integers(0, 256, (experts, rows, k // 2), np.uint8)
    else:
        values = np.arange(-128, 128) if name == "int8" else E4M3[~np.isnan(E4M3)]
        codes = rng.choice(values, shape)
    if name == "nvfp4":
        scales = E4M3[rng.integers(0x28, 0x40, by_group) | rng.choice([0, 0x80], by_group)]
    elif name in OWN_GROUP:
        scales = rng.integers(125, 129, by_group)
    else:
        scales = rng.integers(40, 256, by_group) * rng.choice([-1, 1], by_group) / 128
    zeros = rng.integers(0, 16, by_group, np.uint8) if name == "uint4" else None
    spread = 90 if order.bits == 8 else 3 if "fp" in name else 6
    row_scale = (rng.uniform(0.5, 1.5, shape[:2]) / spread / k**0.5).astype(np.float32)
    tensors = [
        t if t is None else {"value": t, "shape": t.shape}
        for t in (codes, scales, zeros, row_scale)
    ]
    return pack_weights(*tensors, name, group_size)


def inputs(rng, weight_format, group_size, **arguments):
    """Packs random weights. A case gives them the shapes that they have unpacked."""
    names = [name for name in ("packed", "w1", "w2") if name in arguments]
    return {n: random_packed(rng, arguments[n]["shape"], weight_format, group_size) for n in names}
