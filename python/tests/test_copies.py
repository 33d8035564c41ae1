"""Copies of experts, through `Exchange`."""

import time

import pytest
import torch
import torch.distributed as dist
from job import EXPERTS, assert_same, factor

import ferry_ep
from ferry_ep import ExchangeEndedError, InvalidError, raw

pytestmark = pytest.mark.peers


def gathered(job, value):
    dist.all_gather_object(values := [None] * job.ranks, value, job.group)
    return values


def skewed(job):
    """Every token that has a first expert has expert 0."""
    batch = job.batch()
    batch.all_ids[(batch.all_ids == 0) & (torch.arange(4) > 0)] = -1
    batch.all_ids[:, 0].clamp_(max=0)
    batch.ids = batch.own(batch.all_ids)
    return batch


def round_trip(exchange, batch, ids, factors, x=None):
    got, plan = exchange.dispatch(
        batch.x if x is None else x, ids, batch.weights, layout="by-expert"
    )
    rows = got.rows * factors.repeat_interleave(got.counts)[:, None]
    return exchange.combine(rows, plan, weighted=True), got.counts


def factors_of(job, experts):
    return factor(torch.tensor(experts)).to(job.device, torch.bfloat16)


def test_a_placement_from_the_loads_lowers_the_busiest_rank_and_changes_no_sum(job):
    exchange, batch = job.exchange(fixed_copies=job.ranks, exact=True), skewed(job)
    placement, busiest, gradients = raw.contiguous_placement(EXPERTS, job.ranks), [], []
    placement = [[rank] for rank in placement]
    for _ in range(2):
        exchange.set_placement(placement)
        held = [it for it, ranks in enumerate(placement) for rank in ranks if rank == job.rank]
        held += [0] * (exchange.local_experts - len(held))
        x = batch.x.clone().requires_grad_()
        sums, counts = round_trip(exchange, batch, batch.ids, factors_of(job, held), x)
        assert_same(sums.detach(), batch.sum_over_slots(weighted=True))
        gradients += torch.autograd.grad(sums.sum(), x)
        loads = gathered(job, counts.tolist())
        busiest.append(max(map(sum, loads)))
        placement = ferry_ep.rebalanced(placement, loads, job.ranks)
    assert len(placement[0]) > 1 and busiest[1] < busiest[0]
    assert_same(*gradients)


def test_a_balanced_batch_has_the_same_sums_and_its_copies_gradients_return(job):
    exchange, batch = job.exchange(spare_slots=2, copy_cost=2, exact=True), skewed(job)
    own, spare = factors_of(job, batch.experts), factors_of(job, [0, 0])
    ids, copies = exchange.balance(batch.ids)
    exchange.fetch_copies(own, spare, copies)
    sums, counts = round_trip(exchange, batch, ids, torch.cat([own, spare]))
    assert_same(sums, batch.sum_over_slots(weighted=True))
    loads = gathered(job, int(counts.sum()))
    assert (copies >= 0).any() and max(loads) - min(loads) <= 2 * job.ranks

    own_rows, spare_rows = counts.float().split([len(own), 2])
    exchange.sum_copies(spare_rows, own_rows, copies)
    assert own_rows.tolist() == [int((batch.all_ids == it).sum()) for it in batch.experts]


def test_what_cannot_have_copies_is_refused_on_every_rank(job):
    with pytest.raises(InvalidError, match="disagree on spare_slots"):
        job.exchange(spare_slots=1 + job.rank % 2)
    with pytest.raises(InvalidError, match="Config.mask_dead_ranks"):
        job.exchange(spare_slots=1, mask_dead_ranks=True)
    exchange, batch = job.exchange(spare_slots=1), job.batch()
    with pytest.raises(InvalidError, match='grouped layout, not the layout "by-rank"'):
        exchange.dispatch(batch.x, batch.ids)
    with pytest.raises(InvalidError, match="expert 1 is placed on no rank"):
        exchange.set_placement([0, [], *[0] * (EXPERTS - 2)])
    with pytest.raises(InvalidError, match="Config.fixed_copies is 0"):
        exchange.set_placement([[0, 1], *[0] * (EXPERTS - 1)])
    _, copies = exchange.balance(batch.ids)
    with pytest.raises(InvalidError, match="of one size"):
        exchange.fetch_copies(batch.x.new_ones(4, 3), batch.x.new_ones(1, 2), copies)
    with pytest.raises(InvalidError, match="overlap the ids"):
        exchange.raw.balance(ids := batch.ids.new_zeros(40, 4), ids, copies)
    exchange.balance(batch.ids)
    exchange.synchronize()


@pytest.mark.parametrize("fault", ["refused", "waited"])
def test_a_rank_that_fails_or_never_calls_is_named(job, fault):
    exchange, batch = job.exchange(spare_slots=1), job.batch()
    exchange.set_timeout(0.5 if fault == "waited" else 20)
    dist.barrier(job.group)
    start = time.monotonic()
    if job.rank > 0:
        with pytest.raises(ExchangeEndedError, match="rank 0 refused|for rank 0"):
            exchange.balance(batch.ids)
            exchange.synchronize()
        assert time.monotonic() - start < 10
    elif fault == "refused":
        with pytest.raises(InvalidError, match="ids must be"):
            exchange.balance(batch.ids[0])
    dist.barrier(job.group)


def test_a_backward_pass_may_stop_at_the_copies(job):
    exchange, batch = job.exchange(spare_slots=1), job.batch()
    x, ids = batch.x.requires_grad_(), exchange.balance(batch.ids)[0]
    factors = factors_of(job, [*batch.experts, 0]).requires_grad_()
    sums, counts = round_trip(exchange, batch, ids, factors, x)
    assert torch.autograd.grad(sums.sum(), factors)[0][counts > 0].all()
