"""The exchange that a group's layers share, which takes the shape of each call.

It is a number of bytes through which rows stream, and it doubles for a batch that they cannot serve.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _calls, _copies, raw
from .._named import NamedExchange
from ..config import Config
from ..errors import ExchangeEndedError, InvalidError
from ._causes import Causes

WINDOW_BYTES = 128 << 20
# Or so many for each node, if that is more.
NODE_BYTES = 32 << 20
# The layer has nothing to overlap. The other SMs are for FSDP's collectives.
SM_SHARE = 2


class Shape(NamedTuple):
    row_bytes: int
    top_k: int
    exact: bool


# That of `SharedExchange.all_gather`.
NUMBERS = Shape(64, 1, False)

# A group keeps them. If the layers did, the garbage collector would free them on some ranks only.
_SHARED: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, int, torch.device], SharedExchange]]
_SHARED = WeakKeyDictionary()
_timeout: float | None = None


class SharedExchange:
    def __init__(
        self, group: dist.ProcessGroup, experts: int, spare_slots: int, device: torch.device
    ) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self.experts, self.spare_slots, self.device = experts, spare_slots, device
        # The runs of a sharded DTensor.
        self._each = -(-experts // self.ranks)
        if self._each * (self.ranks - 1) >= experts:
            raise InvalidError(
                f"{experts} experts in runs of {self._each} leave none for rank {self.ranks - 1}.\n"
                "Spread them over fewer ranks, with a mesh of two dimensions."
            )
        self.local_experts = min(self._each, experts - self.rank * self._each)
        self._joined = raw.join(group, device)
        self._node_of, nodes = tuple(self._joined.node_of), max(self._joined.node_of) + 1
        self._spans_nodes, self._size = (
            nodes > 1,
            max(WINDOW_BYTES, NODE_BYTES * nodes * (nodes > 1)),
        )
        self._causes = Causes(group, f"{experts} {spare_slots} {device.type}")
        self._in_graphs: set[raw.Exchange] = set()
        self._checked_pass = -1
        self.layers = count(1)
        """Numbers for new layers, by which ranks find that they are calling different ones."""
        self.exchange = self._open()

    @staticmethod
    def of(
        group: dist.ProcessGroup, experts: int, spare_slots: int, device: torch.device
    ) -> SharedExchange:
        """Collective, unless the group has one for so many experts and spare slots already."""
        made, key = _SHARED.setdefault(group, {}), (experts, spare_slots, device)
        if key not in made:
            made[key] = SharedExchange(group, *key)
        return made[key]

    def dispatch(
        self, layer: int, shape: Shape, rows: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[raw.Received, raw.Plan, list[Tensor]]:
        """By expert. In a graph the results have room for as many tokens on every rank as on this.

        The list has the table of copies, if there are spare slots.
        """
        tokens, captures = len(rows), raw.is_capturing(rows.device)
        if self._spans_nodes and captures:
            raise InvalidError("between nodes the layer waits for sizes, so it has no CUDA graph.")
        while self._spans_nodes and not _fits(shape, self._first, self._node_of):
            self._grow()
        while True:
            exchange = self.fit(shape)
            most, sent = exchange.config.max_tokens, (rows, ids, weights)
            if captures:
                self._in_graphs.add(exchange.raw)
            elif tokens > most:
                sent = rows[:most], ids[:most], weights[:most]
            bound = self.ranks * tokens if captures else None
            options = bound, captures, True, True
            exchange.raw._set_label(layer)
            chosen = sent[1]
            copies: list[Tensor] = []
            try:
                if self.spare_slots:
                    chosen, *copies = _copies.balance(exchange.raw, chosen, self.spare_slots)
                done = exchange.raw.plan_and_dispatch(
                    (sent[0], None, None), (chosen, sent[2]), *options
                )
            finally:
                exchange.raw._set_label(0)
            if done:
                _calls.keep_sizes(exchange, done[1])
                return done[0], done[1], copies
            self._grow()

    def fit(self, shape: Shape) -> NamedExchange:
        """The exchange for a call of this shape. It involves no other rank."""
        if (config := self._configs.get(shape)) is None:
            config = self._configs[shape] = _config(shape, self._first, self._node_of)
        if self.exchange.config is not config:
            self.exchange.reshape(config)
        return self.exchange

    def all_gather(self, numbers: list[int]) -> list[list[int]]:
        """Up to eight of every rank."""
        exchange = self.fit(NUMBERS).raw
        rows = torch.tensor([numbers + [0] * (8 - len(numbers))] * self.ranks, device=self.device)
        ids = torch.arange(0, self.experts, self._each, device=self.device)[:, None]
        got, _ = exchange.dispatch((rows, None, None), (ids, None), raw.Delivery("by-expert"))
        exchange.synchronize()
        return got.rows[:, : len(numbers)].tolist()

    @contextmanager
    def turn(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    @contextmanager
    def backward(self) -> Iterator[None]:
        """The running pass then ends by raising what the GPU has met, before an optimiser steps."""
        with self.exchange.backward_turn():
            yield
        if self.device.type == "cpu" or raw.is_capturing(self.device):
            return
        if (running := torch._C._current_graph_task_id()) not in (-1, self._checked_pass):
            self._checked_pass = running
            torch.autograd.Variable._execution_engine.queue_callback(self._synchronize)

    def fail(self, error: BaseException) -> None:
        """The call that the peers wait for takes its turn, and they learn why."""
        if isinstance(error, ExchangeEndedError):
            return self._causes.explain(error)
        self._causes.tell(error)
        self.exchange.raw.refuse(error)

    def restart(self) -> None:
        self.exchange.raw.close()
        self._causes.restart()
        self.exchange = self._open()

    def set_timeout(self, seconds: float) -> None:
        self.exchange.raw.set_timeout(seconds)

    def _synchronize(self) -> None:
        with self.turn():
            self.exchange.raw.synchronize()

    def _grow(self) -> None:
        self.exchange.raw.synchronize()
        self._size *= 2
        self.exchange = self._open()

    def _open(self) -> NamedExchange:
        config = self._first = _first_config(self.experts, self.spare_slots, self._size)
        self._configs: dict[Shape, Config] = {}
        exchange = raw.Exchange(self._joined, self.device, config)
        exchange.set_placement([expert // self._each for expert in range(self.experts)])
        if self.device.type == "cuda":
            sms = torch.cuda.get_device_properties(self.device).multi_processor_count
            exchange.set_sms(max(1, sms // SM_SHARE))
        if _timeout is not None:
            exchange.set_timeout(_timeout)
        return NamedExchange(exchange, config, self._spans_nodes)


def _first_config(experts: int, spare_slots: int, size: int) -> Config:
    """Between nodes the bytes are shared out as its top-k asks."""
    return Config(8, experts, 8, max_tokens=1, reserved_bytes=size, spare_slots=spare_slots)


@lru_cache(maxsize=256)
def _fits(shape: Shape, first: Config, node_of: tuple[int, ...]) -> bool:
    return first.tokens_held(_config(shape, first, node_of), node_of) > 0


def _config(shape: Shape, first: Config, node_of: tuple[int, ...]) -> Config:
    if any(node_of):
        tokens = first._most_tokens(shape.top_k, node_of)
    else:
        # A quarter of the window is for the routing: 16 bytes a slot, and two bits a token and rank.
        tokens = first.reserved_bytes // 4 // (16 * shape.top_k + len(node_of) // 4 + 1)
    return replace(
        first,
        top_k=shape.top_k,
        max_tokens=tokens,
        exact=shape.exact,
        dispatch_bytes=shape.row_bytes,
        combine_bytes=shape.row_bytes,
    )


def _all() -> list[SharedExchange]:
    return [shared for made in _SHARED.values() for shared in made.values()]


def set_timeout(seconds: float) -> None:
    """Sets how long this rank's layers wait for another rank, as before a long save or evaluation."""
    global _timeout
    for shared in _all():
        shared.set_timeout(seconds)
    _timeout = seconds


def restart() -> None:
    """Gives the layers new exchanges after an `ExchangeEndedError`. Every rank must call this.

    CUDA graphs must then be captured anew.
    """
    for shared in _all():
        shared.restart()
