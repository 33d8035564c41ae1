"""Normal mode: one row for each token and rank, for training and prefill."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ferry_ep import InvalidError, raw

from . import _rows
from ._checks import require
from ._indexing import Arrivals, LazyTuple
from ._shapes import ANY_TOKENS, MOST_TOKENS, Kind, Shape, round_up, token_limit
from ._state import BufferState, default_device
from ._window import Window

# Enough for the weights' gradients at any top-k.
GRADIENT_BYTES = 128
Dispatched = tuple[raw.Received, raw.Plan, list[int]]


@dataclass(eq=False, slots=True)
class NormalHandle(LazyTuple):
    window: Window
    shape: Shape
    plan: raw.Plan
    rows: int
    zeroes: bool
    """It has rows past the real ones, and autograd was recording."""
    is_token_in_rank: Tensor | None

    def _items(self) -> list[Callable[[], Any] | None]:
        state = self.window.state

        def arrivals() -> Arrivals:
            return Arrivals.of(self.window, self.plan)

        def ends() -> Tensor:
            return arrivals().homes.bincount(minlength=state.ranks).cumsum(0, dtype=torch.int32)

        def in_rank() -> Tensor | None:
            return self.is_token_in_rank

        if state.spans_nodes:
            return [in_rank, None, None, None, None, None, ends, None, None, None]
        matrix, tokens = lambda: ends()[:, None].repeat(1, state.ranks), lambda: arrivals().tokens
        return [matrix, None, None, tokens, in_rank, None]


class Normal:
    def __init__(self, state: BufferState, kind: Kind, size: int) -> None:
        self._state, self.window = state, Window(state, kind, size, "num_nvl_bytes")
        self._first_tokens: int | None = None
        """Between nodes, the most that any rank had in the first call with a worst case."""
        # Making it later could break a capture.
        _counter(default_device())

    def layout(self, ids: Tensor, experts: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Tokens for each rank and node, slots for each expert, and each token's ranks."""
        state, device = self._state, ids.device
        if ids.dtype is not torch.int64 and ids.dtype is not torch.int32:
            ids = ids.long()
        per_rank, per_expert, in_rank = _counter(device).count(
            ids.contiguous(), experts, state.ranks
        )
        per_node = None
        if state.spans_nodes:
            in_node = (in_rank[:, :, None] & _nodes(tuple(state.node_of), device)).any(1)
            per_node = in_node.sum(0, dtype=torch.int32)
        return per_rank, per_node, per_expert, in_rank

    def dispatch(
        self, payload: raw.Payload, routing: raw.Routing, experts: int, worst: int, sms: int
    ) -> tuple[raw.Received, list[int], NormalHandle]:
        """With `worst` rows, the host does not wait and there are no counts."""
        payload, window = _rows.aligned(payload), self.window
        if not worst and raw.is_capturing(payload.rows.device):
            raise InvalidError("to capture dispatch in a graph, give num_worst_tokens.")
        shape = Shape(experts, ANY_TOKENS, routing.ids.shape[1], 16, GRADIENT_BYTES)
        shape, zeroes = shape.sending(*payload[:2]), bool(worst) and raw.is_recording()
        if worst and self._state.spans_nodes:
            shape = shape._replace(tokens=self._fixed_tokens(payload.rows, worst), fixed=True)
            exchange = window.fit(shape, payload.rows)
            exchange.set_sms(sms)
            done = exchange.plan_and_dispatch(payload, routing, worst, zeroes)
        else:
            done = _dispatch_any(window, shape, payload, routing, worst, zeroes, sms)
        assert done is not None
        got, plan, counts = done
        return got, counts, NormalHandle(window, shape, plan, got.rows.shape[0], zeroes, None)

    def routing_by_rank(self, in_rank: Tensor, experts: int) -> raw.Routing:
        """Ids that send each token to the ranks that it is marked for."""
        count = self._state.ranks
        require(in_rank.shape[1] == count <= experts, "is_token_in_rank needs a column a rank.")
        ranks = torch.arange(count, device=in_rank.device)
        firsts = ranks * (experts // count) + ranks.clamp(max=experts % count)
        return raw.Routing(torch.where(in_rank, firsts, -1))

    def own_totals(self, per_expert: Tensor) -> list[int]:
        """The sums of every rank's counts, for this rank's experts."""
        everyone = self._all_gather(per_expert.device, per_expert.tolist())
        rank_of = raw.contiguous_placement(len(per_expert), self._state.ranks)
        totals = zip(map(sum, zip(*everyone, strict=True)), rank_of, strict=True)
        return [total for total, rank in totals if rank == self._state.rank]

    def _fixed_tokens(self, rows: Tensor, worst: int) -> int:
        """The size of the messages: a rank's share of the worst case, unless the first call had more."""
        share = -(-worst // self._state.ranks)
        if self._first_tokens is None and not raw.is_capturing(rows.device):
            (most,) = max(self._all_gather(rows.device, [len(rows)]))
            self._first_tokens = most * (most > share)
        tokens = max(share, self._first_tokens or 0)
        require(
            len(rows) <= tokens,
            f"there are {len(rows)} tokens, and between nodes num_worst_tokens makes room for {tokens} a rank.\n"
            "Raise num_worst_tokens on every rank.",
        )
        return tokens

    def _all_gather(self, device: torch.device, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, through one expert on each rank.

        Unlike the caller's process group, this has ferry's deadline and takes microseconds.
        """
        ranks, length = self._state.ranks, round_up(len(numbers), 4)
        if ranks == 1:
            return [numbers]
        own = torch.tensor(numbers + [0] * (length - len(numbers)), dtype=torch.int32, device="cpu")
        rows = own.repeat(ranks, 1).to(device, non_blocking=True)
        exchange = self.window.fit(Shape(ranks, ranks, 1, 4 * length), rows)
        routing = raw.Routing(torch.arange(ranks, device=device)[:, None])
        plan, everyone = exchange.new_plan("by-rank"), torch.empty_like(rows)
        exchange.dispatch_into(raw.Payload(rows), routing, plan, raw.Inbox(everyone))
        exchange.synchronize()
        return [theirs[: len(numbers)] for theirs in everyone.tolist()]


def _dispatch_any(
    window: Window,
    shape: Shape,
    payload: raw.Payload,
    routing: raw.Routing,
    worst: int,
    zeroes: bool,
    sms: int,
) -> Dispatched | None:
    """A rank with too many tokens for the window sends just its limit, and so makes all ranks grow."""
    rows, ranks = payload.rows, window.kind.ranks
    if (tokens := rows.shape[0]) > MOST_TOKENS:
        raise InvalidError(
            f"there are {tokens} tokens, and a rank can dispatch {MOST_TOKENS} at once.\n"
            "Split the batch."
        )
    while True:
        exchange, limit = (
            window.fit(shape, rows),
            token_limit(window.kind, shape.top_k, window.size),
        )
        exchange.set_sms(sms)
        if not worst:
            sent = (payload, routing) if tokens < limit else _first(limit, payload, routing)
            if done := exchange.plan_and_dispatch(sent[0], sent[1], zeroed=zeroes, below_most=True):
                return done
        elif min(worst // ranks, MOST_TOKENS) < limit:
            if tokens >= limit:
                raise InvalidError(
                    f"there are {tokens} tokens, and the window has room for {limit - 1} a rank.\n"
                    "Raise num_nvl_bytes on every rank."
                )
            return exchange.plan_and_dispatch(payload, routing, worst, zeroes)
        window.grow(rows.device)


def _first(tokens: int, payload: raw.Payload, routing: raw.Routing) -> tuple[Any, Any]:
    first = [it if it is None else it[:tokens] for it in (*payload[:2], *routing)]
    return (*first[:2], None), tuple(first[2:])


def redispatch(payload: raw.Payload, handle: NormalHandle, sms: int) -> raw.Received:
    exchange = handle.window.fit(handle.shape.sending(*payload[:2]), payload.rows)
    exchange.set_sms(sms)
    payload = _rows.aligned(payload)
    got = exchange.new_received(payload, None, handle.plan, handle.rows, zeroed=handle.zeroes)
    exchange.redispatch_into(payload, handle.plan, raw.Inbox(*got))
    return got


def combine(x: Tensor, handle: NormalHandle, sms: int, bias: raw.Bias = None) -> Tensor:
    exchange = handle.window.fit(handle.shape.returning(x), x)
    exchange.set_sms(sms)
    combined = raw.Combined(x.new_empty(handle.plan.tokens, x.shape[1]), _rows.aligned_bias(bias))
    exchange.combine_into(raw.Combine(raw.aligned(x)), handle.plan, combined)
    return combined.rows


def combine_weights(weights: Tensor, handle: NormalHandle, sms: int) -> Tensor:
    """Each column is summed over the ranks, whichever of them has the slot: so these are rows."""
    top_k = weights.shape[1]
    sums = combine(F.pad(weights, (0, -top_k % 4)).contiguous(), handle, sms)
    return sums[:, :top_k].contiguous()


_counter = cache(raw.LocalCounter)


@cache
def _nodes(node_of: tuple[int, ...], device: torch.device) -> Tensor:
    """By rank and node, whether the one is on the other."""
    nodes = range(max(node_of) + 1)
    return torch.tensor([[own == node for node in nodes] for own in node_of], device=device)
