"""Low-latency mode: a slab for each expert, for decode. No call waits for the host."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from torch import Tensor

import ferry_ep
from ferry_ep import raw

from ._checks import require
from ._member import Member
from ._rows import Rows
from ._streams import run_aside
from .utils import EventOverlap

TRACKS = 2
Hook = Callable[[], None]


class Slabs:
    """The window for one shape of call. It never moves, because graphs hold its address."""

    def __init__(self, tracks: list[raw.Exchange]) -> None:
        self.tracks = tracks
        self.start_turns()

    def start_turns(self) -> None:
        """Calls take the tracks in turn, so that all ranks and all replays of a graph agree."""
        self._turns = cycle(self.tracks)

    def take_turn(self, asynchronous: bool, hooked: bool) -> raw.Exchange:
        if asynchronous and hooked:
            raise ferry_ep.InvalidError("async_finish and return_recv_hook exclude each other.")
        return next(self._turns)


@dataclass(eq=False, slots=True)
class LowLatencyHandle:
    slabs: Slabs
    plan: raw.Plan
    ids: Tensor


class LowLatency:
    def __init__(self, member: Member, masks: bool) -> None:
        self._member, self._masks = member, masks
        self._slabs: dict[tuple[int, int, int, int], Slabs] = {}

    def slabs(self, x: Tensor, top_k: int, max_tokens: int, experts: int) -> Slabs:
        key = x.shape[1], experts, top_k, max_tokens
        if key not in self._slabs:
            config = ferry_ep.Config(
                *key[:3],
                max_tokens=max_tokens,
                exact=True,
                mode="latency",
                tracks=TRACKS,
                mask_dead_ranks=self._masks,
            )
            self._slabs[key] = Slabs(self._member.open(x.device, config))
        return self._slabs[key]

    def masking_windows(self) -> list[Slabs]:
        require(self._masks, "ranks are masked only in a Buffer made with enable_shrink=True.")
        return list(self._slabs.values())

    def dispatch(
        self,
        slabs: Slabs,
        x: Tensor,
        ids: Tensor,
        cast: ferry_ep.Cast | None,
        statistics: tuple[Tensor | None, Tensor | None],
        asynchronous: bool,
        hooked: bool,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        track, (loads, waits) = slabs.take_turn(asynchronous, hooked), statistics
        # A payload, a routing and a delivery, as plain tuples to spare the host.
        sent: Any = (x, None, cast), (ids, None), ("padded", 1, True, False, True, loads, waits)
        event = hook = None
        if hooked:
            got, plan, hook = track.start_dispatch(*sent)
        elif asynchronous:
            (got, plan), event = run_aside(self._member, track, track.dispatch, sent)
        else:
            got, plan = track.dispatch(*sent)
        rows = got.rows if got.scales is None else (got.rows, got.scales)
        return rows, got.counts, LowLatencyHandle(slabs, plan, ids), EventOverlap(event), hook

    def combine(
        self,
        x: Tensor,
        weights: Tensor,
        handle: LowLatencyHandle,
        out: Tensor,
        waits: Tensor | None,
        asynchronous: bool,
        hooked: bool,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        track = handle.slabs.take_turn(asynchronous, hooked)
        # Likewise an exact combine, its plan, and where it writes.
        sent = (x, False, True, None), handle.plan, (out, None, weights, None, waits)
        event = hook = None
        if hooked:
            hook = track.start_combine(*sent)
        elif asynchronous:
            _, event = run_aside(self._member, track, track.combine_into, sent)
        else:
            track.combine_into(*sent)
        return out, EventOverlap(event), hook
