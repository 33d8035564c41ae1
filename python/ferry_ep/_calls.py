"""Whole calls that allocate their results. They take only what a torch operator can take."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import raw
from ._named import NamedExchange
from ._reports import Counts
from .raw import aligned

# What the host has read of the dispatch in a plan's storage. Between nodes, a later call would
# otherwise wait to read it again.
_KNOWN_SIZES = WeakIdKeyDictionary()
# By a plan call's storage: its `Counts` or, until they are read, the `raw.Plan` that they are
# reported to. With any other, the host would wait for all that has been queued since.
_EARLY = WeakIdKeyDictionary()


def dispatch(
    exchange: NamedExchange,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    cast: Any,
    delivery: raw.Delivery,
) -> tuple[raw.Received, raw.Plan]:
    exchange.check_shape()
    routing = ids.contiguous(), None if weights is None else weights.contiguous()
    received, plan = exchange.raw.dispatch((aligned(rows), scales, cast), routing, delivery)
    keep_sizes(exchange, plan)
    return received, plan


def plan(
    exchange: NamedExchange, layout: Any, align: int, ids: Tensor, weights: Tensor | None
) -> Tensor:
    """Makes a plan call, and returns the plan's bytes."""
    exchange.check_shape()
    new = exchange.raw.new_plan(layout, align)
    exchange.raw.plan_into(
        (ids.contiguous(), None if weights is None else weights.contiguous()), new
    )
    memory = new.memory
    keep_sizes(exchange, new)
    # Each replay of a graph has counts of its own.
    if not raw.is_capturing(memory.device):
        new._release_memory()
        _EARLY[memory.untyped_storage()] = new
    return memory


def keep_sizes(exchange: NamedExchange, plan: raw.Plan) -> None:
    if exchange.spans_nodes:
        _KNOWN_SIZES[plan.memory.untyped_storage()] = plan._known_sizes


def counts(exchange: NamedExchange, plan: raw.Plan) -> Counts:
    storage = plan.memory.untyped_storage()
    early = _EARLY.get(storage)
    if early is None:
        return exchange.raw.counts(plan)
    if isinstance(early, raw.Plan):
        early = _EARLY[storage] = exchange.raw.counts(early)
    return early


def redispatch(
    exchange: NamedExchange,
    plan: raw.Plan,
    payload: raw.Payload,
    routing: raw.Routing,
    delivery: raw.Delivery,
) -> raw.Received:
    """`routing` is that of the plan call. Only its shapes and types are read."""
    layout, align, worst_case, pads = delivery[:4]
    worst_case = worst_case or layout == "padded"
    rows = exchange.raw.max_rows(layout, align) if worst_case else counts(exchange, plan).rows
    payload = payload._replace(rows=aligned(payload.rows))
    # The rows past the plan's are no padding of its own, so no step zeroes them.
    got = exchange.raw.new_received(
        payload, routing, plan, rows, counts=True, zeroed=pads and worst_case
    )
    exchange.raw.redispatch_into(
        payload, plan, raw.Inbox(*got, zero_padding=pads and not worst_case)
    )
    return got


def reopen(
    exchange: NamedExchange,
    layout: Any,
    align: int,
    memory: Tensor,
    routed: list[int],
    room: list[int] | None = None,
) -> raw.Plan:
    """The plan that a dispatch with ids of the shape `routed` left in `memory`, full unless it has a `room`."""
    exchange.check_shape()
    known = _KNOWN_SIZES.get(memory.untyped_storage()) if exchange.spans_nodes else None
    return exchange.raw._plan_in(memory, layout, align, routed, known, room)


def combine(
    exchange: NamedExchange,
    plan: raw.Plan,
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    gradients: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    in_place: bool = False,
) -> Tensor:
    """`gradients` are a value for each received weight, and the tensor to carry them back to."""
    sums = rows.new_empty(plan.tokens, rows.shape[-1])
    weighted = False if weights is None else weights.contiguous()
    # A `raw.Combine` and a `raw.Combined`, as plain tuples to spare the host.
    combine = None if in_place else aligned(rows), weighted, exchange.config.exact, gradients[0]
    combined = sums, None if bias is None else aligned(bias), None, gradients[1], None
    exchange.raw.combine_into(combine, plan, combined)
    return sums
