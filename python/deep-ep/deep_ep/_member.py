"""One rank's part in a buffer: its group, its private stream, and the exchanges made so far."""

import os
from dataclasses import replace
from weakref import WeakSet

import torch
import torch.distributed as dist

import ferry_ep
from ferry_ep import raw

from ._checks import require


class Member:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = raw.join(group)
        self.rank, self.ranks, self.node_of = self.group.rank, self.group.ranks, self.group.node_of
        self.spans_nodes = any(self.node_of)
        self._timeout = None if os.environ.get("FERRY_TIMEOUT") else timeout
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._exchanges: WeakSet[raw.Exchange] = WeakSet()
        self._destroyed = False

    def stream(self, device: torch.device) -> torch.cuda.Stream:
        stream = self._streams.get(device)
        if stream is None:
            stream = self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return stream

    def open(self, device: torch.device, config: ferry_ep.Config) -> list[raw.Exchange]:
        """Sets up an exchange, together with every other rank, and returns its tracks."""
        require(not self._destroyed, "the buffer has been destroyed.")
        require(
            not is_capturing(device),
            "the buffer has no window for a call of this size, and cannot make one while a graph "
            "is being captured.\nMake the same call once beforehand.",
        )
        first = raw.Exchange(self.group, device, replace(config, timeout=self._timeout))
        tracks = [first, *map(first.track, range(1, config.tracks))]
        self._exchanges.update(tracks)
        return tracks

    def destroy(self) -> None:
        self._destroyed = True
        for exchange in list(self._exchanges):
            exchange.close()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
