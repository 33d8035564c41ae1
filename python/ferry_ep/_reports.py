"""What an exchange says of its calls."""

from dataclasses import dataclass, field
from typing import Literal

from .config import Mode


@dataclass(frozen=True, eq=False)
class Counts:
    """How many rows a dispatch brought."""

    rows: int
    """Rows in the layout, padding included."""
    per_expert: list[int]
    """By local expert: its real rows or, by rank, the slots that name it."""
    offsets: list[int]
    """By local expert, its first row, and then `rows`. Empty by rank."""
    per_rank: list[int]
    """By source rank: how many of its tokens came here."""


@dataclass(frozen=True, eq=False)
class Contents:
    """The tokens that one dispatch brought.

    A list by slot has `top_k` entries for each token, and -1 for a slot whose expert is elsewhere.
    """

    homes: list[int]
    """For each token, in order of source rank and token: that rank."""
    tokens: list[int]
    """Its number there."""
    experts: list[int]
    """By slot of those tokens: its local expert."""
    rows: list[int]
    """The same slots' received rows."""


@dataclass(frozen=True)
class Transport:
    """How one rank's bytes reach the other nodes."""

    name: Literal["nccl", "fabric"]
    provider: str
    """Such as `IB`, `Socket`, `efa` or `tcp`. For NCCL ferry goes by its variables and the devices."""
    staged: bool
    """Whether a GPU's rows pass through host memory on their way."""


@dataclass(frozen=True)
class Path:
    """How one call runs, and why. The choices follow the implementation, and may change with it."""

    call: Literal["dispatch", "plan", "redispatch", "combine"]
    mode: Mode
    sms: int | None
    """The most SMs that the call holds on the caller's stream, if that is a GPU's."""
    kernels: list[str]
    """Those that it launches, in order."""
    choices: dict[str, str]
    """The decisions that bear on it, such as `{"steps": "overlapped"}`."""
    reasons: dict[str, str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text
