"""What `ExpertParallel` computes."""

import io
from copy import deepcopy

import moe
import pytest
import torch
import torch.distributed as dist
from job import assert_same
from moe import EXPERTS, HIDDEN, Unsplit, assert_close, batches, routing
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import ferry_ep.nn
from ferry_ep.nn import ExpertParallel, GatedExperts, _shared


class Doubling(nn.Module):
    def forward(self, rows, counts):
        return 2 * rows


def pair(job, mesh, experts=None, **options):
    torch.manual_seed(0)
    experts = (experts or (lambda: GatedExperts(EXPERTS, HIDDEN, 16)))().to(job.device)
    return ExpertParallel(deepcopy(experts), mesh, **options), Unsplit(experts)


def compare(job, layer, unsplit, of_all, experts=EXPERTS):
    """The sums, and the gradients of this rank's inputs. It leaves the parameters' on both."""
    inputs = [[x, *routing(x, experts)] for x in of_all]
    for x, ids, weights in inputs:
        ids[::4, 1], ids[::5, 2] = -1, ids[::5, 0]
        x.requires_grad_(), weights.requires_grad_()
    expected = [unsplit(*it) for it in inputs]
    sum(moe.loss_of(it) / job.ranks for it in expected).backward()
    x, ids, weights = (it.detach().requires_grad_(it.requires_grad) for it in inputs[job.rank])
    sums = layer(x, ids, weights)
    moe.loss_of(sums).backward()
    assert_close(sums, expected[job.rank])
    assert_close(x.grad, inputs[job.rank][0].grad * job.ranks)
    assert_close(weights.grad, inputs[job.rank][2].grad * job.ranks)


@pytest.mark.parametrize("experts", [EXPERTS, 11])
@pytest.mark.parametrize("exact", [False, True])
def test_gated_experts_give_the_sums_and_gradients_of_one_process(job, mesh, experts, exact):
    layer, unsplit = pair(job, mesh, lambda: GatedExperts(experts, HIDDEN, 16), exact=exact)
    assert all(
        isinstance(it, DTensor) and it.placements == (Shard(0),) for it in layer.parameters()
    )
    compare(job, layer, unsplit, batches(job), experts)
    moe.assert_gradients(layer, unsplit)


def test_a_list_of_any_modules_serves_with_rows_of_any_length(job, mesh):
    def experts():
        return nn.ModuleList(
            nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)) for _ in range(EXPERTS)
        )

    layer, unsplit = pair(job, mesh, experts)
    compare(job, layer, unsplit, batches(job, hidden=7))
    for name, stacked in layer.experts.expert.named_parameters():
        assert_close(
            stacked.grad, torch.stack([it.get_parameter(name).grad for it in unsplit.experts])
        )


def test_an_expert_may_work_in_place_and_use_a_module_twice(job, mesh):
    def expert():
        twice = nn.Linear(HIDDEN, HIDDEN)
        return nn.Sequential(nn.ReLU(), twice, nn.Tanh(), twice)

    layer, unsplit = pair(job, mesh, lambda: nn.ModuleList(expert() for _ in range(EXPERTS)))
    layer.experts.expert[0].inplace = True
    for seed in range(2):
        compare(job, layer, unsplit, batches(job, seed))
    expected = torch.stack([it[1].weight.grad for it in unsplit.experts])
    assert_close(layer.experts.expert[3].weight.grad, expected)


def test_a_rank_that_serves_follows_its_peers_autocast(job, mesh):
    layer, states = ExpertParallel(Doubling(), mesh, num_experts=EXPERTS), []
    layer.experts.register_forward_hook(
        lambda *_: states.append(torch.is_autocast_enabled(job.device.type))
    )
    x = batches(job)[0]
    with ferry_ep.nn.serving(layer):
        for enabled in [True, False] * (job.rank == 0):
            with torch.autocast(job.device.type, torch.bfloat16, enabled):
                layer(x, *routing(x))
    assert states == [True, False]


@pytest.mark.parametrize("rows", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float64])
def test_any_leading_shape_and_float_type_serves(job, mesh, rows, weights):
    layer = ExpertParallel(Doubling(), mesh, num_experts=EXPERTS)
    for leading in (), (2, 3), (2, 1, job.rank), (0,):
        x = torch.randn(*leading, HIDDEN, device=job.device).to(rows)
        ids, shares = routing(x)
        shares = shares.to(weights).requires_grad_()
        sums = layer(x, ids.short(), shares)
        assert sums.dtype == rows
        assert_close(sums, 2 * x * shares.sum(-1, keepdim=True), 1e-2)
        sums.sum().backward()
        assert shares.grad.dtype == weights
        assert_close(shares.grad, 2 * x.float().sum(-1, keepdim=True).expand_as(shares), 1e-2)


@pytest.mark.parametrize("as_list", [False, True])
def test_experts_that_get_no_rows_get_gradients_of_zero(job, mesh, as_list):
    experts = as_list and (lambda: nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(EXPERTS)))
    layer, _ = pair(job, mesh, experts)
    x = batches(job)[job.rank]
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=job.device)
    layer(x, ids, torch.ones_like(ids).float()).sum().backward()
    for parameter in layer.parameters():
        moved = parameter.grad.to_local().flatten(1).any(1).tolist()
        assert moved == [job.rank == 0, *[False] * (len(moved) - 1)]


def test_layers_of_any_shape_share_one_exchange(job, mesh, monkeypatch):
    first = ExpertParallel(Doubling(), mesh, num_experts=EXPERTS)
    monkeypatch.delattr(_shared.SharedExchange, "_open")
    second = ExpertParallel(Doubling(), mesh, num_experts=EXPERTS, exact=True)
    x = batches(job)[job.rank].requires_grad_()
    (ids, weights), (more_ids, more_weights) = routing(x), routing(x, top_k=7)
    second(first(x, ids, weights).repeat(1, 3), more_ids, more_weights).sum().backward()
    assert_close(x.grad, (12 * weights.sum(1) * more_weights.sum(1))[:, None].expand_as(x))


def test_a_batch_may_outgrow_the_exchange_before_an_earlier_ones_backward_pass(
    job, mesh, monkeypatch
):
    monkeypatch.setattr(_shared, "WINDOW_BYTES", 2 << 20)
    monkeypatch.setattr(_shared, "NODE_BYTES", 4 << 20)
    layer = ExpertParallel(Doubling(), mesh, num_experts=EXPERTS)
    shared = layer._ferry_port.shared
    steps = []
    for longest in 5, 40_000, 9:
        x = batches(job, tokens=[3] * (job.ranks - 1) + [longest])[job.rank].requires_grad_()
        ids, weights = routing(x)
        steps.append((x, 2 * weights.sum(1, keepdim=True), layer(x, ids, weights)))
    assert shared.exchange.config.max_tokens >= 40_000
    for x, factors, sums in steps:
        sums.sum().backward()
        assert_close(sums, x * factors)
        assert_close(x.grad, factors.expand_as(x))


def test_a_copy_and_a_saved_model_compute_the_same(job, mesh):
    model, x = moe.spread(moe.unsplit_model(job.device), mesh), batches(job)[job.rank]
    file = io.BytesIO()
    torch.save(model, file)
    copy = deepcopy(model) if job.rank == 0 else model
    expected = model(x)
    del model
    for other in copy, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same(other(x), expected)


def test_experts_may_be_made_on_the_meta_device(job, mesh):
    source, _ = pair(job, mesh)
    with torch.device("meta"):
        layer = ExpertParallel(GatedExperts(EXPERTS, HIDDEN, 16), mesh)
    layer.to_empty(device=job.device).experts.reset_parameters()
    firsts = [None] * job.ranks
    dist.all_gather_object(firsts, layer.experts.down_proj.to_local()[0, 0, 0].item(), job.group)
    assert len(set(firsts)) == job.ranks
    layer.load_state_dict(source.state_dict())
    x = batches(job)[job.rank]
    assert_same(layer(x, *routing(x)), source(x, *routing(x)))


def test_ranks_may_finish_generating_at_different_times(job, mesh):
    unsplit = moe.unsplit_model(job.device)
    model, x = moe.spread(unsplit, mesh), batches(job, tokens=[2] * job.ranks)[job.rank]
    for steps in [(3, 0, 7, 1)[job.rank % 4], 0]:
        ours = theirs = x
        with ferry_ep.nn.serving(model):
            for _ in range(steps):
                ours, theirs = model(ours).tanh(), unsplit(theirs).tanh()
        assert_close(ours, theirs)
    assert_close(model(x), unsplit(x))


@pytest.mark.gpu
def test_a_graph_replays_forward_and_backward_with_new_routing(job, mesh):
    layer, _ = pair(job, mesh, lambda: GatedExperts(EXPERTS, HIDDEN, 16).bfloat16())
    x = batches(job, tokens=[16] * job.ranks)[job.rank].bfloat16().requires_grad_()
    ids, weights = routing(x)

    def step():
        sums = layer(x, ids, weights.requires_grad_())
        inputs = [x, weights, *layer.parameters()]
        gradients = torch.autograd.grad(moe.loss_of(sums), inputs)
        return [sums.detach(), *gradients[:2], *(it.to_local() for it in gradients[2:])]

    graph, results = torch.cuda.CUDAGraph(), None
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        for seed in 1, 2:
            ids.copy_((ids * 5 + seed) % EXPERTS)
            graph.replay()
            for replayed, eager in zip(results, step(), strict=True):
                assert_close(replayed, eager, 1e-2)
