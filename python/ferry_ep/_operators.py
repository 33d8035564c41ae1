"""The calls as torch operators, for autograd and `torch.compile`. Each is the other's backward pass.

A plan passes between them as its bytes, beside the track's name, the layout, the alignment and the
shape of the ids. An operator cannot return None, so an empty tensor stands for it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from . import _calls, raw
from ._calls import Track

# Rows, scales, ids, weights, counts, offsets and the plan.
Arrivals = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _arrivals(received: raw.Received, plan: Tensor) -> Any:
    return *(plan.new_empty(0) if part is None else part for part in received), plan


@custom_op("ferry_ep::dispatch", mutates_args=())
def dispatch(
    track: str,
    layout: str,
    align: int,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    cast: str | None,
    worst_case: bool,
    zero_padding: bool,
) -> Arrivals:
    exchange, sent = Track.named(track).exchange, (rows, ids, weights, scales, cast)
    received, plan = _calls.dispatch(exchange, layout, align, *sent, worst_case, zero_padding)
    return _arrivals(received, plan.memory)


@custom_op("ferry_ep::combine", mutates_args=())
def combine(
    track: str,
    layout: str,
    align: int,
    plan: Tensor,
    routed: list[int],
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """`weights` are the plan's own, as they were received. Only the backward pass reads them."""
    own = Track.named(track)
    reopened = _calls.reopen(own, layout, align, plan, routed)
    return _calls.combine(own, reopened, rows, weights is not None, bias)


@custom_op("ferry_ep::dispatch_backward", mutates_args=())
def dispatch_backward(
    track: str,
    layout: str,
    align: int,
    plan: Tensor,
    routed: list[int],
    rows: Tensor,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    own = Track.named(track)
    slots = rows.new_empty(routed, dtype=torch.float32)
    gradients = (None, None) if weights is None else (weights.contiguous(), slots)
    reopened = _calls.reopen(own, layout, align, plan, routed)
    return _calls.combine(own, reopened, _aligned(rows), False, None, gradients), slots


@custom_op("ferry_ep::combine_backward", mutates_args=())
def combine_backward(
    track: str,
    layout: str,
    align: int,
    plan: Tensor,
    routed: list[int],
    sums: Tensor,
    shape: list[int],
) -> Tensor:
    own = Track.named(track)
    reopened, rows = _calls.reopen(own, layout, align, plan, routed), sums.new_zeros(shape)
    own.exchange.redispatch_into(raw.Payload(_aligned(sums)), reopened, raw.Inbox(rows))
    return rows


def _aligned(gradient: Tensor) -> Tensor:
    """Autograd may hand over any view, and the caller has no say in it."""
    gradient = gradient.contiguous()
    return gradient.clone() if gradient.data_ptr() % 16 else gradient


@dispatch.register_fake
def _(track: str, layout: Any, align: int, *arguments: Any) -> Arrivals:
    rows, ids, weights, scales, cast, worst_case, _ = arguments
    exchange = Track.named(track).exchange
    experts, values = exchange.local_experts, rows.shape[1]
    if layout == "padded":
        shape = [experts, exchange.max_rows(layout) // max(experts, 1)]
    elif worst_case:
        shape = [exchange.max_rows(layout, int(align))]
    else:
        shape = [torch.library.get_ctx().new_dynamic_size()]
    if cast is not None:
        word, block = (torch.int32, 512) if cast == "fp8-ue8m0" else (torch.float32, 128)
        scales = rows.new_empty(*shape, (values + block - 1) // block, dtype=word)
    elif scales is not None:
        scales = scales.new_empty(*shape, scales.shape[1])
    slots = ids.shape[1] if layout == "by-rank" else 1
    received = raw.Received(
        rows.new_empty(*shape, values, dtype=rows.dtype if cast is None else torch.float8_e4m3fn),
        scales,
        ids.new_empty(*shape, slots) if layout == "by-rank" else None,
        None if weights is None else weights.new_empty(*shape, slots),
        rows.new_empty(experts, dtype=torch.int32),
        rows.new_empty(experts + 1, dtype=torch.int32) if layout == "by-expert" else None,
    )
    return _arrivals(received, rows.new_empty(exchange.plan_bytes, dtype=torch.uint8))


@combine.register_fake
def _(*arguments: Any) -> Tensor:
    *_, (tokens, _), rows, _, _ = arguments
    return rows.new_empty((tokens, rows.shape[-1]))


@dispatch_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    *_, routed, rows, _ = arguments
    return rows.new_empty((routed[0], rows.shape[-1])), rows.new_empty(routed, dtype=torch.float32)


@combine_backward.register_fake
def _(*arguments: Any) -> Tensor:
    *_, sums, shape = arguments
    return sums.new_empty(shape)


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Arrivals) -> None:
    track, layout, align, _, ids, weights, *_ = inputs
    ctx.track, ctx.form, ctx.routed = Track.named(track), (track, layout, align), list(ids.shape)
    ctx.has_weights = weights is not None
    ctx.save_for_backward(output[-1])


def _reverse_dispatch(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights = gradients[0], gradients[3] if ctx.has_weights else None
    rows, slots = dispatch_backward(*ctx.form, *ctx.saved_tensors, ctx.routed, rows, weights)
    return None, None, None, rows, None, slots if ctx.has_weights else None, *[None] * 4


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    track, layout, align, plan, ctx.routed, rows, weights, bias = inputs
    ctx.track, ctx.form, ctx.shape = Track.named(track), (track, layout, align), list(rows.shape)
    ctx.has_bias = bias is not None
    ctx.save_for_backward(plan, weights, None if weights is None else rows)


def _reverse_combine(ctx: Any, sums: Tensor) -> tuple[Tensor | None, ...]:
    plan, weights, outputs = ctx.saved_tensors
    rows = combine_backward(*ctx.form, plan, ctx.routed, sums, ctx.shape)
    if weights is not None:
        wide = rows.float()
        rows, weights = (wide * weights).to(rows.dtype), (wide * outputs).sum(-1, keepdim=True)
    return *[None] * 5, rows, weights, sums if ctx.has_bias else None


dispatch.register_autograd(_reverse_dispatch, setup_context=_remember_dispatch)
combine.register_autograd(_reverse_combine, setup_context=_remember_combine)
