"""A buffer's memory, which takes the shape of each call.

It is a number of bytes, taken when the buffer is made, and grows only for a call that they cannot serve.
"""

from __future__ import annotations

import torch

from ferry_ep import raw

from . import _shapes
from ._shapes import CHUNK, SLOW_RING_TOKENS, STEP, Kind, Shape, config_of
from ._state import LOG, BufferState, default_device

Tracks = list[raw.Exchange]


class Window:
    """Handles hold it, so they outlive their buffer. Every rank must ask for the same shapes."""

    def __init__(self, state: BufferState, kind: Kind, size: int, setting: str) -> None:
        """`setting` is the argument by which the caller has given the bytes."""
        self.state, self.kind = state, kind
        self.device: torch.device | None = None
        """Where it lies, once it has been made."""
        self.size, self._setting, self._is_used, self._on_gpu = 0, setting, False, False
        self.tracks: Tracks = []
        self.outgrown: list[Tracks] = []
        """Those that graphs keep."""
        self._shapes: list[Shape | None] = [None] * kind.tracks
        if (size := size // STEP * STEP) > 0 and _shapes.holds(kind, size, kind.first, 1):
            self.size, device = size, default_device()
            # Between nodes a wrong guess would load the wrong network library.
            if not state.spans_nodes or device.type == "cuda" or not torch.cuda.is_available():
                self._open(device, size)
        self.given = self.size

    def fit(self, shape: Shape, like: torch.Tensor, track: int = 0) -> raw.Exchange:
        """The exchange for a call of this shape, on the device of `like`."""
        if self._shapes[track] != shape:
            self._reshape(shape, like.device, track)
        exchange = self.tracks[track]
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self.state.in_graphs.add(exchange)
        return exchange

    def serves(self, shape: Shape, size: int) -> bool:
        is_largest = not shape.whole and size >= _shapes.most_useful_size(self.kind)
        return _shapes.holds(self.kind, size, shape, CHUNK if is_largest else SLOW_RING_TOKENS)

    def grow(self, device: torch.device, least: int = 0) -> None:
        before = self.size
        self._open(device, max(2 * before, least))
        LOG.warning(
            "rank %d: a call did not fit the buffer's window of %d bytes, so it has taken %d now. "
            "To take them at start-up, give as many as %s, or what the size hint says.",
            *(self.state.rank, before, self.size, self._setting),
        )

    def _reshape(self, shape: Shape, device: torch.device, track: int) -> None:
        if not (self.size and self.serves(shape, self.size)):
            self.grow(device, _shapes.size_for(self.kind, shape))
        elif not self._is_used and device != self.device:
            # The constructor could only guess where the tensors would be.
            self.tracks = []
            self._open(device, self.size)
        self.tracks[track].reshape(config_of(self.kind, shape, self.size))
        self._shapes[track], self._is_used = shape, True

    def _open(self, device: torch.device, size: int) -> None:
        """The old tracks go once no graph and no call in flight holds them."""
        old = self.tracks if self._is_used else []
        device = old[0].device if old else device
        self.tracks = self.state.open(device, config_of(self.kind, self.kind.first, size))
        for track, earlier in zip(self.tracks, old, strict=False):
            track.inherit_plans(earlier)
        self.device = device
        self.size, self._on_gpu = size, self.tracks[0].device.type == "cuda"
        self._shapes = [None] * self.kind.tracks
        if self.state.in_graphs.intersection(old):
            self.outgrown.append(old)
