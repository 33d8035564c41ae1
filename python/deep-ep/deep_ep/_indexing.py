"""Handles that DeepEP has as tuples. Few callers look into one, so each item is worked out when read."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferry_ep import raw

from ._window import Window


class LazyTuple(Sequence[Any]):
    __slots__ = ()

    @abstractmethod
    def _items(self) -> Sequence[Callable[[], Any] | None]:
        """What gives each item. DeepEP's state of its own rings is None."""

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(map(self.__getitem__, range(len(self))[index]))
        item = self._items()[index]
        return item and item()


class Arrivals(NamedTuple):
    """The fields of `Contents`, as int32 tensors on the plan's device."""

    homes: Tensor
    tokens: Tensor
    experts: Tensor
    rows: Tensor

    @staticmethod
    def of(window: Window, plan: raw.Plan) -> "Arrivals":
        """The host waits for the plan."""
        with window.state.noting():
            it = window.tracks[0].contents(plan)
        homes, tokens, experts, rows = (
            torch.tensor(part, dtype=torch.int32, device=plan.memory.device)
            for part in (it.homes, it.tokens, it.experts, it.rows)
        )
        return Arrivals(homes, tokens, experts.view(-1, plan.top_k), rows.view(-1, plan.top_k))
