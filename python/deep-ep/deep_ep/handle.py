"""What `ElasticBuffer.dispatch` returns beside the rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferry_ep import Mode, raw

from ._indexing import Arrivals
from ._shapes import Shape, round_up
from ._window import Window

# What ferry holds in throughput mode, unless it is told otherwise.
USUAL_SMS = 16


class Route(NamedTuple):
    """What is the same for all dispatches of one size, and so is worked out once."""

    window: Window
    mode: Mode
    shape: Shape
    tokens: int
    """The call's `num_max_tokens_per_rank`."""
    do_expand: bool
    align: int
    sms: int | None
    most_expanded: int

    def exchange(self, shape: Shape, like: Tensor) -> raw.Exchange:
        exchange = self.window.fit(shape, like)
        exchange.set_mode(self.mode)
        exchange.set_sms(self.sms)
        return exchange


@dataclass(eq=False)
class EPHandle:
    """It owns its memory, and serves any number of combines and repeated dispatches.

    Decode makes one at every call, so most fields are worked out when they are first read.
    """

    _route: Route
    _plan: raw.Plan
    _ids: Tensor
    """The caller's, which may have changed since."""
    _has_own_ids: bool
    _is_recorded: bool
    """Padding could reach a gradient, also that of a repeated dispatch in the backward pass."""
    _is_counted: bool = False
    num_recv_tokens_per_expert_list: list[int] = field(default_factory=list)

    @property
    def do_expand(self) -> bool:
        return self._route.do_expand

    @property
    def num_experts(self) -> int:
        return self._route.shape.experts

    @property
    def expert_alignment(self) -> int:
        return self._route.align

    @property
    def num_max_tokens_per_rank(self) -> int:
        return self._route.tokens

    @property
    def num_sms(self) -> int:
        return self._route.sms or USUAL_SMS

    @cached_property
    def num_recv_tokens(self) -> int:
        """Tokens that came here or, without a CPU sync, the most that can have."""
        return self._route.window.state.ranks * self.num_max_tokens_per_rank

    @cached_property
    def num_expanded_tokens(self) -> int:
        """Likewise their rows by expert, padding included."""
        return self._route.most_expanded

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor | None:
        return self._plan.counts

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor | None:
        return self._plan.rank_ends

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor | None:
        return self._plan.expert_ends

    @cached_property
    def topk_idx(self) -> Tensor:
        return self._sent_ids if self._has_own_ids else self._ids

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        """For each token that came: where from, its last slot here and, if expanded, each slot's row."""
        route = self._route
        homes, tokens, _, rows = Arrivals.of(route.window, self._plan)
        top_k = rows.shape[1]
        last = torch.where(rows >= 0, torch.arange(top_k, device=rows.device), -1).amax(1)
        sources = torch.stack([homes * route.tokens + tokens, homes * top_k + last.int()], 1)
        metadata = torch.cat([sources, rows if route.do_expand else torch.full_like(rows, -1)], 1)
        return F.pad(metadata, (0, 0, 0, self.num_recv_tokens - len(metadata)), value=-1)

    @cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        """In a token's last slot for each rank, its place among this rank's tokens there. Else -1."""
        ids, state = self._sent_ids, self._route.window.state
        rank_of = torch.tensor(
            [*raw.contiguous_placement(self.num_experts, state.ranks), state.ranks],
            device=ids.device,
        )
        ranks = rank_of[ids.where((ids >= 0) & (ids < self.num_experts), -1)]
        slots = torch.arange(ids.shape[1], device=ids.device).expand_as(ranks)
        last = ranks.new_full((len(ids), state.ranks + 1), -1).scatter_reduce(
            1, ranks, slots, "amax"
        )
        places = (last >= 0).cumsum(0) - 1 + state.rank * self.num_max_tokens_per_rank
        is_last = (last.gather(1, ranks) == slots) & (ranks < state.ranks)
        return places.gather(1, ranks).where(is_last, -1).int()

    @property
    def _sent_ids(self) -> Tensor:
        assert self._plan.ids is not None
        return self._plan.ids.to(self._ids.dtype)

    def _count(self, exchange: raw.Exchange) -> None:
        """The host waits for the counts."""
        counts = exchange.counts(self._plan)
        per_expert = [round_up(count, self.expert_alignment) for count in counts.per_expert]
        self.num_recv_tokens, self.num_expanded_tokens = sum(counts.per_rank), sum(per_expert)
        self.num_recv_tokens_per_expert_list, self._is_counted = per_expert, True
