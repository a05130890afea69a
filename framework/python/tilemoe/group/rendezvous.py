"""How ranks meet to make something together: all-gathers with a deadline, through a store.

A collective of the process group could not say who is missing, nor be given up without harm to the
caller's own collectives. So each rank writes its part to the process group's store, and all read
one verdict: every part, from the last rank to come, or an error, from the first rank to give up.
"""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from tilemoe.errors import Error, InvalidArgumentError, MismatchError, RankTimeoutError
from tilemoe.group import waiting

_POLL_S = 0.01
_STORE_GRACE_S = 2.0  # For the store to answer once the deadline has passed.
_INTERRUPTED_GRACE_S = 0.5
# Between all-gathers ranks start their devices, which a short timeout is not meant to cover.
LEAST_STEP_S = 4.0


class Rendezvous:
    """Within `with`, whatever fails on one rank is raised by the others' next `gather`."""

    def __init__(self, what: str, process_group: Any) -> None:
        self._what, self._given = what, process_group
        self._step = 0
        self.failed = False  # Whether all ranks can know it already.
        self._deadline, self._grace_s = 0.0, _STORE_GRACE_S

    @functools.cached_property
    def process_group(self) -> Any:
        if not dist.is_initialized():
            raise InvalidArgumentError(
                f"{self._what}: torch.distributed is not initialised; "
                "for ranks in one process use LocalGroup"
            )
        if dist.get_rank(self._given) < 0:
            raise InvalidArgumentError(f"{self._what}: this process is not in the process group")
        return self._given or dist.group.WORLD

    @property
    def rank(self) -> int:
        return dist.get_rank(self.process_group)

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.process_group)

    def gather(self, mine: Any, timeout_s: float) -> list[Any]:
        timeout_s = max(timeout_s, LEAST_STEP_S) if self._step else timeout_s
        self._deadline = time.monotonic() + timeout_s
        verdict = self._by_collective(mine) if self._store is None else self._meet(mine, timeout_s)
        self._step += 1
        if isinstance(verdict, Error):
            self.failed = True
            raise verdict
        return verdict

    def store_for(self, name: str) -> Any:
        """A part of the process group's store that no other meeting uses."""
        return dist.PrefixStore(f"{self._meeting}/{name}", self._store)  # type: ignore[attr-defined]

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or self.failed:
            return
        with contextlib.suppress(Error):
            self._deadline = time.monotonic()
            if not isinstance(error, Exception):
                self._grace_s = _INTERRUPTED_GRACE_S
            if self._store is not None:
                self._decide(self._for_others(error))

    def _for_others(self, error: BaseException) -> Error:
        if isinstance(error, Error):
            return type(error)(f"{error} (on rank {self.rank})")
        kind = Error if isinstance(error, Exception) else RankTimeoutError
        return kind(f"{self._what}: rank {self.rank} broke off with {error!r}")

    def _meet(self, mine: Any, timeout_s: float) -> list[Any] | Error:
        store, parts = self._store, [self._key(rank) for rank in range(self.ranks)]
        self._ask(store.set, parts[self.rank], pickle.dumps(mine))
        if self._ask(store.add, self._key("arrived"), 1) < self.ranks:
            while time.monotonic() < self._deadline:
                if (verdict := self._verdict(self._key("verdict"))) is not None:
                    return verdict
                time.sleep(_POLL_S)
            late = [rank for rank, key in enumerate(parts) if not self._ask(store.check, [key])]
            if late:
                names = ", ".join(f"rank {rank}" for rank in late)
                cause = f"rank {self.rank} timed out after {timeout_s:g} s waiting for {names}"
                return self._decide(RankTimeoutError(f"{self._what}: {cause} to join"))
        return self._decide([pickle.loads(part) for part in self._ask(store.multi_get, parts)])

    def _by_collective(self, mine: Any) -> list[Any]:
        """MPI's process groups have no store."""
        parts = [None] * self.ranks
        self._ask(dist.all_gather_object, parts, mine, self.process_group)
        return parts

    def _decide(self, verdict: list[Any] | Error) -> list[Any] | Error:
        """Gives the verdict that holds, which is the first."""
        held = self._ask(self._store.compare_set, self._key("verdict"), "", pickle.dumps(verdict))
        first: list[Any] | Error = pickle.loads(held)
        return first

    def _verdict(self, key: str) -> list[Any] | Error | None:
        found = self._ask(self._store.check, [key])
        return pickle.loads(self._ask(self._store.get, key)) if found else None

    def _key(self, name: object) -> str:
        return f"{self._meeting}/{self._step}/{name}"

    @functools.cached_property
    def _store(self) -> Any:
        return self.process_group.get_group_store()

    @functools.cached_property
    def _meeting(self) -> str:
        """Ranks count their meetings. One that the others gave up on before this rank came is
        skipped, so that all are in step again whether or not the late rank ever came to it."""
        prefix = f"tilemoe/{self._what}/{self.ranks}"
        while True:
            number = self._ask(self._store.add, f"{prefix}/meetings/{self.rank}", 1)
            if not isinstance(self._verdict(f"{prefix}/{number}/0/verdict"), RankTimeoutError):
                return f"{prefix}/{number}"

    def _ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """The store's server is usually rank 0, which may itself have stopped."""
        seconds = max(self._deadline - time.monotonic(), 0) + self._grace_s
        try:
            return waiting.at_most(seconds, functools.partial(call, *arguments))
        except (RuntimeError, TimeoutError) as error:
            self.failed = True
            raise RankTimeoutError(
                f"{self._what}: rank {self.rank} lost the process group's store: {error}"
            ) from None


def require_equal(what: str, by_rank: Sequence[Mapping[str, Any]]) -> None:
    for rank, settings in enumerate(by_rank):
        for name, value in settings.items():
            if value != (first := by_rank[0][name]):
                cause = f"rank 0 has {first}, rank {rank} has {value}".replace("torch.", "")
                raise MismatchError(f"{what}: ranks disagree on {name}: {cause}")
