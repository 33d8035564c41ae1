"""A buffer takes its memory when it is made, within the bytes that it is given."""

import logging
import weakref

import pytest
import torch
from job import EXPERTS, HIDDEN, TOP_K, assert_same, factor
from test_deep_ep_low_latency import MOST, factors, round_trip
from test_deep_ep_normal import dispatch
from test_deep_ep_windows import exchanges

import deep_ep
from deep_ep import Buffer, ElasticBuffer, _low_latency, _shapes
from ferry_ep import InvalidError

SMALL = 2 << 20


def servers_buffer(job, most=MOST, experts=EXPERTS, **options):
    nvl = Buffer.get_dispatch_config(job.ranks).get_nvl_buffer_size_hint(2 * HIDDEN, job.ranks)
    rdma = Buffer.get_low_latency_rdma_size_hint(most, HIDDEN, job.ranks, experts)
    return Buffer(job.group, nvl, rdma, low_latency_mode=True, **options)


def prefill(buffer, batch, experts=EXPERTS, **options):
    rows, *_, handle, _ = dispatch(buffer, batch, experts=experts, **options)
    return buffer.combine(rows * factor(batch.job.rank), handle)[0]


def warnings(caplog):
    return [it.message for it in caplog.records if it.levelno == logging.WARNING]


def test_no_call_within_the_hints_makes_a_window(job, started, caplog):
    buffer = servers_buffer(job, experts=48)
    started()
    taken = sorted({it.window_bytes for it in exchanges(buffer)})
    assert taken[0] <= buffer.num_rdma_bytes and taken[1] <= buffer.num_nvl_bytes
    for most, experts, top_k in (1, 48, 32), (MOST, 48, 32), (7, 5, 1), (MOST - 1, 32, 16):
        x = torch.ones(most * (job.rank != 1), HIDDEN, dtype=torch.bfloat16, device=job.device)
        ids = torch.arange(top_k, device=job.device).repeat(len(x), 1)
        slabs, _, handle, *_ = buffer.low_latency_dispatch(x, ids, most, experts, use_fp8=False)
        sums, *_ = buffer.low_latency_combine(slabs, ids, torch.ones_like(ids).float(), handle)
        assert_same(sums, x * top_k)
    for tokens, experts in (1, 12), (9000, 300), (5, 4):
        batch = job.batch(tokens, tokens, experts)
        assert_same(prefill(buffer, batch, experts), batch.sum_over_ranks())
    assert warnings(caplog) == []


@pytest.mark.parametrize("reduction", [True, False])
def test_no_call_within_an_elastic_buffers_sizes_makes_one(job, started, reduction):
    sizes = {"num_max_tokens_per_rank": 50_000, "hidden": HIDDEN, "num_topk": TOP_K}
    buffer = ElasticBuffer(job.group, **sizes, allow_multiple_reduction=reduction)
    started()
    assert all(it.window_bytes <= buffer.num_bytes for it in exchanges(buffer))
    for most, sync in (1, False), (256, False), (257, False), (50_000, True), (64, True):
        batch = job.batch(most, min(most, 30))
        options = {"num_experts": EXPERTS, "num_max_tokens_per_rank": most, "do_cpu_sync": sync}
        rows, *_, handle, _ = buffer.dispatch(batch.x, batch.ids, **options)
        assert_same(buffer.combine(rows * factor(job.rank), handle)[0], batch.sum_over_ranks())
        assert not any(it.config.exact for it in exchanges(buffer))
        rows, *_, handle, _ = buffer.dispatch(batch.x, batch.ids, do_expand=True, **options)
        rows = rows * batch.factors(batch.offsets(1), len(rows))
        due = batch.sum_by_rank_then_home() if reduction else batch.sum_over_slots(False)
        assert_same(buffer.combine(rows, handle)[0], due)


@pytest.mark.parametrize("ranks", [1, 8, 72])
@pytest.mark.parametrize("hidden", [8, 2880, 7168, 65536])
def test_the_hints_are_enough_for_any_top_k(ranks, hidden):
    normal, decode = _shapes.Kind(ranks), _shapes.Kind(ranks, "latency", 2)
    nvl = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, ranks)
    assert nvl <= max(map(_shapes.most_useful_size, normal.for_hints()))
    nvl = min(nvl, _shapes.most_useful_size(normal))
    ring = 32 if nvl == _shapes.most_useful_size(normal) else 128
    for top_k in 1, 8, 9, 32:
        shape = _shapes.Shape(256, _shapes.ANY_TOKENS, top_k, 16, 128).of_hidden(hidden)
        assert _shapes.holds(normal, nvl, shape, ring)
        assert _shapes.token_limit(normal, top_k, nvl) > 30_000
        for most in 1, 128, 1024:
            rdma = Buffer.get_low_latency_rdma_size_hint(most, hidden, ranks, 256)
            assert _shapes.holds(decode, rdma, _low_latency.shape_of(hidden, 256, top_k, most), 0)


@pytest.mark.parametrize("ranks", [16, 72, 1024])
@pytest.mark.parametrize("exact", [False, True])
def test_the_low_latency_hint_is_enough_for_nodes_of_eight(ranks, exact, monkeypatch):
    monkeypatch.setenv("FERRY_EXACT_LOW_LATENCY", str(int(exact)))
    kind = _low_latency._kind(ranks).on([rank // 8 for rank in range(ranks)], 16, exact)
    rdma = Buffer.get_low_latency_rdma_size_hint(128, 7168, ranks, 1024)
    for top_k in 1, 8, 16:
        assert _shapes.holds(kind, rdma, _low_latency.shape_of(7168, 1024, top_k, 128, exact), 0)


def test_of_a_gibibyte_normal_mode_takes_what_it_can_use(job):
    (exchange,) = exchanges(Buffer(job.group, 1 << 30))
    assert exchange.window_bytes <= 128 << 20


def test_masking_takes_its_return_buffers_from_the_bytes_to_spare(job, started):
    hint = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, job.ranks, EXPERTS)
    buffer = Buffer(job.group, 1 << 30, hint, low_latency_mode=True, enable_shrink=True)
    started()
    x = torch.ones(MOST, HIDDEN, dtype=torch.bfloat16, device=job.device)
    for top_k in 32, 2:
        ids = torch.arange(top_k, device=job.device).repeat(MOST, 1)
        slabs, _, handle, *_ = buffer.low_latency_dispatch(x, ids, MOST, 32, use_fp8=False)
        sums, *_ = buffer.low_latency_combine(slabs, ids, torch.ones_like(ids).float(), handle)
        assert_same(sums, x * top_k)


def test_too_few_bytes_double_with_a_warning_and_are_freed(job, caplog):
    buffer, batch = Buffer(job.group, 0, 2 * SMALL, low_latency_mode=True), job.batch()
    first = [*map(weakref.ref, exchanges(buffer))]
    sent = batch.x, batch.ids, MOST, EXPERTS
    slabs, _, handle, _, hook = buffer.low_latency_dispatch(
        *sent, use_fp8=False, return_recv_hook=True
    )
    for most in range(100, 1500, 100):
        buffer.low_latency_dispatch(batch.x, batch.ids, most, EXPERTS)
    assert 1 <= len(warnings(caplog)) <= 3 and "num_rdma_bytes" in warnings(caplog)[0]
    # The call in flight still has its track.
    assert sum(track() is not None for track in first) == 1
    hook()
    del hook
    assert len(exchanges(buffer)) == 2
    sums, *_ = buffer.low_latency_combine(slabs * factors(batch), batch.ids, batch.weights, handle)
    assert_same(sums, batch.sum_over_slots(True))


def test_one_rank_with_too_many_tokens_makes_all_grow(job, caplog):
    buffer, few = Buffer(job.group, 2 * SMALL), job.batch()
    rows, *_, early, _ = dispatch(buffer, few)
    assert warnings(caplog) == []
    many = job.batch(1, [3] * (job.ranks - 1) + [45_000])
    assert_same(prefill(buffer, many), many.sum_over_ranks())
    assert len(warnings(caplog)) == 2 and len(exchanges(buffer)) == 1
    assert_same(buffer.combine(rows * factor(job.rank), early)[0], few.sum_over_ranks())


def test_a_host_that_does_not_wait_grows_by_its_worst_case(job):
    buffer, many = Buffer(job.group, 2 * SMALL), job.batch(1, 22_000)
    with pytest.raises(InvalidError, match="Raise num_nvl_bytes"):
        dispatch(buffer, many, num_worst_tokens=100)
    sums = prefill(buffer, many, num_worst_tokens=22_000 * job.ranks)
    assert_same(sums, many.sum_over_ranks())


@pytest.mark.gpu
def test_the_first_call_of_each_kind_may_be_in_a_capture(job, started):
    buffer, held = servers_buffer(job), job.batch()
    elastic = ElasticBuffer(job.group, num_max_tokens_per_rank=MOST, hidden=HIDDEN, num_topk=TOP_K)
    started()
    graph, multipliers = torch.cuda.CUDAGraph(), factors(held)
    with torch.cuda.graph(graph):
        decoded = round_trip(buffer, held, multipliers, async_finish=True)
        filled = prefill(buffer, held, num_worst_tokens=MOST * job.ranks)
        rows, *_, handle, _ = elastic.dispatch(
            held.x, held.ids, num_experts=EXPERTS, do_cpu_sync=False
        )
        sums, *_ = elastic.combine(rows * factor(job.rank), handle)
    for batch in map(job.batch, [1, 2]):
        held.x.copy_(batch.x), held.ids.copy_(batch.ids), held.weights.copy_(batch.weights)
        # Another shape comes between the replays.
        buffer.low_latency_dispatch(batch.x[:3], batch.ids[:3], 3, 2 * EXPERTS)
        graph.replay()
        assert_same(decoded, batch.sum_over_slots(True))
        assert_same(filled, batch.sum_over_ranks())
        assert_same(sums, batch.sum_over_ranks())


@pytest.mark.gpu
def test_a_graph_keeps_a_window_that_has_been_outgrown(job):
    buffer, batch = servers_buffer(job), job.batch()
    graph, multipliers = torch.cuda.CUDAGraph(), factors(batch)
    with torch.cuda.graph(graph):
        sums = round_trip(buffer, batch, multipliers)
    buffer.low_latency_dispatch(batch.x, batch.ids, 4000, EXPERTS)
    graph.replay()
    assert_same(sums, batch.sum_over_slots(True))
