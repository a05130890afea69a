"""What the flag asks for."""

from dataclasses import dataclass, fields
from typing import Any

from tilemoe.errors import InvalidArgumentError


@dataclass(frozen=True)
class Options:
    """The parts that tilemoe supplies beside the experts."""

    router: bool = True
    exchange: bool = True


def options_of(config: Any) -> Options | None:
    """None for an engine without the flag, which may share a process with one that has it."""
    extras = config.additional_config
    asked = extras.get("tilemoe", False) if isinstance(extras, dict) else False
    if isinstance(asked, bool):
        return Options() if asked else None
    names = [field.name for field in fields(Options)]
    if isinstance(asked, dict) and all(k in names and type(v) is bool for k, v in asked.items()):
        return Options(**asked)
    raise InvalidArgumentError(
        f"additional_config: tilemoe is {asked!r}, "
        f"but must be true, false, or a mapping of {' and '.join(names)} to those"
    )
