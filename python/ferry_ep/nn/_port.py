"""One layer's way to its shared exchange: the four calls, on rows of any length."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .. import _backward, _calls, _compiling, raw
from .._named import NamedExchange
from ..errors import InvalidError
from ..exchange import resolve_device
from ._shared import Shape, SharedExchange

_BY_NUMBER: WeakValueDictionary[int, Port] = WeakValueDictionary()


class Port:
    """A plan passes between its calls as bytes and as `sizes`: its room, and whether that is the worst case."""

    def __init__(
        self, mesh: DeviceMesh, experts: int, exact: bool, spare_slots: int = 0, layer: int = 0
    ) -> None:
        """The experts are spread along the mesh's last dimension. A copy keeps the number of its `layer`."""
        self.exact, self.device = exact, resolve_device(mesh.device_type)
        self.group = mesh.get_group(mesh.ndim - 1)
        self.shared = SharedExchange.of(self.group, experts, spare_slots, self.device)
        self.layer = layer or next(self.shared.layers)
        self._made_of = mesh, experts, exact, spare_slots, self.layer
        self.handle = _compiling.new_handle(self.device)
        self.number = len(self.handle)
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device=self.device, requires_grad=True)
        self.announce: Callable[[Tensor, Tensor, int], None] | None = None
        """While serving, it is given each call's rows, ids and `autocast` first."""
        _BY_NUMBER[self.number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, self._made_of

    def dispatch(self, rows: Tensor, ids: Tensor, weights: Tensor, autocast: int) -> list[Tensor]:
        """`autocast` says which type it has been set to."""
        with self.shared.turn():
            if self.announce:
                self.announce(rows, ids, autocast)
            sent = raw.padded(rows), ids.contiguous(), weights.contiguous()
            got, plan, copies = self.shared.dispatch(
                self.layer, self._shape(sent[0], ids.shape[1]), *sent
            )
            worst_case = raw.is_capturing(rows.device)
            sizes = torch.tensor([*plan._room, worst_case], device="cpu")
            assert got.weights is not None
            return [_cut(got.rows, rows), got.weights, got.counts, plan.memory, sizes, *copies]

    def combine(
        self, memory: Tensor, sizes: Tensor, routed: list[int], rows: Tensor, weights: Tensor | None
    ) -> Tensor:
        with self.shared.turn():
            exchange, plan, _ = self._reopen(memory, sizes, routed, padded := raw.padded(rows))
            return _cut(_calls.combine(exchange, plan, padded, weights, None), rows)

    def reverse_combine(
        self,
        memory: Tensor,
        sizes: Tensor,
        routed: list[int],
        sums: Tensor,
        height: int,
        rows: Tensor | None,
        weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        with self.shared.turn():
            exchange, plan, worst_case = self._reopen(
                memory, sizes, routed, padded := raw.padded(sums)
            )
            summed = (
                [height, padded.shape[1]],
                worst_case,
                None if rows is None else raw.padded(rows),
            )
            with self.shared.backward():
                rows, weights = _backward.of_combine(exchange, plan, padded, *summed, weights)
            return _cut(rows, sums), weights

    def reverse_dispatch(
        self, memory: Tensor, sizes: Tensor, routed: list[int], rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        with self.shared.turn():
            exchange, plan, _ = self._reopen(memory, sizes, routed, padded := raw.padded(rows))
            with self.shared.backward():
                sums, slots = _backward.of_dispatch(exchange, plan, padded, weights, routed[1])
            return _cut(sums, rows), slots

    def exchange_for(self, rows: Tensor, top_k: int) -> Callable[[], NamedExchange]:
        """What finds the exchange that has brought these rows, in the same shape."""
        return partial(self.shared.fit, self._shape(raw.padded(rows[:0]), top_k))

    def _shape(self, rows: Tensor, top_k: int) -> Shape:
        return Shape(rows.shape[1] * rows.element_size(), top_k, self.exact)

    def _reopen(
        self, memory: Tensor, sizes: Tensor, routed: list[int], rows: Tensor
    ) -> tuple[NamedExchange, raw.Plan, bool]:
        *room, worst_case = sizes.tolist()
        exchange = self.shared.fit(self._shape(rows, routed[1]))
        return (
            exchange,
            _calls.reopen(exchange, "by-expert", 1, memory, routed, room),
            bool(worst_case),
        )


def find(number: int) -> Port:
    port = _BY_NUMBER.get(number)
    if port is None:
        raise InvalidError("the layer is gone.")
    return port


def _cut(rows: Tensor, like: Tensor) -> Tensor:
    width = like.shape[1]
    if rows.shape[1] == width:
        return rows
    return rows[:, :width].clone(memory_format=torch.contiguous_format)
