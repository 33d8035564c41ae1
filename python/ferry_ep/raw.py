"""The Rust library's calls, most on tensors that the caller owns. None is differentiable.

A list counts as one column, and a tensor of three dimensions as its slabs one after another. All
but scales must be contiguous.
"""

from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ._group import join
from ._native import (
    Event,
    Exchange,
    Group,
    LocalCounter,
    Plan,
    ReceiveHalf,
    contiguous_placement,
    current_stream,
)
from .config import Cast, Layout

__all__ = [
    "Bias",
    "Bound",
    "Combine",
    "Combined",
    "Delivery",
    "Event",
    "Exchange",
    "Group",
    "Inbox",
    "LocalCounter",
    "Payload",
    "Plan",
    "ReceiveHalf",
    "Received",
    "Routing",
    "Signals",
    "Weighted",
    "aligned",
    "contiguous_placement",
    "current_stream",
    "is_capturing",
    "is_recording",
    "join",
    "padded",
]

Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None

# The binding reads the fields of these tuples by position. Plain tuples serve too, and are
# cheaper to make.


class Payload(NamedTuple):
    """What a dispatch moves."""

    rows: Tensor
    scales: Tensor | None = None
    """`[tokens, any]` of one or four bytes each, with any strides. For "nvfp4", its global scale."""
    cast: Cast | None = None


class Routing(NamedTuple):
    """The router's choices, `[tokens, top_k]`."""

    ids: Tensor
    weights: Tensor | None = None


class Delivery(NamedTuple):
    """How `Exchange.dispatch` hands over what it brings, in new tensors."""

    layout: Layout = "by-rank"
    align: int = 1
    worst_case: bool = False
    """Size them for any routing, so that the host does not wait. The padded layout always does."""
    zero_padding: bool = False
    slab_scales: bool | Literal["tiled"] = False
    """The scales of each slab are column-major, or lie in the tiles of block-scaled tensor cores.

    Byte `j` of row `r` is then at `[slab, r // 128, j // 4, r % 32, r % 128 // 32, j % 4]`.
    """
    loads: Tensor | None = None
    waits: Tensor | None = None
    """Both as in `Inbox`."""


class Bound(NamedTuple):
    """The same for `Exchange.dispatch_bounded`."""

    layout: Layout
    align: int
    """By rank it is for `Plan.expert_ends` alone."""
    tokens: int
    """The most that any rank has."""
    column_major: bool = False
    """Of the scales."""
    zeroed: bool = False
    """The tensors start as zeros."""
    zero_padding: bool = False
    loads: Tensor | None = None


class Received(NamedTuple):
    """What a dispatch brought. With the padded layout, `rows` below is `local experts, slab`."""

    rows: Tensor
    """`[rows, values]`, in the type that was sent, or float8_e4m3fn after a cast, or uint8 for NVFP4."""
    scales: Tensor | None
    """`[rows, any]`, if the rows have any. NVFP4's are float8_e4m3fn, and MXFP8's uint8."""
    ids: Tensor | None
    """By rank: local ids `[rows, top_k]`, with -1 in other ranks' slots."""
    weights: Tensor | None
    """If any were sent: `[rows, top_k]` by rank, with 0 in other ranks' slots, or `[rows, 1]`."""
    counts: Tensor
    """int32 by local expert: its real rows or, by rank, the slots that name it."""
    offsets: Tensor | None
    """By expert: int32, each local expert's first row and then the end."""


class Inbox(NamedTuple):
    """Where a dispatch writes. The tensors may have more rows than the plan."""

    rows: Tensor
    scales: Tensor | None = None
    """`[rows, words]` of any strides, or slabs that are each row-major or column-major."""
    ids: Tensor | None = None
    weights: Tensor | None = None
    counts: Tensor | None = None
    offsets: Tensor | None = None
    loads: Tensor | None = None
    """int32 totals, by local expert, to add the counts to."""
    waits: Tensor | None = None
    """int64 totals, by rank, to add the longest wait for it to, in nanoseconds."""
    zero_padding: bool = False


class Weighted(NamedTuple):
    """A weighted combine, for `Exchange.redispatch_into` to reverse."""

    rows: Tensor
    weights: Tensor
    """float32, one for each row."""
    gradients: Tensor
    """Where the gradients of those go."""


class Combine(NamedTuple):
    """The experts' outputs, and how to sum them."""

    rows: Tensor | None
    """None for a combine in place, of the tensor that `Exchange.lend` last gave."""
    weighted: bool | Tensor = False
    """Multiply each grouped row by the weight that it was dispatched with, or by its one of these."""
    exact: bool = False
    gradients: Tensor | None = None
    """float32 values to carry back, in the shape of `Inbox.weights`."""


class Signals(NamedTuple):
    """By which experts that still run tell an exact combine of slabs what they have finished."""

    words: Tensor
    """int32 or uint32, by local expert and block of its slab."""
    value: int
    """What a word holds once its rows are finished."""
    block_rows: int | None = None
    """The default is the whole slab."""
    sms: int | None = None
    """The most that wait for the words. The default is 8."""


class Combined(NamedTuple):
    """Where a combine writes, and what the token's own rank adds."""

    rows: Tensor
    bias: Bias = None
    """A pair is added up in float32."""
    weights: Tensor | Routing | None = None
    """`[tokens, top_k]` to apply in place of dispatch's, to grouped rows.

    Unless the combine is exact, that needs `Config.late_weights`, and each other node rounds its sum.

    In a `Routing`, the slots whose ids are -1 by now add nothing, whatever their rows hold.
    """
    gradients: Tensor | None = None
    waits: Tensor | None = None


def aligned(rows: Tensor) -> Tensor:
    """The rows as the calls take them: contiguous, from a multiple of 16 bytes. It may copy them."""
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows


def padded(rows: Tensor) -> Tensor:
    """The same, with zeros that fill each row to a multiple of 16 bytes."""
    missing = -rows.shape[1] % (16 // rows.element_size())
    return aligned(F.pad(rows, (0, missing)) if missing else rows)


def is_capturing(device: torch.device) -> bool:
    """Whether a call would go into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Whether a call's padding could reach a gradient: in grad mode, or in an `autograd.Function`."""
    # Such a function turns off the forward mode too, as otherwise only inference mode does.
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
