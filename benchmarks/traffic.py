"""Tokens for the exchange suite, and what plain PyTorch makes of them."""

import torch

from tilemoe.routing import Routing


def marked(rows: torch.Tensor, owner: int | torch.Tensor) -> torch.Tensor:
    """What a rank or an expert returns for `rows`. Each has a factor of its own, so that a combine
    which takes the wrong owner's row is caught. Powers of two keep the sums exact in float32."""
    return rows * torch.as_tensor(2 ** (owner % 8), device=rows.device).to(rows.dtype)[..., None]


class Traffic:
    """All ranks' tokens, end to end, and where each row of an exchange comes from and goes."""

    def __init__(self, routing: Routing, ranks: int, hidden: int, device: torch.device) -> None:
        self.ranks = ranks
        self.ids, self.weights = routing.topk_ids.to(device), routing.topk_weights.to(device)
        self.x = torch.randn(len(self.ids), hidden, dtype=torch.bfloat16, device=device)

        owners = self.ids // -(-routing.num_experts // ranks)
        goes = (owners == torch.arange(ranks, device=device)[:, None, None]).any(2)  # [R, T]
        self.rows_per_rank: list[int] = goes.sum(1).tolist()
        # With all ranks' rows end to end: each row's token, and each token's row on each rank.
        self.token_of_row = goes.nonzero()[:, 1]
        self.rows_of_token = torch.where(goes, goes.flatten().cumsum(0).view_as(goes) - 1, -1).T

    @property
    def least_bytes(self) -> int:
        """Either way, each token and each row crosses the memory bus once."""
        return (len(self.x) + len(self.token_of_row)) * self.x[0].nbytes

    def of_rank(self, rank: int) -> tuple[torch.Tensor, ...]:
        return tuple(t.tensor_split(self.ranks)[rank] for t in (self.x, self.ids, self.weights))

    def rows_of_rank(self, rank: int) -> torch.Tensor:
        return self.x[self.token_of_row.split(self.rows_per_rank)[rank]]

    def returned_rows(self) -> torch.Tensor:
        """All ranks' rows end to end, as they come back."""
        return torch.cat([marked(self.rows_of_rank(rank), rank) for rank in range(self.ranks)])

    def sums(self) -> torch.Tensor:
        """Of the rows that each of a token's ranks has marked."""
        ranks = torch.arange(self.ranks, device=self.x.device)
        return self._times(marked((self.rows_of_token >= 0)[..., None].float(), ranks))

    def sums_by_expert(self) -> torch.Tensor:
        """Of the rows that each of a token's experts has marked."""
        return self._times(marked((self.ids >= 0)[..., None].float(), self.ids))

    def _times(self, factors: torch.Tensor) -> torch.Tensor:
        return (self.x * factors.sum(1)).to(self.x.dtype)


def gather_rows(x: torch.Tensor, token_of_row: torch.Tensor) -> torch.Tensor:
    """Dispatch, given the routing worked out and with no rank to wait for."""
    return x[token_of_row]


def sum_rows(rows: torch.Tensor, rows_of_token: torch.Tensor) -> torch.Tensor:
    """Combine, likewise."""
    total = sum(torch.where(row[:, None] >= 0, rows[row].float(), 0) for row in rows_of_token.T)
    return torch.as_tensor(total).to(rows.dtype)
