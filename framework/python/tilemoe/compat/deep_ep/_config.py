"""DeepEP's Config, and what its sizes in bytes mean for a window."""

from dataclasses import dataclass

from tilemoe.errors import InvalidArgumentError

_MAX_TOKENS = 1 << 20  # A group's own limit.
_MAX_TOPK = 32
_DECODE_TOKENS = 4096  # More than any engine gives the low-latency mode by default.
WEIGHT_BYTES = 4 * _MAX_TOPK  # A row of top-k weights goes through combine too.
_MAILBOX_BYTES = 4 << 20  # With the flags, on any number of ranks.
_HINT_ROWS = 32768  # 4,096 tokens from each of 8 ranks.


def row_bytes(hidden: int, itemsize: int = 2) -> int:
    """Of a normal window. Rows of 8 bits come back in 16."""
    return max(hidden * max(itemsize, 2), WEIGHT_BYTES)


def max_scales(row_bytes: int) -> int:
    """Enough for one every 32 columns."""
    return -(-row_bytes // 64)


def _received_bytes(row_bytes: int) -> int:
    """A row, with its scales, ids, weights and origin."""
    return row_bytes + 4 * max_scales(row_bytes) + (8 + 4) * _MAX_TOPK + 4


def _normal_bytes(row_bytes: int) -> int:
    """A row is received, and comes back by pull or by push."""
    return _received_bytes(row_bytes) + 2 * row_bytes


def tokens_in(window_bytes: int, row_bytes: int, ranks: int) -> int:
    """The largest max_tokens of a group that takes no more than `window_bytes`, but at least 1."""
    tokens = (window_bytes - _MAILBOX_BYTES) // (ranks * _normal_bytes(row_bytes))
    return min(max(tokens, 1), _MAX_TOKENS)


def normal_window_bytes(tokens: int, row_bytes: int, ranks: int) -> int:
    return _MAILBOX_BYTES + tokens * ranks * _normal_bytes(row_bytes)


def low_latency_window_bytes(tokens: int, row_bytes: int, ranks: int, experts: int) -> int:
    """Fixed slots and two outboxes, the zero-copy buffer and two landing areas, two inboxes."""
    combined = -(-experts // ranks) * ranks + 2 * max(ranks, _MAX_TOPK)
    per_token = (ranks + 2) * _received_bytes(row_bytes) + combined * row_bytes
    per_token += 2 * ranks * 8 * _MAX_TOPK
    return normal_window_bytes(1, row_bytes, ranks) + tokens * per_token


def low_latency_tokens_in(window_bytes: int, row_bytes: int, ranks: int, experts: int) -> int:
    """The inverse, up to a limit: each call clears a table with an entry for every token."""
    fixed, with_one = (low_latency_window_bytes(n, row_bytes, ranks, experts) for n in (0, 1))
    return min((window_bytes - fixed) // (with_one - fixed), _DECODE_TOKENS)


@dataclass
class Config:
    """`num_sms` is the blocks of an exchange. Nothing here has a ring to cut into chunks."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        if self.num_sms < 1:
            raise InvalidArgumentError(f"Config: num_sms is {self.num_sms}, not positive")

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return normal_window_bytes(_HINT_ROWS // num_ranks, hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Frames between nodes are sized by the tokens that num_nvl_bytes holds."""
        return 0
