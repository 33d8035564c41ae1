"""Low-latency mode: a slab for each expert, for decode. No call waits for the host."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import ferry_ep
from ferry_ep import raw

from ._checks import require
from ._indexing import Arrivals, LazyTuple
from ._shapes import ANY_SHAPE, MOST_TOP_K, NODES_TOP_K, Kind, Shape, size_for
from ._state import LOG, BufferState
from ._streams import run_aside
from ._window import Window
from .utils import EventOverlap

TRACKS = 2
Hook = Callable[[], None]


@lru_cache(maxsize=1024)
def shape_of(hidden: int, experts: int, top_k: int, tokens: int, exact: bool = True) -> Shape:
    shape = Shape(experts, tokens, top_k, exact=exact, whole=True, late_weights=not exact)
    return shape.of_hidden(hidden)


def _kind(ranks: int, masks: bool = False) -> Kind:
    """Between nodes its shapes need not be exact: each other node then sums its rows of a token, and sends one."""
    return Kind(
        ranks, "latency", TRACKS, masks, first=ANY_SHAPE._replace(exact=True, late_weights=True)
    )


def _in_place(shape: Shape, hidden: int, ranks: int) -> Shape:
    """Its rows lie in the lent region alone."""
    slabs = -(-shape.experts // ranks) * ranks * shape.tokens
    return Shape(*shape[:3])._replace(whole=True, lent_bytes=2 * slabs * hidden)


def size_hint(tokens: int, hidden: int, ranks: int, experts: int, zero_copy: bool) -> int:
    sizes = []
    for kind in _kind(ranks).for_hints(NODES_TOP_K, _wants_exact()):
        top_k = NODES_TOP_K if kind.node_of else MOST_TOP_K
        shape = shape_of(hidden, experts, top_k, max(tokens, 1), kind.first.exact)
        sizes.append(size_for(kind, shape))
        if zero_copy and not kind.node_of:
            sizes.append(size_for(kind, _in_place(shape, hidden, ranks)))
    return max(sizes)


def _wants_exact() -> bool:
    value = os.environ.get("FERRY_EXACT_LOW_LATENCY", "0")
    require(value in ("0", "1"), f"FERRY_EXACT_LOW_LATENCY is {value!r}, not 0 or 1.")
    return value == "1"


class LowLatency:
    """A buffer's two tracks. Calls take them in turn, so that all ranks and all replays agree."""

    def __init__(self, state: BufferState, size: int) -> None:
        kind = _kind(state.ranks, state.masks).on(state.node_of, NODES_TOP_K, _wants_exact())
        self.state, self.window = state, Window(state, kind, size, "num_rdma_bytes")
        self.calls = 0
        self._next_rows: tuple[int, Tensor, Shape | None] | None = None
        """For zero copy: the call that they are for, and their shape if they lie in the window."""
        self._warn_once = cache(LOG.warning)

    def call(
        self,
        shape: Shape,
        like: Tensor,
        method: Callable[..., Any],
        sent: tuple[Any, ...],
        asynchronous: bool,
        hooked: bool,
    ) -> tuple[Any, EventOverlap]:
        if asynchronous and hooked:
            raise ferry_ep.InvalidError("async_finish and return_recv_hook exclude each other.")
        track = self.window.fit(shape, like, self.calls % TRACKS)
        self.calls += 1
        try:
            if asynchronous:
                results, event = run_aside(self.state, track, method, sent)
                return results, EventOverlap(event)
            return method(track, *sent), EventOverlap()
        except BaseException:
            # Another rank may have refused the call before it chose a track.
            self.calls -= 1
            raise

    def lend(self, handle: "LowLatencyHandle") -> Tensor:
        """The bytes that the caller has given are not outgrown for this: any tensor gives the same sums."""
        window, like, sizes = self.window, handle.plan.memory, (*handle.slabs, handle.hidden)
        shape: Shape | None = _in_place(handle.shape, handle.hidden, self.state.ranks)
        if (
            shape
            and not self.state.spans_nodes
            and not self.state.masks
            and (not window.given or window.serves(shape, window.size))
        ):
            rows = window.fit(shape, like, self.calls % TRACKS).lend(torch.bfloat16, sizes)
        else:
            self._warn_once(
                "zero_copy copies the rows after all. It needs one node, no enable_shrink, and the "
                "num_rdma_bytes that get_low_latency_rdma_size_hint gives with zero_copy=True."
            )
            rows, shape = like.new_empty(sizes, dtype=torch.bfloat16), None
        self._next_rows = self.calls, rows, shape
        return rows

    def take_lent(self, shape: Shape) -> tuple[Shape, Tensor | None]:
        """The shape and the `Combine.rows` of a combine with zero copy."""
        lent, self._next_rows = self._next_rows, None
        if lent is None or lent[0] != self.calls:
            raise ferry_ep.InvalidError(
                "zero_copy needs get_next_low_latency_combine_buffer, with no other low-latency "
                "call in between."
            )
        _, rows, in_place = lent
        return (in_place, None) if in_place else (shape.returning(rows), rows)


@dataclass(eq=False, slots=True)
class LowLatencyHandle(LazyTuple):
    owner: LowLatency
    shape: Shape
    plan: raw.Plan
    hidden: int
    counts: Tensor

    @property
    def slabs(self) -> tuple[int, int]:
        return len(self.counts), self.owner.state.ranks * self.shape.tokens

    def _items(self) -> list[Callable[[], Any] | None]:
        sizes = self.shape.tokens, self.hidden, self.shape.experts
        return [self._source_tokens, self._runs, *(partial(int, size) for size in sizes)]

    def _by_row(self, field: str) -> Tensor:
        """For each row of the slabs, that of its arrival, or -1."""
        arrivals = Arrivals.of(self.owner.window, self.plan)
        here, values = arrivals.rows >= 0, arrivals.rows.new_full(self.slabs, -1)
        values.view(-1)[arrivals.rows[here]] = getattr(arrivals, field)[:, None].expand_as(here)[
            here
        ]
        return values

    def _source_tokens(self) -> Tensor:
        return self._by_row("tokens")

    def _runs(self) -> Tensor:
        homes = self._by_row("homes").long() + 1
        counts = homes.new_zeros(len(homes), self.owner.state.ranks + 1)
        counts = counts.scatter_add_(1, homes, torch.ones_like(homes))[:, 1:]
        return (counts.cumsum(1) - counts) << 32 | counts
