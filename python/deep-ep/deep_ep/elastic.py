"""`ElasticBuffer`: DeepEP's second interface, which is also called `EPBuffer`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep import InvalidError, Layout, Mode, raw

from . import _elastic_calls, _names, _rows
from ._balancing import LoadBalancing
from ._checks import alignment, matrix, refuse_any, require
from ._domains import domain_size
from ._elastic_calls import Options
from ._shapes import (
    MOST_TOP_K,
    NODES_TOP_K,
    RING_TOKENS,
    SLOW_RING_TOKENS,
    Kind,
    Shape,
    most_useful_size,
    size_for,
)
from ._state import BufferState, collective, default_device
from ._streams import Call, Event, run_aside, running, share, wait_for
from ._window import Window
from .allocator import BufferAllocator
from .handle import USUAL_SMS, EPHandle, Route
from .utils import EventHandle, EventOverlap

# Without a CPU sync, calls of up to so many tokens a rank are taken for decode.
MOST_DECODE_TOKENS = 256
# The size hint holds every token's rows if they take no more than this.
ROWS_BYTES = 52_000_000


class ElasticBuffer(LoadBalancing):
    """Every rank of `group` must make one, and then the same calls in the same order."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
    ) -> None:
        refuse_any("ElasticBuffer", num_cpu_bytes=num_cpu_bytes or None)
        self._state = BufferState(group, num_gpu_timeout_secs, _names.ELASTIC)
        self._routes: dict[Hashable, Route] = {}
        exact, top_k = not allow_multiple_reduction, min(num_topk, MOST_TOP_K) or NODES_TOP_K
        kind = Kind(self._state.ranks, "latency").on(self._state.node_of, top_k, exact)
        hint = _size_hint(kind, num_max_tokens_per_rank, hidden, num_topk, exact)
        num_bytes = hint if num_bytes is None else num_bytes
        size = min(num_bytes, max(hint, most_useful_size(kind)))
        self._window = Window(self._state, kind, size, "num_bytes")
        if isinstance(lb_allocation_plan_or_num_bytes, BufferAllocator):
            lb_allocation_plan_or_num_bytes._realise(default_device())
        self.group, self.num_bytes, self.deterministic = group, num_bytes, deterministic
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.allow_multiple_reduction = allow_multiple_reduction
        self.explicitly_destroy, self.allow_hybrid_mode = explicitly_destroy, allow_hybrid_mode
        self.rank_idx, self.num_ranks = self._state.rank, self._state.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        node_of = self._state.node_of if allow_hybrid_mode else [0] * self.num_ranks
        self.scaleout_rank_idx = node_of[self.rank_idx]
        self.scaleup_rank_idx = node_of[: self.rank_idx].count(self.scaleout_rank_idx)
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)

    def destroy(self) -> None:
        """Gives up the windows, also those that handles hold. It waits for no peer."""
        self._state.destroy()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Enough for decode and for prefill. With no `num_topk`: any, or up to 16 between nodes."""
        exact = not allow_multiple_reduction
        kinds = Kind(group.size(), "latency").for_hints(
            min(num_topk, MOST_TOP_K) or NODES_TOP_K, exact
        )
        return max(
            _size_hint(kind, num_max_tokens_per_rank, hidden, num_topk, exact) for kind in kinds
        )

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int) -> int:
        return USUAL_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """What DeepEP would use. ferry has no queue pairs of its own."""
        wanted = 16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9)
        return min(wanted, self.num_allocated_qps)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return domain_size(self._state.group)

    def get_logical_domain_size(self) -> tuple[int, int]:
        return domain_size(self._state.group, self.allow_hybrid_mode)

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._state.comm_stream()

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """What the current stream is given next waits for all that every rank's was given before."""
        ids = torch.empty(0, 1, dtype=torch.int32, device=self._window.device or default_device())
        if with_cpu_sync and ids.is_cuda:
            torch.cuda.synchronize(ids.device)
        exchange = self._window.fit(Shape(1, 1, 1), ids)
        exchange.set_mode("latency")
        exchange.plan_into(raw.Routing(ids), exchange.new_plan("by-rank"))
        if with_cpu_sync:
            exchange.synchronize()

    @collective
    def dispatch(
        self,
        x: _rows.Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns rows, ids, weights, handle and event or, with `defer_epilogue`, only an event."""
        rows, scales = _rows.parts_of(x)
        loads, sync = cumulative_local_expert_recv_stats, do_cpu_sync is None or do_cpu_sync
        before, column_major = previous_event_before_epilogue, bool(use_tma_aligned_col_major_sf)
        deferred = (defer_epilogue or before is not None) and _is_event(before)
        if handle is not None:
            _require_handle(handle)
            refuse_any(
                "dispatch with a handle",
                topk_idx=topk_idx,
                do_expand=do_expand and not handle.do_expand,
                expert_alignment=expert_alignment not in (None, handle.expert_alignment),
            )
            route, sync = handle._route, False
            exchange = route.exchange(route.shape.sending(rows, scales), rows)
        else:
            ids = matrix("topk_idx", topk_idx)
            tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            key = (num_experts, tokens, do_expand, expert_alignment, num_sms, sync), ids.shape[1]
            sizes = (
                key,
                rows.shape[1],
                rows.dtype,
                scales is None or (scales.shape[1], scales.dtype),
            )
            route = self._routes.get(sizes) or self._new_route(sizes, rows, scales, *key)
            if ids.shape[0] > tokens:
                raise InvalidError(
                    f"there are {len(ids)} tokens, and num_max_tokens_per_rank is {tokens}."
                )
            exchange = route.exchange(route.shape, rows)
            if not (sync or deferred):
                choices = do_handle_copy, column_major, bool(do_zero_padding), loads
                sent = route, (rows, scales), (ids, topk_weights), choices
                return self._whole(
                    exchange,
                    _elastic_calls.dispatch_bounded,
                    sent,
                    previous_event,
                    async_with_compute_stream,
                )

        payload, in_halves = raw.Payload(rows, scales), deferred and exchange.ring_tokens is None
        options = Options(sync, in_halves, column_major, do_zero_padding, loads)
        layout: Layout = "by-expert" if route.do_expand else "by-rank"
        with running(self._state, rows.device, previous_event, async_with_compute_stream) as call:
            if handle is None:
                plan = exchange.new_plan(layout, route.align, totals=True)
                handle = EPHandle(route, plan, ids, do_handle_copy, raw.is_recording())
                routing: raw.Routing | None = raw.Routing(ids, topk_weights)
            elif topk_weights is None:
                plan, routing = handle._plan, None
            else:
                # Weights travel with the routing, and the same ids give the same rows again.
                plan = exchange.new_plan(layout, route.align if route.do_expand else 1)
                routing = raw.Routing(handle._sent_ids, topk_weights)
            if not in_halves:
                wait_for(before)
            receive = _elastic_calls.dispatch(payload, routing, handle, options, exchange, plan)
            call.keep(payload, topk_idx, topk_weights, loads, plan)
            results = _finish(call, receive, handle, plan, before, defer_epilogue)
        return results

    @collective
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: raw.Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns sums, carried weights and event or, with `defer_epilogue`, only an event."""
        _require_handle(handle)
        device = matrix("x", x).device
        before = previous_event_before_epilogue
        deferred = (defer_epilogue or before is not None) and _is_event(before)
        route = handle._route
        exchange = route.exchange(route.shape.returning(x), x)
        if not deferred and bias is None:
            sent = x, handle, topk_weights
            return self._whole(
                exchange,
                _elastic_calls.combine_whole,
                sent,
                previous_event,
                async_with_compute_stream,
            )
        with running(self._state, device, previous_event, async_with_compute_stream) as call:
            in_halves = deferred and exchange.ring_tokens is None
            if not in_halves:
                wait_for(before)
            receive = _elastic_calls.combine(exchange, x, handle, topk_weights, bias, in_halves)
            call.keep(x, topk_weights, bias)
            results = _finish(call, receive, handle, handle._plan, before, defer_epilogue)
        return results

    def _whole(
        self,
        exchange: raw.Exchange,
        call: Callable[..., tuple[Any, ...]],
        sent: tuple[Any, ...],
        previous: Event,
        asynchronous: bool,
    ) -> tuple[Any, ...]:
        """Makes a call that costs the host little, and adds its event to the results."""
        if previous is not None:
            with running(self._state, exchange.device, previous, asynchronous) as scope:
                results = call(exchange, *sent)
                scope.keep(sent, results)
            return *results, scope.event
        if asynchronous:
            results, event = run_aside(self._state, exchange, call, sent)
            return *results, EventOverlap(event)
        return *call(exchange, *sent), EventOverlap()

    def _new_route(
        self,
        key: Hashable,
        rows: Tensor,
        scales: Tensor | None,
        choices: tuple[Any, ...],
        top_k: int,
    ) -> Route:
        """Every rank gives the same sizes, so all change the window at the same call."""
        experts, tokens, do_expand, align, sms, sync = choices
        require(experts is not None, "dispatch needs a handle, or num_experts.")
        require(tokens > 0, "dispatch needs num_max_tokens_per_rank.")
        align, exact = alignment(1 if align is None else align), not self.allow_multiple_reduction
        mode: Mode = "throughput" if sync or tokens > MOST_DECODE_TOKENS else "latency"
        shape = Shape(
            experts, tokens, top_k, exact=exact and bool(do_expand), whole=mode == "latency"
        )
        shape = shape._replace(fixed=self._state.spans_nodes and not sync).sending(rows, scales)
        most = self._window.fit(shape, rows).max_rows(
            "by-expert", align, tokens=tokens, top_k=top_k
        )
        # The usual number is what callers are told, and must not tie decode to so few.
        sms = None if sms in (0, USUAL_SMS) else sms
        route = Route(self._window, mode, shape, tokens, bool(do_expand), align, sms, most)
        if not sync:
            self._routes[key] = route
        return route


def _size_hint(kind: Kind, tokens: int, hidden: int, top_k: int, exact: bool) -> int:
    if tokens <= 0 or hidden <= 0:
        return 0
    top_k = top_k or (NODES_TOP_K if kind.node_of else MOST_TOP_K)
    prefill = Shape(1, tokens, top_k, exact=exact).of_hidden(hidden)
    decode = prefill._replace(tokens=min(tokens, MOST_DECODE_TOKENS), whole=True)
    # Only an expanded combine can be exact, and it does with a shorter ring.
    ring = max(RING_TOKENS, ROWS_BYTES // prefill.combine_bytes // (1 + min(top_k, kind.ranks)))
    return max(
        size_for(kind, decode),
        size_for(kind, prefill._replace(exact=False), ring),
        size_for(kind, prefill, SLOW_RING_TOKENS),
    )


def _is_event(before: Event) -> bool:
    is_event = before is None or hasattr(before, "current_stream_wait")
    require(is_event, "previous_event_before_epilogue must be an event.")
    return is_event


def _finish(
    call: Call,
    receive: Callable[[], tuple[Any, ...]],
    handle: EPHandle,
    plan: raw.Plan,
    before: Event,
    defer: bool,
) -> Any:
    """Runs the receive half now, or leaves it to whoever waits for the call's event."""

    def epilogue() -> tuple[Any, ...]:
        wait_for(before)
        if not defer:
            return receive()
        results = receive()
        share(plan, results)
        return results

    if defer:
        call.event._epilogue = partial(handle._route.window.state.finish, epilogue)
    results = () if defer else epilogue()
    call.keep(results, handle)
    return (*results, call.event) if results else call.event


def _require_handle(handle: object) -> None:
    require(isinstance(handle, EPHandle), "handle is not from ElasticBuffer.dispatch.")
