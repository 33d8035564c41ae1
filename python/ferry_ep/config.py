"""What a caller declares at set-up, and the choices that a call has."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from . import _native

Mode = Literal["throughput", "latency"]
Layout = Literal["by-rank", "by-expert", "padded"]
Cast = Literal["fp8", "fp8-power-of-two", "fp8-ue8m0", "mxfp8", "nvfp4"]


@dataclass(frozen=True)
class Config:
    """The maxima of an exchange. Ranks must agree on all but `sms` and `timeout`."""

    hidden: int
    experts: int
    top_k: int
    _: KW_ONLY
    max_tokens: int = 4096
    """The most tokens that one rank dispatches in one call."""
    dispatch_bytes: int | None = None
    """The most bytes in a dispatched row and its scales. The default is `2 * hidden`."""
    combine_bytes: int | None = None
    """The most bytes in a combined row. The default is `2 * hidden`."""
    max_window_bytes: int | None = None
    """The most that a rank's window may take. If the maxima need more, rows stream through it.

    Such a window needs no masking, and refuses calls in halves.
    """
    reserved_bytes: int = 0
    """What it takes even if the maxima need less, so that `Exchange.reshape` has room."""
    lent_bytes: int = 0
    """The size of each track's region for `Exchange.lend`."""
    exact: bool = False
    """Every row travels back, and a token's sum is rounded once."""
    late_weights: bool = False
    """Room for `raw.Combined.weights` without `exact`. Between nodes one row then crosses for a token."""
    fixed_copies: int = 0
    """Slots, over all ranks, for the copies of experts in a placement."""
    spare_slots: int = 0
    """Slots on each rank for the copies that `Exchange.balance` makes. They are its last local experts."""
    copy_cost: int = 64
    """The fewest rows that such a copy is made for."""
    mode: Mode = "throughput"
    tracks: int = 1
    """How many calls can be in flight at once."""
    fixed_messages: bool = False
    """Over NCCL, or where rows stream between nodes, throughput mode sizes its messages for
    `max_tokens` and the host never waits."""
    mask_dead_ranks: bool = False
    """A rank that is late or has left is masked, and the others carry on. Nodes need libfabric."""
    sms: int | None = None
    """The most SMs that a track holds. The default is 16, or the whole GPU in latency mode."""
    timeout: float | None = None
    """Seconds that any wait in a call may last. The default is `FERRY_TIMEOUT`, or else 60."""

    def window_bytes(self, ranks: int | Sequence[int]) -> int:
        """The size of the largest window, on one node of so many `ranks` or given each one's node."""
        return _native.window_bytes(self, _node_of(ranks))

    def tokens_held(self, shape: "Config", ranks: int | Sequence[int]) -> int:
        """How many tokens at a time that window would hold in another shape, or 0 if none fit."""
        return _native.tokens_held(self, shape, _node_of(ranks))

    def _most_tokens(self, top_k: int, node_of: Sequence[int]) -> int:
        """The largest `max_tokens` that a window between nodes has room to route, and at least 1."""

        def is_too_many(tokens: int) -> bool:
            shape = replace(self, top_k=top_k, max_tokens=tokens, exact=False, late_weights=False)
            return not self.tokens_held(shape, node_of)

        return (
            bisect_left(
                range(2, min(1 << 19, (1 << 30) // top_k // len(node_of))), True, key=is_too_many
            )
            + 1
        )


def _node_of(ranks: int | Sequence[int]) -> Sequence[int]:
    return ranks if isinstance(ranks, Sequence) else [0] * ranks
