"""What each column of a table holds, by its name."""

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilemoe._files import brief
from tilemoe.routing.recording import MAX_TOPK, too_wide

# Unnamed weights may follow the ids, and are told from them only by their values.
MAX_ID_COLUMNS = 2 * MAX_TOPK

_DIGITS, _PUNCTUATION = re.compile(r"\d+"), re.compile(r"[\W_]")

_INDEX = "(id|idx|index|no|num|number)?"
LAYER = re.compile(f"(moe)?layer({_INDEX}|name)")

# The first match decides. A name that matches none is "unknown".
_KINDS = {
    "layer": LAYER,
    "token": re.compile(f"(tok|token){_INDEX}|(token|input)ids|(token)?(pos|position)"),
    "batch": re.compile(f"(batch|step|req|request|seq|sequence|sample){_INDEX}"),
    "index": re.compile(r"(unnamed\d*|id|idx|index|no|row|line)?"),
    "slot": re.compile(r"k(idx|index)?"),
    # Beside ids it is a slot, and otherwise the id.
    "choice": re.compile(r"(slot|choice)(idx|index)?"),
    # How often the row occurred.
    "repeats": re.compile(r"counts?|cnt|freq|frequency|occurrences|hits"),
    # Beside a single id, how many tokens that expert had.
    "load": re.compile(
        r".*(counts?|cnt|totals?|loads?|usage|tokens(per.*)?|freq|frequency|hits)\d*"
    ),
    "other": re.compile(
        r"topk|num.*|(n|total)experts|rank|gpu|time|timestamp"
        r"|.*expert.*(rank|gpu|device|node|group|capacity|size|time|latency|mask|offset)"
    ),
    "weight": re.compile(
        r".*(weight|prob|score|gate).*|[wp]\d+|(experts?|topk)\d*(val.*|logit.*|coef.*|[wp]\d*)"
    ),
    "id": re.compile(r".*(expert|topk).*|(e|k|ids?|top|choice|slot|route)?\d+|ids"),
}
_PLAIN_IDS = re.compile(r"(topk|experts?)(ids?|idx|index|indices)?|ids")
_MAY_BE_IDS = re.compile(r"id|idx|index|topk|k|num|unnamed\d*")  # As a table's only column.
_ORDINAL = re.compile(r".*(\d|first|second|third|fourth|primary|backup).*|.*expert[a-h]")
_NUMBERED_LAYER = re.compile(
    r"(?:layer|^l(?!\d+$))(\d{1,9})(?:$|[ekw]\d|.*(expert|top|weight|prob|score))"
)


@dataclass
class Columns:
    """Their indices, from 0."""

    ids: list[int]
    weights: list[int] = field(default_factory=list)
    names: Sequence[str] = ()
    kinds: Sequence[str] = ()
    are_ids_named: bool = False

    def of_kind(self, *kinds: str) -> list[int]:
        return [column for column, kind in enumerate(self.kinds) if kind in kinds]

    def labels(self) -> list[int]:
        """Those whose cells say what a row stands for."""
        kinds = "layer", "token", "batch", "index", "slot", "choice", "repeats", "load"
        return self.of_kind(*kinds) + self.of_kind("unknown")[:1]

    def ignored(self) -> list[str]:
        used = {*self.ids, *self.weights}
        return [name for column, name in enumerate(self.names) if name and column not in used]


def letters(name: str) -> str:
    """The name in lower case and without punctuation."""
    return _PUNCTUATION.sub("", name[:100].lower())


@functools.lru_cache(256)
def _kind_of_word(word: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(word)), "unknown")


def kind_of(name: str) -> str:
    return _kind_of_word(_DIGITS.sub("0", letters(name)))  # Numbered columns share one look-up.


def layer_of(name: str) -> int | None:
    """The layer of a column such as `layer3_expert0`."""
    found = _NUMBERED_LAYER.search(letters(name))
    return int(found[1]) if found else None


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", name)]


def _refuse_misspelt(names: Sequence[str], kinds: Sequence[str]) -> None:
    pairs = list(zip(names, kinds, strict=True))
    known = {letters(name): name for name, kind in pairs if kind in ("id", "weight")}
    models = [*known, "topkids", "topkweights", "weight", "expert"]
    for name in (name for name, kind in pairs if kind == "unknown"):
        if close := difflib.get_close_matches(letters(name), models, 1, 0.7):
            like = known.get(close[0], close[0])
            raise ValueError(f"unknown column {name!r}; did you mean one like {like!r}?")


def find_rivals(names: list[str]) -> tuple[str, str] | None:
    """Two of these columns of ids that are not a token's first, second, … choice."""
    numbered = [name for name in names if _numbers_in(name)]
    plain = [name for name in names if _PLAIN_IDS.fullmatch(letters(name))]
    for sure in numbered if len(numbered) > 1 else plain:
        for other in names:
            is_alike = re.sub(r"\d", "", letters(other)) == re.sub(r"\d", "", letters(sure))
            same_choice = other in numbered and _numbers_in(other) == _numbers_in(sure)
            if not is_alike and (same_choice or not _ORDINAL.fullmatch(letters(other))):
                return sure, other
    return None


def by_names(names: Sequence[str]) -> Columns:
    """Raises a ValueError if they do not say where the ids are."""
    kinds = [kind_of(name) for name in names]
    are_ids_named = "id" in kinds
    if not are_ids_named:
        is_alone = len(kinds) == 1 and _MAY_BE_IDS.fullmatch(letters(names[0]))
        spare = "unknown" if "unknown" in kinds else "choice"
        kinds = ["id" if is_alone or kind == spare else kind for kind in kinds]
    if "id" not in kinds:
        raise ValueError(f"no column of {brief(names)} holds ids; name those expert_0, expert_1, …")

    def of_kind(wanted: str) -> list[int]:
        """In the order of the numbers in their names, so that ids and weights pair up."""
        found = [column for column, kind in enumerate(kinds) if kind == wanted]
        return sorted(found, key=lambda column: _numbers_in(names[column]))

    ids, weights = of_kind("id"), of_kind("weight")
    if len(ids) > MAX_ID_COLUMNS:
        raise ValueError(too_wide(len(ids)))
    if len(weights) <= MAX_TOPK:  # More are refused at the first row.
        _refuse_misspelt(names, kinds)
    return Columns(ids, weights, names, kinds, are_ids_named)
