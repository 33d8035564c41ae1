"""`ExpertParallel` with spare slots."""

from copy import deepcopy
from functools import partial

import moe
import pytest
import torch
import torch.distributed as dist
from job import assert_same
from moe import HIDDEN, assert_close, assert_gradients, backward_unsplit, batches, loss_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from ferry_ep import ExchangeEndedError, _copies
from ferry_ep.nn import ExpertParallel, _balancing, serving

pytestmark = pytest.mark.peers


@pytest.fixture
def fetched(monkeypatch):
    """The spare slots and the table of each fetch. Some table must have a copy."""
    calls, fetch = [], _copies.fetch
    monkeypatch.setattr(_copies, "fetch", lambda *it: calls.append(it[2:]) or fetch(*it))
    yield calls
    assert any((table >= 0).any() for _, table in calls)


def many(job, seed=0):
    return batches(job, seed, [0 if rank == 1 else 300 for rank in range(job.ranks)])


def models(job, mesh, experts=11):
    """The routers prefer the first experts."""
    unsplit = moe.unsplit_model(job.device, experts)
    for block in unsplit:
        block.router.bias.data[:2] += 2
    return moe.spread(unsplit, mesh, spare_slots=2), unsplit


class Scaled(nn.Module):
    """Its result for a row does not depend on the batch."""

    def __init__(self, number):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(HIDDEN))
        self.register_buffer("offsets", torch.tensor([number, 0, 0], dtype=torch.int8))

    def forward(self, rows):
        return rows.add_(self.offsets[0]) * self.scale


def test_with_exact_no_bit_of_a_sum_changes(job, mesh, fetched):
    torch.manual_seed(0)
    experts, x = [Scaled(it) for it in range(moe.EXPERTS)], many(job)[job.rank].requires_grad_()
    ids, weights = moe.routing(x, experts=4)
    results = []
    for spare_slots in 0, 1:
        layer = ExpertParallel(experts, mesh, exact=True, spare_slots=spare_slots)
        sums = deepcopy(layer)(x, ids, weights)
        results.append([sums.detach(), *torch.autograd.grad(loss_of(sums), x)])
    for plain, balanced in zip(*results, strict=True):
        assert_same(balanced, plain)


class Rescaled(nn.Module):
    """Its buffer follows the batch, and cancels out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(1))

    def forward(self, rows):
        self.scale.fill_(len(rows))
        return rows * self.scale / len(rows)


def test_a_copy_keeps_what_it_has_written_to_its_buffers(job, mesh, fetched):
    layer = ExpertParallel([Rescaled() for _ in range(moe.EXPERTS)], mesh, spare_slots=1)
    x = many(job)[job.rank].requires_grad_()
    # One for each rank: the buffers of a list share the counter by which autograd notices a write.
    ids, weights = moe.routing(x, experts=1, top_k=1)
    (gradient,) = torch.autograd.grad(layer(x, ids, weights).sum(), x)
    assert_close(gradient, weights.sum(1, keepdim=True).expand_as(x))


def test_ranks_that_train_different_parameters_are_told(job, mesh):
    torch.manual_seed(0)
    layer = ExpertParallel([nn.LayerNorm(HIDDEN) for _ in range(moe.EXPERTS)], mesh, spare_slots=1)
    [*layer.parameters()][job.rank % 2].requires_grad_(False)
    x = many(job)[job.rank]
    with pytest.raises(ExchangeEndedError, match="in what learns"):
        loss_of(layer(x, *moe.routing(x))).backward()


def test_a_model_trains_to_the_same_losses(job, mesh, fetched):
    model, unsplit = models(job, mesh)
    experts = [[it for block in each for it in block.moe.parameters()] for each in (model, unsplit)]
    optimisers = [torch.optim.SGD(it, 0.1) for it in experts]
    for step in range(5):
        of_all = many(job, step)
        (loss := loss_of(model(of_all[job.rank]))).backward()
        assert_close(loss, loss_of(unsplit(of_all[job.rank])))
        backward_unsplit(unsplit, of_all)
        assert_gradients(model, unsplit, tolerance=1e-4)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def test_copies_take_no_memory_between_the_passes(job, mesh, fetched):
    model, _ = models(job, mesh)
    loss = loss_of(model(many(job)[job.rank]))
    assert [spare.untyped_storage().size() for spare, _ in fetched] == [0] * 4
    loss.backward()
    assert len(fetched) == 8


@pytest.mark.parametrize(
    "run",
    [
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        lambda model, x: torch.compile(model, backend="eager")(x),
    ],
    ids=["checkpoint", "reentrant", "compiled"],
)
def test_checkpoints_and_the_compiler_give_the_same_gradients(job, mesh, fetched, run):
    (model, unsplit), of_all = models(job, mesh), many(job)
    loss_of(run(model, of_all[job.rank].clone().requires_grad_())).backward()
    backward_unsplit(unsplit, of_all)
    assert_gradients(model, unsplit, tolerance=1e-4)


def test_the_way_for_graphs_gives_the_same_gradients(job, mesh, fetched, monkeypatch):
    monkeypatch.setattr("ferry_ep.nn._balancing._apart", _balancing._in_graph)
    (model, unsplit), of_all = models(job, mesh), many(job)
    loss_of(model(of_all[job.rank])).backward()
    backward_unsplit(unsplit, of_all)
    assert_gradients(model, unsplit, tolerance=1e-4)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_balances_each_batch_anew(job, mesh, fetched):
    model = models(job, mesh)[0].bfloat16()
    first, second = (batches(job, it, [300] * job.ranks)[job.rank].bfloat16() for it in (0, 1))
    expected = model(second)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = model(first)
    first.copy_(second)
    graph.replay()
    assert_close(outputs, expected, 1e-2)


@pytest.mark.parametrize("frozen", ["gate_up_proj", "experts"])
def test_experts_may_be_frozen(job, mesh, fetched, frozen):
    (model, unsplit), x = models(job, mesh), many(job)[job.rank].requires_grad_()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_close(*(torch.autograd.grad(loss_of(it(x)), x)[0] for it in (model, unsplit)), 1e-4)


def test_a_rank_that_has_finished_serves_its_copies(job, mesh, fetched):
    (model, unsplit), x = models(job, mesh), many(job)[0]
    with serving(model):
        for _ in range(2 * (job.rank == 0)):
            assert_close(model(x), unsplit(x))


def test_an_error_in_one_ranks_experts_reaches_all(job, mesh):
    model, _ = models(job, mesh)
    if job.rank == 0:
        model[0].moe.experts.activation = lambda _: 1 / 0
    with pytest.raises(ExchangeEndedError if job.rank else ZeroDivisionError, match="by zero"):
        loss_of(model(many(job)[job.rank])).backward()
    dist.barrier(job.group)
