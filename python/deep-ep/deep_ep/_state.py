"""What a buffer's calls share: its group, its private stream, its exchanges and its failure."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.autograd import profiler

import ferry_ep
from ferry_ep import raw

from ._checks import require
from ._names import Names

LOG = logging.getLogger("ferry_ep")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class BufferState:
    def __init__(
        self, group: dist.ProcessGroup, timeout: float, names: Names, masks: bool = False
    ) -> None:
        """`names` are what the buffer's callers call ferry's settings."""
        self.group = raw.join(group, patient=False)
        self.rank, self.ranks, self.node_of = self.group.rank, self.group.ranks, self.group.node_of
        self.spans_nodes = any(self.node_of)
        self._timeout = None if os.environ.get("FERRY_TIMEOUT") else timeout
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._exchanges: WeakSet[raw.Exchange] = WeakSet()
        self._destroyed = False
        self._names, self.masks = names, masks
        self.in_graphs: set[raw.Exchange] = set()
        """Those whose addresses a graph may hold."""
        self.ending: Callable[[], ferry_ep.ExchangeEndedError] | None = None
        """Makes the error that has ended the buffer, or that holds until this rank is unmasked."""

    def comm_stream(self) -> torch.cuda.Stream:
        return self.stream(torch.device("cuda", torch.cuda.current_device()))

    def stream(self, device: torch.device) -> torch.cuda.Stream:
        stream = self._streams.get(device)
        if stream is None:
            stream = self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return stream

    def open(self, device: torch.device, config: ferry_ep.Config) -> list[raw.Exchange]:
        """Sets up an exchange, together with every other rank, and returns its tracks."""
        require(not self._destroyed, "the buffer has been destroyed.")
        require(
            not raw.is_capturing(device),
            "the buffer has no window for a call of this size, and cannot make one while a graph "
            "is being captured.\nGive it the bytes that its size hint says.",
        )
        with self.noting():
            first = raw.Exchange(self.group, device, replace(config, timeout=self._timeout))
        tracks = [first, *map(first.track, range(1, config.tracks))]
        self._exchanges.update(tracks)
        return tracks

    def note(self, error: BaseException) -> None:
        """Puts an error in the caller's words. A rank that is masked in one window calls on none."""
        if isinstance(error, ferry_ep.FerryError):
            error.args = (self._names.spell(str(error)),)
        if isinstance(error, ferry_ep.MaskedError) and self.ending is None:
            self.ending = partial(ferry_ep.MaskedError, str(error))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """For what takes no turn."""
        try:
            yield
        except BaseException as error:
            self.note(error)
            raise

    def unmask(self) -> None:
        if self.ending is not None and isinstance(self.ending(), ferry_ep.MaskedError):
            self.ending = None

    def fail(self, error: BaseException) -> None:
        """Takes a failed call's turn wherever the peers may be making it: on any track, or in set-up."""
        self.note(error)
        if self._destroyed or isinstance(error, ferry_ep.MaskedError):
            return
        in_set_up = not self.group.refuse(error, for_good=False)
        # A set-up can be tried again, and the windows that mask do without a missing rank.
        if isinstance(error, ferry_ep.ExchangeEndedError) and (
            error.missing_rank is None or not (in_set_up or self.masks)
        ):
            self.ending = partial(ferry_ep.ExchangeEndedError, str(error), error.missing_rank)
            self.group.refuse(error, for_good=True)
        for exchange in list(self._exchanges):
            exchange.refuse(error)
            if raw.is_capturing(exchange.device):
                self.in_graphs.add(exchange)

    def finish(self, half: Callable[[], T]) -> T:
        """Runs the rest of a call, which its caller has put off."""
        try:
            return half()
        except BaseException as error:
            self.fail(error)
            raise

    def destroy(self) -> None:
        self._destroyed = True
        for exchange in list(self._exchanges):
            exchange.close()


def collective(method: Method) -> Method:
    """For a buffer's methods that every rank calls. One that fails still takes its turn."""

    @wraps(method)
    def call(buffer: Any, *arguments: Any, **options: Any) -> Any:
        state: BufferState = buffer._state
        if state.ending is not None:
            raise state.ending()
        try:
            if profiler._is_profiler_enabled:
                with profiler.record_function(f"deep_ep::{method.__qualname__}"):
                    return method(buffer, *arguments, **options)
            return method(buffer, *arguments, **options)
        except BaseException as error:
            state.fail(error)
            raise

    return cast(Method, call)


@contextmanager
def receiving(exchange: raw.Exchange) -> Iterator[None]:
    """For what lies between a send and the end of its receive half, which cannot be tried again."""
    try:
        yield
    except BaseException as error:
        exchange.abandon(error)
        raise


def default_device() -> torch.device:
    """Where a buffer's calls will be, as far as its constructor can tell."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
