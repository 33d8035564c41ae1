"""A layer's experts and one batch's copies of them.

The copies' parameters are given up after the forward pass and fetched again for the backward one, so only
one layer's take memory at a time. The received weights pass through both functions below, which is
why the backward pass reaches those on every rank, and in one order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _copies, raw
from .._named import NamedExchange
from ._shared import SharedExchange
from ._tensors import call_with

Experts = Callable[[Tensor], Tensor]


@dataclass
class Copies:
    shared: SharedExchange
    exchange: Callable[[], NamedExchange]
    table: Tensor

    def run(
        self,
        experts: nn.Module,
        tensors: dict[str, Tensor],
        rows: Tensor,
        weights: Tensor,
        counts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Calls the experts with their own tensors, and again with the copies'."""
        weights, *both = _Fetched.apply(self, weights, *tensors.values())
        own, spare = both[: len(tensors)], both[len(tensors) :]
        own_counts, spare_counts = counts.tensor_split([self.shared.local_experts])
        of_own, of_spare = (dict(zip(tensors, it, strict=True)) for it in (own, spare))
        outputs = (_in_graph if raw.is_capturing(rows.device) else _apart)(
            lambda rows: call_with(experts, of_own, rows, own_counts),
            lambda rows: call_with(experts, of_spare, rows, spare_counts),
            rows,
            own_counts.sum(),
        )
        if weights.requires_grad:
            # A copy may have written to its buffers, so those stay.
            names = dict(experts.named_parameters(remove_duplicate=False))
            pairs = [pair for name, *pair in zip(tensors, own, spare, strict=True) if name in names]
            outputs, weights = _Released.apply(self, pairs, outputs, weights)
            for _, tensor in pairs:
                tensor.untyped_storage().resize_(0)
        return outputs, weights

    @contextmanager
    def backward(self) -> Iterator[raw.Exchange]:
        with self.shared.turn():
            exchange = self.exchange()
            with self.shared.backward():
                yield exchange.raw


def _apart(own: Experts, spare: Experts, rows: Tensor, height: Tensor) -> Tensor:
    """The first `height` rows are for the rank's own experts, which may change them in place."""
    first, rest = rows.unsafe_split_with_sizes([split := int(height), len(rows) - split])
    return torch.cat([own(first), spare(rest)]) if len(rest) else own(first)


def _in_graph(own: Experts, spare: Experts, rows: Tensor, height: Tensor) -> Tensor:
    """The host cannot read `height`. A row past the counts may get any gradient, so none passes on."""
    places = torch.arange(len(rows), device=rows.device)
    is_own, shifted = (places < height)[:, None], (places + height) % max(len(rows), 1)
    first, rest = own(rows.where(is_own, 0)), spare(rows.where(~is_own, 0)[shifted])
    return first.where(is_own, rest[(places - height) % max(len(rows), 1)])


class _Fetched(torch.autograd.Function):
    """Gives the link, the rank's own tensors, and then the copies'."""

    @staticmethod
    def forward(ctx: Any, copies: Copies, link: Tensor, *own: Tensor) -> tuple[Tensor, ...]:
        spare = [it.new_zeros(copies.shared.spare_slots, *it.shape[1:]) for it in own]
        for experts, slots in zip(own, spare, strict=True):
            _copies.fetch(copies.exchange().raw, experts, slots, copies.table)
        both, learns = [*(it.view_as(it) for it in own), *spare], ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(
            *(it for it, kept in zip(both, 2 * learns, strict=True) if not kept)
        )
        ctx.set_materialize_grads(False)
        ctx.copies, ctx.kinds = copies, [(it.shape, it.dtype) for it in both]
        return link.view_as(link), *both

    @staticmethod
    def backward(ctx: Any, link: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies, learns = ctx.copies, ctx.needs_input_grad[2:]

        def gradient(index: int) -> Tensor:
            given, (shape, dtype) = gradients[index], ctx.kinds[index]
            return link.new_zeros(shape, dtype=dtype) if given is None else given

        sums: list[Tensor | None] = [None] * len(learns)
        with copies.backward() as exchange, _copies.labelled(exchange, *learns):
            for index in filter(learns.__getitem__, range(len(learns))):
                # Autograd may have given the same tensor to another.
                sums[index] = own = gradient(index).clone(memory_format=torch.contiguous_format)
                _copies.add(exchange, gradient(len(learns) + index), own, copies.table)
        return None, link, *sums


class _Released(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, copies: Copies, pairs: Sequence[Sequence[Tensor]], *passed: Tensor
    ) -> tuple[Tensor, ...]:
        # Under a checkpoint these are then the tensors of the second pass.
        ctx.save_for_backward(*(it.detach() for pair in pairs for it in pair))
        ctx.copies = copies
        return tuple(it.view_as(it) for it in passed)

    @staticmethod
    def backward(ctx: Any, *passed: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.copies.shared.turn():
            saved = ctx.saved_tensors
        with ctx.copies.backward() as exchange:
            for own, spare in zip(saved[::2], saved[1::2], strict=True):
                if not spare.untyped_storage().size():
                    spare.untyped_storage().resize_(spare.nbytes).fill_(0)
                    _copies.fetch(exchange, own, spare, ctx.copies.table)
        return None, None, *passed
