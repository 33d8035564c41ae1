"""`Buffer`: DeepEP's first interface, with a normal and a low-latency mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import ferry_ep
from ferry_ep import raw

from . import _low_latency, _masks, _names, _normal, _rows
from ._checks import alignment, matrix, refuse_any, require
from ._low_latency import Hook, LowLatency, LowLatencyHandle
from ._normal import Normal, NormalHandle
from ._rows import Rows
from ._shapes import Kind, most_useful_size, round_up
from ._state import BufferState, collective, default_device
from ._streams import Event, running
from .config import Config
from .utils import EventHandle, EventOverlap

TIMEOUT_SECONDS = 100
SLABS = raw.Delivery("padded", slab_scales=True)
TILED_SLABS = raw.Delivery("padded", slab_scales="tiled")
# What a combine holds while it follows a signal for each expert.
SIGNALLED_SMS = 32


class Buffer:
    """Every rank of `group` must make one, and then the same calls in the same order."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        refuse_any("Buffer", comm=comm)
        self._state = BufferState(group, TIMEOUT_SECONDS, _names.BUFFER, enable_shrink)
        ranks = self._state.ranks
        size, kind = num_rdma_bytes * bool(low_latency_mode), Kind(ranks).on(self._state.node_of)
        given = num_nvl_bytes + (num_rdma_bytes - size) * self._state.spans_nodes
        self._normal_bytes = min(given, most_useful_size(kind))
        if enable_shrink:
            # Every rank then has return buffers of its own, which the hint cannot know.
            size = min(size * ranks, size + given - self._normal_bytes)
        self._normal = Normal(self._state, kind, self._normal_bytes)
        self._low_latency = LowLatency(self._state, size)
        self.group, self.rank, self.group_size = group, self._state.rank, self._state.ranks
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy

    def destroy(self) -> None:
        """Gives up the windows, also those that handles hold. It waits for no peer."""
        self._state.destroy()

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether there is FP8, which ferry has on every GPU."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For normal-mode calls that are given no `config`."""
        require(new_num_sms > 0, f"the number of SMs is {new_num_sms}, not at least 1.")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        zero_copy: bool = False,
    ) -> int:
        """Enough for any top-k, or up to top-16 between nodes.

        `zero_copy`, which is ferry's own, adds room for the slabs.
        """
        sizes = num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts
        return _low_latency.size_hint(*sizes, zero_copy)

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._state.comm_stream()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Scratch memory, never the window: callers zero it to recover, and ferry needs no such."""
        return torch.zeros((16,) if size is None else size, dtype=dtype, device=default_device())

    @collective
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Returns tokens by rank and by node, slots by expert, each token's ranks, and an event."""
        device = matrix("topk_idx", topk_idx).device
        with running(self._state, device, previous_event, async_finish) as call:
            layout = self._normal.layout(topk_idx, num_experts)
            call.keep(topk_idx, layout)
        return *layout, call.event

    @collective
    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Rows, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap
    ]:
        """Returns rows, local ids, weights, counts by local expert, handle and event.

        With a `handle` the rows go the way that its dispatch went, and all between is None.
        """
        payload, normal, align = _rows.payload_of(x), self._normal, alignment(expert_alignment)
        scope = running(self._state, payload.rows.device, previous_event, async_finish)
        sms = (config or Buffer).num_sms
        if handle is not None:
            _require_normal(handle)
            refuse_any("dispatch with a handle", topk_idx=topk_idx, topk_weights=topk_weights)
            with scope as call:
                got = _normal.redispatch(payload, handle, sms)
                call.keep(payload, got, handle.plan)
            return _rows.rows_of(got), None, None, None, None, call.event

        if num_tokens_per_expert is None:
            raise ferry_ep.InvalidError("dispatch needs a handle, or num_tokens_per_expert.")
        require((topk_idx is None) == (topk_weights is None), "topk_idx goes with topk_weights.")
        if num_worst_tokens < 0:
            raise ferry_ep.InvalidError(f"num_worst_tokens is {num_worst_tokens}, not a count.")
        experts = num_tokens_per_expert.numel()
        with scope as call:
            if topk_idx is None:
                marks = matrix("is_token_in_rank", is_token_in_rank)
                routing = normal.routing_by_rank(marks, experts)
            else:
                routing = raw.Routing(matrix("topk_idx", topk_idx), topk_weights)
            got, counts, handle = normal.dispatch(payload, routing, experts, num_worst_tokens, sms)
            handle.is_token_in_rank = is_token_in_rank
            if topk_idx is None and not num_worst_tokens:
                counts = normal.own_totals(num_tokens_per_expert)
            call.keep(payload, routing, is_token_in_rank, got, handle.plan)
        if align > 1:
            counts = [round_up(count, align) for count in counts]
        # Without `topk_idx` the ids were made up here.
        ids = None if topk_idx is None else got.ids
        return _rows.rows_of(got), ids, got.weights, counts, handle, call.event

    @collective
    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: raw.Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the sums, those of `topk_weights`, which never scale `x`, and an event."""
        _require_normal(handle)
        sms = (config or Buffer).num_sms
        with running(self._state, matrix("x", x).device, previous_event, async_finish) as call:
            sums, weights = _normal.combine(x, handle, sms, bias), None
            if topk_weights is not None:
                weights = _normal.combine_weights(matrix("topk_weights", topk_weights), handle, sms)
            call.keep(x, topk_weights, bias, handle.plan, sums, weights)
        return sums, weights, call.event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The modes share no memory, so there is nothing to clean."""

    @collective
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        **of_forks: object,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Returns a slab for each local expert, its count of real rows, handle, event and hook."""
        if of_forks:
            refuse_any("low_latency_dispatch", **of_forks)
        cast: ferry_ep.Cast | None = None
        delivery, global_scale, mode = SLABS, None, self._low_latency
        if use_nvfp4:
            require(not use_fp8, "use_nvfp4 needs use_fp8=False.")
            if not isinstance(x_global_scale, Tensor):
                raise ferry_ep.InvalidError("use_nvfp4 needs x_global_scale, a float32 tensor.")
            cast, delivery, global_scale = "nvfp4", TILED_SLABS, x_global_scale.reshape(-1)
        elif use_fp8:
            require(round_scale or not use_ue8m0, "use_ue8m0 needs round_scale.")
            cast = "fp8-ue8m0" if use_ue8m0 else "fp8-power-of-two" if round_scale else "fp8"
        hidden, top_k = matrix("x", x).shape[1], matrix("topk_idx", topk_idx).shape[1]
        sizes = hidden, num_experts, top_k, num_max_dispatch_tokens_per_rank
        shape = _low_latency.shape_of(*sizes, mode.window.kind.first.exact)
        loads, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if loads is not None or waits is not None:
            delivery = delivery._replace(loads=loads, waits=waits)
        sent = (raw.aligned(x), global_scale, cast), (topk_idx, None), delivery
        method = raw.Exchange.start_dispatch if return_recv_hook else raw.Exchange.dispatch
        results, event = mode.call(shape, x, method, sent, async_finish, return_recv_hook)
        got = results[0]
        handle = LowLatencyHandle(mode, shape, results[1], hidden, got.counts)
        hook = partial(self._state.finish, results[2]) if return_recv_hook else None
        rows = _rows.rows_of(got)
        if use_nvfp4:
            rows = got.rows.permute(1, 2, 0), got.scales.permute(3, 4, 1, 5, 2, 0)
        return rows, got.counts, handle, event, hook

    @collective
    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Slabs for the experts to write. The next low-latency call must be their `zero_copy` combine."""
        _require_low_latency(handle)
        return handle.owner.lend(handle)

    @collective
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **of_forks: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns the sums, weighted by `topk_weights`, an event and a hook.

        With `overlap=True`, the rows leave as the signals of a GEMM that is still running free them.
        """
        if use_logfmt:
            refuse_any("low_latency_combine", use_logfmt=use_logfmt)
        signals = _signals(**of_forks) if of_forks else None
        _require_low_latency(handle)
        require(isinstance(x, Tensor) and x.ndim == 3, "x must be [local experts, rows, hidden].")
        # The routing is the dispatch's, but a caller may have dropped slots since.
        routing = matrix("topk_idx", topk_idx).contiguous(), matrix("topk_weights", topk_weights)
        if out is None:
            out = x.new_empty(handle.plan.tokens, x.shape[2])
        mode, shape = handle.owner, handle.shape
        if zero_copy:
            require(not signals, "zero_copy and overlap exclude each other.")
            shape, rows = mode.take_lent(shape)
        else:
            # A copy of rows that are unfinished would be wrong.
            shape, rows = shape.returning(x), x if signals else raw.aligned(x)
        # A `raw.Combine` and a `raw.Combined`, as plain tuples to spare the host.
        combined = out, None, routing, None, combine_wait_recv_cost_stats
        sent = (rows, False, mode.window.kind.first.exact, None), handle.plan, combined, signals
        method = raw.Exchange.start_combine if return_recv_hook else raw.Exchange.combine_into
        half, event = mode.call(shape, x, method, sent, async_finish, return_recv_hook)
        return out, event, partial(self._state.finish, half) if return_recv_hook else None

    def low_latency_query_mask_buffer(self, out: Tensor) -> None:
        """Writes an int32 for each rank, 1 if it is masked."""
        with self._state.noting():
            _masks.query(self._low_latency, out)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """A rank that one rank masks is masked on all."""
        with self._state.noting():
            _masks.update(self._low_latency, rank_to_mask, mask)

    def low_latency_clean_mask_buffer(self) -> None:
        """Every rank must call this, the masked ones too."""
        with self._state.noting():
            if _masks.clean(self._low_latency):
                # Normal mode masks nobody, so its window may have ended or be out of step.
                self._normal = Normal(self._state, self._normal.window.kind, self._normal_bytes)


def _signals(
    overlap: bool = False,
    src_signals: Tensor | None = None,
    src_signal_expect_value: int = 0,
    packed_recv_count: Tensor | None = None,
    comp_signal: Tensor | None = None,
    block_m: int = 64,
    threshold: int = 0,
    num_sms: int = 3,
    **others: object,
) -> raw.Signals | None:
    """The keywords of the two forks. The plan has the counts already."""
    refuse_any("low_latency_combine", **others)
    if not overlap:
        return None
    if src_signals is not None and comp_signal is None:
        return raw.Signals(src_signals, src_signal_expect_value, None, SIGNALLED_SMS)
    if comp_signal is not None and src_signals is None:
        return raw.Signals(comp_signal, threshold, block_m, num_sms)
    raise ferry_ep.InvalidError("overlap needs either src_signals or comp_signal.")


def _require_low_latency(handle: object) -> None:
    require(isinstance(handle, LowLatencyHandle), "handle is not from low_latency_dispatch.")


def _require_normal(handle: object) -> None:
    require(isinstance(handle, NormalHandle), "handle is not from Buffer.dispatch.")
