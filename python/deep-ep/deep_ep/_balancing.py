"""`EPBuffer`'s calls for copies of experts. DeepEP numbers experts and slots in its own ways."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ferry_ep import _copies, raw

from ._checks import alignment, matrix, require
from ._shapes import MOST_TOP_K, Shape, round_up
from ._state import BufferState, collective
from ._streams import Event, running
from ._window import Window
from .handle import USUAL_SMS
from .utils import EventOverlap

Tensors: TypeAlias = Tensor | Sequence[Tensor]


class Numbers(NamedTuple):
    """Tables on the device. The last entry of those by id is for -1."""

    physical: Tensor
    """By ferry's id: rank × (experts of a rank + spare slots) + local id."""
    in_domain: Tensor
    """By expert: its number within its node."""
    of_domain: Tensor
    """By number within this node: the expert. One more is for any number that has none."""
    neighbours: Tensor


class LoadBalancing:
    _state: BufferState
    _window: Window

    def lb_get_theoretical_num_sms(self) -> int:
        return USUAL_SMS

    @collective
    def lb_get_redundancy_mapping(
        self,
        topk_idx: Tensor,
        num_experts: int,
        num_redundant_experts_per_rank: int,
        token_alignment: int = 1,
        num_sms: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Returns physical ids, and this node's int32 `[ranks, slots]`: each slot's expert there, or -1."""
        ids, spare, ranks = (
            matrix("topk_idx", topk_idx),
            num_redundant_experts_per_rank,
            self._state.ranks,
        )
        require(
            num_experts > 0 and num_experts % ranks == 0 and 0 <= spare <= num_experts // ranks,
            f"balancing needs equally many experts on each of the {ranks} ranks, and no more "
            f"redundant ones, not {num_experts} in all and {spare} on each.",
        )
        exchange = self._exchange_for(num_experts, ids, num_sms)
        chosen, copies = _copies.balance(
            exchange, ids.clamp(min=-1), spare, alignment(token_alignment), in_order=True
        )
        numbers = self._numbers(num_experts // ranks, spare, ids.device)
        physical = torch.where(ids < 0, ids, numbers.physical[chosen])
        return physical, numbers.in_domain[copies[numbers.neighbours]]

    @collective
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensors,
        expert_weights: Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event = None,
    ) -> EventOverlap:
        """Copies the owners' weights into the slots."""

        def fetch(exchange: raw.Exchange, spare: Tensor, own: Tensor, copies: Tensor) -> None:
            _copies.fetch(exchange, own, spare, copies)

        tensors = redundant_expert_weights, expert_weights
        return self._move(fetch, *tensors, redundancy_mapping, num_sms, previous_event)

    @collective
    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensors,
        expert_grads: Tensors,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: Event = None,
    ) -> EventOverlap:
        """Adds the slots' gradients to the owners', in order of rank and slot, and leaves them as they are."""
        tensors = redundant_expert_grads, expert_grads
        return self._move(_copies.add, *tensors, redundancy_mapping, num_sms, previous_event)

    def _move(
        self,
        move: Callable[[raw.Exchange, Tensor, Tensor, Tensor], None],
        slots: Tensors,
        experts: Tensors,
        mapping: Tensor,
        sms: int,
        previous: Event,
    ) -> EventOverlap:
        spare, own = ([it] if isinstance(it, Tensor) else [*it] for it in (slots, experts))
        require(
            len(spare) == len(own) > 0
            and all(isinstance(it, Tensor) and it.ndim for it in spare + own),
            "the slots and the experts must each be a tensor, or equally long lists of them.",
        )
        (domain, count), each = matrix("redundancy_mapping", mapping).shape, len(own[0])
        numbers = self._numbers(each, count, mapping.device)
        require(
            mapping.dtype == torch.int32 and domain == len(numbers.neighbours),
            f"redundancy_mapping must be int32, with a row for each of {len(numbers.neighbours)} ranks.",
        )
        exchange = self._exchange_for(each * self._state.ranks, mapping, sms)
        with running(self._state, mapping.device, previous, True) as call:
            copies = mapping.new_full((self._state.ranks, count), -1)
            copies[numbers.neighbours] = numbers.of_domain[mapping.clamp(-2, domain * each)]
            with _copies.labelled(exchange, len(own)):
                for pair in zip(spare, own, strict=True):
                    move(exchange, *pair, copies)
            call.keep(*spare, *own, mapping)
        return call.event

    def _exchange_for(self, experts: int, like: Tensor, sms: int) -> raw.Exchange:
        # Between nodes the counts of all ranks are the rows of a dispatch.
        ranks = self._state.ranks if self._state.spans_nodes else 1
        shape = Shape(experts, -(-ranks // MOST_TOP_K), min(ranks, MOST_TOP_K), whole=True)
        exchange = self._window.fit(shape._replace(dispatch_bytes=round_up(4 * experts, 16)), like)
        exchange.set_mode("throughput")
        exchange.set_sms(sms or None)
        return exchange

    def _numbers(self, each: int, spare: int, device: torch.device) -> Numbers:
        return _numbers(tuple(self._state.node_of), self._state.rank, each, spare, device)


# A graph may hold any of them.
@cache
def _numbers(
    node_of: tuple[int, ...], rank: int, each: int, spare: int, device: torch.device
) -> Numbers:
    ranks = range(len(node_of))
    neighbours = [it for it in ranks if node_of[it] == node_of[rank]]
    slots = [range(it * (each + spare), (it + 1) * (each + spare)) for it in ranks]
    physical = [it for own in slots for it in own[:each]] + [
        it for own in slots for it in own[each:]
    ]
    in_domain = [
        node_of[:it].count(node_of[it]) * each + local for it in ranks for local in range(each)
    ]
    of_domain = [it * each + local for it in neighbours for local in range(each)]
    tables = [*physical, -1], [*in_domain, -1], [*of_domain, -2, -1], neighbours
    return Numbers(*(torch.tensor(it, dtype=torch.int32, device=device) for it in tables))
