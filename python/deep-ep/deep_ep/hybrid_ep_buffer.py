"""`HybridEPBuffer`: the interface of DeepEP's `hybrid-ep` branch, for training."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ferry_ep import InvalidError, Layout, raw

from . import _maps, _names
from ._checks import matrix, require
from ._shapes import Kind, Shape, round_up, streaming_size
from ._state import BufferState, collective, receiving
from ._window import Window
from .buffer import TIMEOUT_SECONDS


@dataclass(eq=False)
class _Call:
    """What the calls along a handle need of its dispatch."""

    shape: Shape
    plan: raw.Plan
    ids: Tensor
    align: int | None
    """None unless the rows are by expert."""
    rows: int
    zeroes: bool = False
    """It has rows past the real ones, and autograd was recording."""
    local_ids: Tensor | None = None


class HybridHandle(NamedTuple):
    call: _Call
    # These two only keep the others in DeepEP's places.
    second: None = None
    third: None = None
    num_dispatched_tokens: Tensor | None = None
    local_expert_routing_map: Tensor | None = None
    """Both from `dispatch` alone."""
    overflow_flag: Tensor | None = None
    """From `dispatch_with_permute`: 1 if this rank dropped rows."""


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Whether each token has each expert, and its weight there. An id out of range is no expert."""
    tokens = len(matrix("topk_idx", topk_idx))
    require(tokens == num_of_tokens, f"topk_idx has {tokens} tokens, not {num_of_tokens}.")
    chosen = _maps.to_dense(torch.ones_like(topk_idx, dtype=torch.bool), topk_idx, num_of_experts)
    if topk_weights is None:
        return chosen, None
    return chosen, _maps.to_dense(topk_weights.float(), topk_idx, num_of_experts)


class HybridEPBuffer:
    """Every rank of `group` must make one, and then the same calls in the same order.

    Calls run on the current stream. One with more tokens than any before needs as many on all ranks.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
    ) -> None:
        self._state = BufferState(group, TIMEOUT_SECONDS, _names.HYBRID)
        self._dispatch_sms, self._combine_sms = num_sms_dispatch_api, num_sms_combine_api
        self._sizes = SimpleNamespace(
            hidden_dim=hidden_dim,
            max_num_of_tokens_per_rank=max_num_of_tokens_per_rank,
            num_of_experts_per_rank=num_local_experts,
        )
        self.group, self.configurer = group, SimpleNamespace(buffer_config=self._sizes)
        kind = Kind(self._state.ranks).on(self._state.node_of)
        size = streaming_size(kind, hidden_dim, max(max_num_of_tokens_per_rank, 1))
        self._window = Window(
            self._state, kind, size, "hidden_dim and max_num_of_tokens_per_rank imply"
        )

    @collective
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, HybridHandle]:
        """Returns a row for each token and expert, its prob and scales, counts by expert and a handle."""
        payload = _payload(hidden, scaling_factor)
        capacity = None if num_permuted_tokens is None else int(num_permuted_tokens)
        require(
            capacity is None or capacity >= 0, f"num_permuted_tokens is {capacity}, not a count."
        )
        if handle is not None:
            got = self._redispatch(payload, _call_of(handle, True, pad_multiple), capacity)
            return got.rows, None, got.scales, None, handle

        align = pad_multiple or 1
        require(align > 0, f"pad_multiple is {align}, not a count.")
        routing, experts = self._routing(routing_map, probs, topk_idx, topk_weights, num_of_experts)
        require(
            num_of_experts_per_rank in (None, experts // self._state.ranks),
            f"num_of_experts_per_rank is {num_of_experts_per_rank}, but each rank has {experts // self._state.ranks}.",
        )
        if non_blocking:
            if capacity is None or capacity % align:
                raise InvalidError(
                    "non_blocking needs num_permuted_tokens, a multiple of pad_multiple."
                )
            got, call, overflow = self._dispatch_within(payload, routing, experts, align, capacity)
            counts = (got.counts.long() + (align - 1)) // align * align
        else:
            got, call, per_expert = self._dispatch_counted(payload, routing, experts, align)
            padded = [round_up(count, align) for count in per_expert]
            counts = torch.tensor(
                padded, dtype=torch.int64, device="cpu", pin_memory=hidden.is_cuda
            )
            overflow = hidden.new_zeros(1, dtype=torch.int32)
        weights = None if got.weights is None else got.weights.squeeze_(1)
        return got.rows, weights, got.scales, counts, HybridHandle(call, overflow_flag=overflow)

    @collective
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridHandle,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the sums, and `probs` by token and expert. Those never scale the rows."""
        return self._combine(hidden, probs, _call_of(handle, True, pad_multiple))

    @collective
    def dispatch(
        self,
        hidden: Tensor,
        scaling_factor: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts: int | None = None,
        probs: Tensor | None = None,
        routing_map: Tensor | None = None,
        num_dispatched_tokens_tensor: Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: HybridHandle | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, HybridHandle]:
        """Returns a row for each token that comes, its probs for the node's experts, scales and a handle."""
        payload = _payload(hidden, scaling_factor)
        if handle is None:
            routing, experts = self._routing(
                routing_map, None, topk_idx, topk_weights, num_of_experts
            )
            if probs is None and routing.weights is not None:
                probs = _maps.to_dense(routing.weights, routing.ids, experts)
            got, call, _ = self._dispatch_counted(payload, raw.Routing(routing.ids), experts, None)
            assert got.ids is not None
            ranks, call.local_ids = self._state.ranks, got.ids
            local_map, _ = indices_to_map(got.ids, None, call.rows, experts // ranks)
            local_map = F.pad(local_map, (0, 0, 0, max(0, ranks * len(hidden) - call.rows)))
            count = hidden.new_full((1,), call.rows, dtype=torch.int32)
            handle = HybridHandle(call, None, None, count, local_map)
        else:
            got = self._redispatch(payload, call := _call_of(handle, False), None)
        if probs is not None:
            experts = call.shape.experts
            padded = F.pad(_dense("probs", probs, len(hidden), experts), (0, -experts % 4))
            probs = self._redispatch(_payload(padded, None), call, None).rows
            probs = probs[:, self._experts_of_node(experts)]
        return got.rows, probs, got.scales, handle

    @collective
    def combine(
        self, hidden: Tensor, probs: Tensor | None = None, handle: HybridHandle | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Inverts `dispatch`. Of `probs`, each rank returns those of its own experts."""
        call = _call_of(handle, False)
        if probs is not None:
            assert call.local_ids is not None
            experts = call.shape.experts
            columns, own = self._experts_of_node(experts), experts // self._state.ranks
            probs = _dense("probs", probs, call.rows, len(columns))
            probs = probs.narrow(1, columns.index(self._state.rank * own), own)
            probs = _maps.of_slots(probs, call.local_ids)
        return self._combine(hidden, probs, call)

    @torch.no_grad()
    def _routing(
        self,
        routing_map: Tensor | None,
        probs: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        experts: int | None,
    ) -> tuple[raw.Routing, int]:
        if routing_map is not None:
            experts = matrix("routing_map", routing_map).shape[1]
        if experts is None or experts < 1 or experts % self._state.ranks:
            raise InvalidError(
                "dispatch needs a handle, a routing_map, or topk_idx with num_of_experts, and as "
                "many experts on every rank."
            )
        if routing_map is not None:
            routing = raw.Routing(_maps.ids_of_map(routing_map))
        else:
            ids = matrix("topk_idx", ids)
            if weights is not None:
                weights = _dense("topk_weights", weights, *ids.shape)
            routing = _maps.in_order(ids, weights)
        if probs is not None:
            probs = _dense("probs", probs, len(routing.ids), experts)
            routing = raw.Routing(routing.ids, _maps.of_slots(probs, routing.ids))
        return routing, experts

    def _fit(
        self, payload: raw.Payload, ids: Tensor, experts: int, waits: bool
    ) -> tuple[Shape, raw.Exchange]:
        tokens = max(self._sizes.max_num_of_tokens_per_rank, len(ids), 1)
        fixed = self._state.spans_nodes and not waits
        shape = Shape(experts, tokens, ids.shape[1], fixed=fixed).sending(*payload[:2])
        return shape, self._exchange(shape, payload.rows, self._dispatch_sms)

    def _exchange(self, shape: Shape, like: Tensor, sms: int | None) -> raw.Exchange:
        exchange = self._window.fit(shape, like)
        exchange.set_sms(sms)
        return exchange

    def _note_sizes(self, shape: Shape, rows: Tensor) -> None:
        sizes = self._sizes
        sizes.max_num_of_tokens_per_rank = shape.tokens
        sizes.hidden_dim = max(sizes.hidden_dim, rows.shape[1])
        sizes.num_of_experts_per_rank = max(
            sizes.num_of_experts_per_rank, shape.experts // self._state.ranks
        )

    def _dispatch_counted(
        self, payload: raw.Payload, routing: raw.Routing, experts: int, align: int | None
    ) -> tuple[raw.Received, _Call, list[int]]:
        """With a map every token has up to 32 slots, so the plan is made for just those that come."""
        require(
            not raw.is_capturing(payload.rows.device),
            "to capture dispatch in a graph, give non_blocking=True.",
        )
        shape, exchange = self._fit(payload, routing.ids, experts, waits=True)
        layout: tuple[Layout, int] = ("by-rank", 1) if align is None else ("by-expert", align)
        exchange.send_plan(routing, *layout)
        with receiving(exchange):
            counts = exchange.pending_counts()
            plan = exchange.new_plan(
                *layout, tokens=len(routing.ids), arrivals=sum(counts.per_rank)
            )
            exchange.receive_plan(plan)
        got = exchange.new_received(payload, routing, plan, counts.rows)
        exchange.redispatch_into(payload, plan, raw.Inbox(*got, zero_padding=True))
        self._note_sizes(shape, payload.rows)
        return got, _Call(shape, plan, routing.ids, align, counts.rows), counts.per_expert

    def _dispatch_within(
        self, payload: raw.Payload, routing: raw.Routing, experts: int, align: int, capacity: int
    ) -> tuple[raw.Received, _Call, Tensor]:
        shape, exchange = self._fit(payload, routing.ids, experts, waits=False)
        ids, overflow = _maps.within_capacity(exchange, routing.ids, align, capacity)
        routing, zeroes = raw.Routing(ids, routing.weights), raw.is_recording()
        plan = exchange.new_plan("by-expert", align)
        got = exchange.new_received(payload, routing, plan, capacity, counts=True, zeroed=zeroes)
        exchange.dispatch_into(payload, routing, plan, raw.Inbox(*got, zero_padding=not zeroes))
        self._note_sizes(shape, payload.rows)
        return got, _Call(shape, plan, ids, align, capacity, zeroes), overflow

    def _redispatch(self, payload: raw.Payload, call: _Call, rows: int | None) -> raw.Received:
        exchange = self._exchange(
            call.shape.sending(*payload[:2]), payload.rows, self._dispatch_sms
        )
        rows = call.rows if rows is None else rows
        zeroes = call.zeroes or rows > call.rows
        got = exchange.new_received(payload, None, call.plan, rows, zeroed=zeroes)
        exchange.redispatch_into(
            payload, call.plan, raw.Inbox(got.rows, got.scales, zero_padding=not zeroes)
        )
        return got

    def _combine(
        self, hidden: Tensor, probs: Tensor | None, call: _Call
    ) -> tuple[Tensor, Tensor | None]:
        exchange = self._exchange(
            call.shape.returning(matrix("hidden", hidden)), hidden, self._combine_sms
        )
        sums = hidden.new_empty(call.plan.tokens, hidden.shape[1])
        if probs is None:
            exchange.combine_into(raw.Combine(raw.aligned(hidden)), call.plan, raw.Combined(sums))
            return sums, None
        slots = torch.empty_like(call.ids, dtype=torch.float32)
        combine = raw.Combine(raw.aligned(hidden), gradients=probs.contiguous())
        exchange.combine_into(combine, call.plan, raw.Combined(sums, gradients=slots))
        return sums, _maps.to_dense(slots, call.ids, call.shape.experts)

    def _experts_of_node(self, experts: int) -> list[int]:
        node_of, each = self._state.node_of, experts // self._state.ranks
        return [it for it in range(experts) if node_of[it // each] == node_of[self._state.rank]]


def _payload(hidden: Tensor, scales: Tensor | None) -> raw.Payload:
    scales = None if scales is None else matrix("scaling_factor", scales)
    return raw.Payload(raw.aligned(matrix("hidden", hidden)), scales)


def _dense(name: str, values: Tensor, *shape: int) -> Tensor:
    require(
        matrix(name, values).shape == shape,
        f"{name}: the shape is {[*values.shape]}, not {[*shape]}.",
    )
    return values.detach().float()


def _call_of(handle: Any, permuted: bool, pad_multiple: int | None = None) -> _Call:
    name = "dispatch_with_permute" if permuted else "dispatch"
    is_own = isinstance(handle, HybridHandle) and (handle.call.align is not None) == permuted
    require(is_own, f"handle is not from HybridEPBuffer.{name}.")
    call: _Call = handle.call
    require(
        not pad_multiple or pad_multiple == call.align,
        f"pad_multiple is {pad_multiple}, and was {call.align} in the handle's dispatch.",
    )
    return call
