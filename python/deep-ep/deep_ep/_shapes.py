"""What a call needs of a window, and how many bytes that takes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

import ferry_ep

# Windows on a GPU are made of pages of this size.
STEP = 2 << 20
MOST_EXPERTS, MOST_TOP_K, MOST_ROW_BYTES = 8192, 32, 128 << 10
# What a rank may dispatch at once in normal mode.
MOST_TOKENS = 1 << 18
# In place of a shape's tokens: as many as a third of the window has records for.
ANY_TOKENS = -1
# Rows stream at full speed through a ring of so many tokens. With fewer than the second number a
# larger window is worth its set-up, and there is no ring of fewer than the third.
RING_TOKENS, SLOW_RING_TOKENS, CHUNK = 384, 128, 32
# What the size hints are enough for between nodes.
NODE_RANKS, NODES_TOP_K = 8, 16
LEAST_STREAMING_BYTES, USUAL_MOST_BYTES = 48 << 20, 128 << 20


class Shape(NamedTuple):
    """The maxima of a call. It depends on no earlier call, which some ranks may have refused."""

    experts: int
    tokens: int
    top_k: int
    dispatch_bytes: int = 16
    combine_bytes: int = 16
    exact: bool = False
    whole: bool = False
    """The window must hold all the rows at once."""
    lent_bytes: int = 0
    fixed: bool = False
    """Between nodes, messages have the size of `tokens`, so that the host does not wait."""
    late_weights: bool = False

    def sending(self, rows: Tensor, scales: Tensor | None = None) -> Shape:
        """With room for these rows, and for as many BF16 values both ways."""
        scale_bytes = 0 if scales is None else scales.shape[1] * scales.element_size()
        sent = rows.shape[1] * rows.element_size() + round_up(scale_bytes, 4)
        return self.of_hidden(rows.shape[1], sent)

    def of_hidden(self, hidden: int, sent: int = 0) -> Shape:
        back = min(round_up(2 * hidden, 16), MOST_ROW_BYTES)
        return _with_rows(self, max(sent, back), back)

    def returning(self, rows: Tensor) -> Shape:
        back = rows.shape[-1] * rows.element_size()
        return self if back <= self.combine_bytes else _with_rows(self, 0, round_up(back, 16))


ANY_SHAPE = Shape(MOST_EXPERTS, 1, 1)


class Kind(NamedTuple):
    """What is settled when a window is made."""

    ranks: int
    mode: ferry_ep.Mode = "throughput"
    """A window that starts in latency mode has room for packets."""
    tracks: int = 1
    masks: bool = False
    node_of: tuple[int, ...] = ()
    """By rank, if there are several."""
    first: Shape = ANY_SHAPE
    """The shape of set-up. Between nodes the bytes are shared out as its top-k and `exact` ask."""

    def on(self, node_of: Sequence[int], top_k: int = 8, exact: bool = False) -> Kind:
        """For ranks on these nodes, whose calls will mostly have this top-k."""
        if not any(node_of):
            return self
        first = self.first._replace(
            top_k=top_k, exact=exact, late_weights=self.first.late_weights and not exact
        )
        return self._replace(node_of=tuple(node_of), first=first)

    def for_hints(self, top_k: int = 8, exact: bool = False) -> set[Kind]:
        """A size hint cannot know the nodes, and is enough for one and for nodes of the usual size."""
        return {self, self.on([rank // NODE_RANKS for rank in range(self.ranks)], top_k, exact)}

    def ring(self, tokens: int) -> int:
        """What stands for a ring of so many tokens on one node. Each node adds one to a window."""
        return max(min(tokens, CHUNK), tokens * 2 // (max(self.node_of, default=1) + 1))


# Most calls repeat an earlier one, and finding these costs the host less than making them.
@lru_cache(maxsize=1024)
def _with_rows(shape: Shape, sent: int, back: int) -> Shape:
    return shape._replace(
        dispatch_bytes=max(shape.dispatch_bytes, sent), combine_bytes=max(shape.combine_bytes, back)
    )


@lru_cache(maxsize=1024)
def config_of(kind: Kind, shape: Shape, size: int) -> ferry_ep.Config:
    """The settings of a window of `size` bytes."""
    tokens = token_limit(kind, shape.top_k, size) if shape.tokens == ANY_TOKENS else shape.tokens
    return ferry_ep.Config(
        1,
        shape.experts,
        shape.top_k,
        max_tokens=tokens,
        dispatch_bytes=shape.dispatch_bytes,
        combine_bytes=shape.combine_bytes,
        exact=shape.exact,
        late_weights=shape.late_weights,
        lent_bytes=shape.lent_bytes,
        fixed_messages=shape.fixed,
        reserved_bytes=size,
        mode=kind.mode,
        tracks=kind.tracks,
        copy_cost=1,
        mask_dead_ranks=kind.masks,
    )


@lru_cache(maxsize=1024)
def token_limit(kind: Kind, top_k: int, size: int) -> int:
    """Normal mode takes fewer tokens than this. On one node each has 16 bytes a slot, and two bits a rank."""
    if kind.node_of:
        return min(
            MOST_TOKENS + 1, config_of(kind, kind.first, size)._most_tokens(top_k, kind.node_of)
        )
    return max(1, min(MOST_TOKENS + 1, size // 3 // (16 * top_k + kind.ranks // 4 + 1)))


@lru_cache(maxsize=1024)
def holds(kind: Kind, size: int, shape: Shape, ring: int) -> bool:
    """Whether a window of `size` bytes serves the shape, with at least so many tokens in any `ring`."""
    first, shaped = config_of(kind, kind.first, size), config_of(kind, shape, size)
    wanted, ranks = (
        shaped.max_tokens if shape.whole else min(shaped.max_tokens, kind.ring(ring)),
        kind.node_of or kind.ranks,
    )
    if shape.tokens == ANY_TOKENS and shaped.max_tokens <= SLOW_RING_TOKENS:
        return False
    return first.tokens_held(shaped, ranks) >= wanted and first.window_bytes(ranks) <= size


def least_size(is_enough: Callable[[int], bool]) -> int:
    steps = 1
    while not is_enough(steps * STEP):
        steps *= 2
    return STEP * bisect_left(range(steps), True, steps // 2, key=lambda it: is_enough(it * STEP))


@lru_cache(maxsize=1024)
def size_for(kind: Kind, shape: Shape, ring: int = RING_TOKENS) -> int:
    size = least_size(lambda size: holds(kind, size, shape, ring))
    return max(size, LEAST_STREAMING_BYTES) if shape.tokens == ANY_TOKENS else size


@lru_cache(maxsize=64)
def most_useful_size(kind: Kind) -> int:
    """Of the bytes that a caller gives for rows that stream, a window takes no more than this."""
    longest = Shape(1, ANY_TOKENS, MOST_TOP_K, MOST_ROW_BYTES, MOST_ROW_BYTES)
    return max(USUAL_MOST_BYTES, size_for(kind, longest, CHUNK))


@lru_cache(maxsize=64)
def streaming_size(kind: Kind, hidden: int, tokens: int = ANY_TOKENS) -> int:
    """The bytes through which rows stream at full speed, whatever the top-k."""
    any_tokens = Shape(1, ANY_TOKENS, MOST_TOP_K).of_hidden(hidden)
    size = min(size_for(kind, any_tokens), most_useful_size(kind))
    return max(
        size,
        size_for(
            kind,
            any_tokens._replace(tokens=tokens),
            CHUNK if size == most_useful_size(kind) else SLOW_RING_TOKENS,
        ),
    )


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step
