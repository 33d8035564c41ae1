"""The calls for copies of experts, on tensors of any shape whose first dimension is the experts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from . import raw
from .errors import InvalidError


def balance(
    exchange: raw.Exchange, ids: Tensor, spare_slots: int, align: int = 1, in_order: bool = False
) -> tuple[Tensor, Tensor]:
    """The ids to dispatch, and the table of copies."""
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise InvalidError("ids must be [tokens, top_k].")
    balanced = ids.new_empty(ids.shape)
    copies = ids.new_empty(exchange.ranks, spare_slots, dtype=torch.int32)
    exchange.balance(ids.contiguous(), balanced, copies, align, in_order)
    return balanced, copies


def fetch(exchange: raw.Exchange, experts: Tensor, spare: Tensor, copies: Tensor) -> None:
    _move(exchange.fetch_copies, experts, spare, copies, torch.uint8)


def add(exchange: raw.Exchange, spare: Tensor, experts: Tensor, copies: Tensor) -> None:
    _move(exchange.sum_copies, spare, experts, copies, None)


@contextmanager
def labelled(exchange: raw.Exchange, *numbers: int) -> Iterator[None]:
    """Ranks whose calls have other numbers are out of step, even if their tensors are of one size."""
    exchange._set_label(hash(numbers) % (1 << 32))
    try:
        yield
    finally:
        exchange._set_label(0)


def _move(
    call: Callable[..., None], sent: Tensor, out: Tensor, copies: Tensor, dtype: torch.dtype | None
) -> None:
    """Autograd does not see that `out` changes, so a saved tensor can be filled again."""
    if not all(isinstance(it, Tensor) and it.ndim > 0 for it in (sent, out, copies)):
        raise InvalidError("the experts, the spare slots and their table must be tensors of rows.")
    out = out.data
    rows, out_rows = (_rows(it, dtype or it.dtype) for it in (sent.data, out))
    if rows.shape[1] != out_rows.shape[1]:
        raise InvalidError(
            f"an expert and a spare slot must be of one size, not {[*sent.shape[1:]]} and {[*out.shape[1:]]}."
        )
    written = raw.padded(out_rows)
    call(raw.padded(rows), written, copies.contiguous())
    if written.data_ptr() != out.data_ptr():
        out.copy_(written[:, : rows.shape[1]].view(out.dtype).view(out.shape))


def _rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    columns = tensor.shape[1:].numel() * tensor.element_size() // dtype.itemsize
    return tensor.contiguous().view(-1).view(dtype).view(len(tensor), columns)
