"""Each rank acts as a node. A relay's sum is then one row, so the bits are those of one node."""

import re
from dataclasses import replace
from pathlib import Path

import moe
import pytest
import test_deep_ep_balancing as balancing
import test_deep_ep_elastic as elastic
import test_deep_ep_hybrid as hybrid
import test_deep_ep_low_latency as low_latency
import test_deep_ep_memory as memory
import test_deep_ep_normal as normal
import test_layer
import test_layer_balancing as layer_balancing
import test_masking as masking
import test_rings as rings
import test_turns as turns
import torch
from job import EXPERTS, HIDDEN, Layer, assert_same, captured, factor
from test_training import WIDE, split_layer

from deep_ep import Buffer
from ferry_ep import ExchangeEndedError, FerryError, InvalidError

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def nodes(job, monkeypatch, request):
    monkeypatch.setenv("FERRY_NODE_ID", str(job.rank))
    # NCCL refuses two ranks of one host on one GPU.
    monkeypatch.setenv("NCCL_HOSTID", f"ferry-test-{job.rank}")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    if request.node.get_closest_marker("fabric"):
        monkeypatch.setenv("FERRY_NETWORK", "fabric")


def test_the_layout_counts_tokens_for_each_node(job):
    per_rank, per_node, *_ = Buffer(job.group).get_dispatch_layout(job.batch().ids, EXPERTS)
    assert_same(per_node, per_rank)


@pytest.mark.gpu
def test_nccl_cannot_go_without_a_rank(job):
    with pytest.raises(InvalidError, match="enable_shrink needs one node, or libfabric"):
        Buffer(job.group, 0, 64 << 20, low_latency_mode=True, enable_shrink=True)


@pytest.mark.network
def test_normal_mode_takes_its_memory_once(job, started):
    buffer = Buffer(job.group, 24 << 20, 24 << 20)
    started()
    for tokens, worst in (1, 0), (3000, 0), (40, 50 * job.ranks), (5, 5 * job.ranks):
        batch = job.batch(tokens, tokens)
        assert_same(memory.prefill(buffer, batch, num_worst_tokens=worst), batch.sum_over_ranks())
    assert buffer._normal.window.tracks[0].window_bytes <= 48 << 20


@pytest.mark.network
@pytest.mark.parametrize("reduction", [True, False])
def test_an_elastic_buffer_takes_its_memory_once(job, started, reduction):
    memory.test_no_call_within_an_elastic_buffers_sizes_makes_one(job, started, reduction)


@pytest.mark.network
def test_low_latency_mode_takes_its_memory_once_and_sizes_its_messages_by_the_call(job, started):
    buffer, sent = Buffer(job.group, 0, 64 << 20, low_latency_mode=True), [0]
    tracks = buffer._low_latency.window.tracks
    started()
    for most, experts, top_k in (200, 48, 16), (3, 5, 1), (40, 300, 32):
        x = torch.ones(most * (job.rank != 1), HIDDEN, dtype=torch.bfloat16, device=job.device)
        ids = torch.arange(top_k, device=job.device).repeat(len(x), 1) * (experts // top_k)
        slabs, _, handle, *_ = buffer.low_latency_dispatch(x, ids, most, experts, use_fp8=False)
        sums, *_ = buffer.low_latency_combine(slabs, ids, torch.ones_like(ids).float(), handle)
        assert_same(sums, x * top_k)
        sent.append(sum(track.network_bytes for track in tracks))
    assert tracks[0].window_bytes <= 64 << 20
    assert sent[2] - sent[1] < sent[1] / 30


@pytest.mark.network
def test_an_earlier_plan_keeps_its_shape(job):
    exchange = job.exchange(max_tokens=1, reserved_bytes=32 << 20)
    first, batch = exchange.config, job.batch()
    exchange.reshape(replace(first, max_tokens=64))
    got, plan = exchange.dispatch(batch.x, batch.ids)
    exchange.reshape(replace(first, max_tokens=100, fixed_messages=True))
    assert_same(turns.plain(exchange, batch), batch.sum_over_ranks())
    assert_same(exchange.combine(got.rows * factor(job.rank), plan), batch.sum_over_ranks())


@pytest.mark.network
def test_an_exchange_says_what_carries_its_rows(job, monkeypatch):
    transport, on_gpu = job.exchange().transport, job.device.type == "cuda"
    assert (transport.name, transport.staged) == (("nccl", True) if on_gpu else ("fabric", False))
    monkeypatch.setenv("FERRY_NODE_ID", "one")
    assert job.exchange().transport is None


def test_a_network_that_one_rank_alone_asks_for_is_an_error_on_all(job, monkeypatch):
    on_gpu = job.device.type == "cuda"
    if job.rank == 1:
        monkeypatch.setenv("FERRY_NETWORK", "fabric" if on_gpu else "nccl")
    with pytest.raises(
        FerryError, match="disagree on network" if on_gpu else r"only\.\s+Unset FERRY_NETWORK\."
    ):
        job.exchange()


@pytest.mark.fabric
def test_a_late_rank_is_masked_and_taken_back(job):
    masking.test_a_late_rank_is_masked_and_taken_back(job)


@pytest.mark.fabric
def test_low_latency_mode_shrinks_and_recovers(job, monkeypatch):
    monkeypatch.setenv("FERRY_EXACT_LOW_LATENCY", "1")
    monkeypatch.setenv("FERRY_TIMEOUT", "2")
    masking.test_low_latency_mode_shrinks_and_recovers(job, True, monkeypatch)


def streaming(job, **settings):
    """Settings under which rows pass through the smallest pool. Too small a cap is told that size."""
    with pytest.raises(InvalidError, match="too small") as refusal:
        job.exchange(max_tokens=rings.MOST, max_window_bytes=1, **settings)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    return {"max_tokens": rings.MOST, "max_window_bytes": least, **settings}


@pytest.mark.network
@pytest.mark.parametrize("form", ["by-rank", "by-expert"])
def test_rows_and_gradients_stream_through_the_pools(job, form):
    layer = Layer(rings.long_batch(job))
    layer.check(layer.step(split_layer(job, form, **streaming(job, **WIDE))))


@pytest.mark.network
@pytest.mark.parametrize("fault", ["is refused", "never calls"])
def test_a_stream_names_the_rank_at_fault(job, fault):
    exchange, batch = job.exchange(**streaming(job), timeout=2), rings.long_batch(job)
    assert exchange.ring_tokens == 32
    if job.rank != 0:
        with pytest.raises(ExchangeEndedError, match="rank 0"):
            turns.plain(exchange, batch)
    elif fault == "is refused":
        with pytest.raises(InvalidError):
            exchange.dispatch(batch.x[1:], batch.ids)
    torch.distributed.barrier(job.group)


@pytest.mark.gpu
def test_gradients_cross_by_torchs_own_nccl(job):
    layer = Layer(job.batch())
    layer.check(layer.step(split_layer(job, "by-expert")))
    mapped = Path("/proc/self/maps").read_text().split()
    assert len({word for word in mapped if "libnccl.so" in word}) == 1


@pytest.mark.gpu
def test_fixed_messages_replay_in_a_graph(job):
    exchange, held = job.exchange(fixed_messages=True), job.batch()

    def step():
        got, plan = exchange.dispatch(held.x, held.ids, worst_case=True)
        return exchange.combine(got.rows * factor(job.rank), plan)

    graph, sums = captured(step)
    batch = job.batch(1)
    held.x.copy_(batch.x), held.ids.copy_(batch.ids)
    graph.replay()
    assert_same(sums, batch.sum_over_ranks())
    assert exchange.raw.network_bytes > 0


@pytest.mark.gpu
def test_normal_mode_grows_and_is_captured(job):
    normal.test_a_graph_keeps_its_window_when_the_buffer_grows(job)


@pytest.mark.network
def test_a_handle_outlives_its_window(job):
    normal.test_a_handle_outlives_its_window_and_its_buffer(job)


@pytest.mark.network
def test_low_latency_mode_has_two_micro_batches(job, monkeypatch):
    monkeypatch.setenv("FERRY_EXACT_LOW_LATENCY", "1")
    low_latency.test_two_threads_keep_two_micro_batches_in_flight(job, Buffer(job.group))


@pytest.mark.gpu
def test_elastic_decode_replays_in_a_graph(job):
    elastic.test_decode_replays_in_a_graph(job, asynchronous=True)


@pytest.mark.network
def test_elastic_rows_are_expanded(job):
    elastic.test_expanded_rows(job, sync=True, twice_rounded=False)


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_a_combine_with_exact_messages_does_not_block_the_host(job, grad):
    exchange, batch = job.exchange(), job.batch()
    with torch.set_grad_enabled(grad):
        for warm in False, True:
            got, plan = exchange.dispatch(batch.x, batch.ids)
            outputs = got.rows * factor(job.rank)
            torch.cuda.synchronize()
            torch.cuda._sleep(1_000_000_000 * warm)
            busy = torch.cuda.current_stream().record_event()
            sums = exchange.combine(outputs, plan)
    assert not busy.query()
    assert_same(sums.detach(), batch.sum_over_ranks())


@pytest.mark.network
@pytest.mark.parametrize("how", ["by Python", "by the library"])
def test_a_refused_call_takes_its_turn(job, how):
    turns.test_a_call_refused_on_one_rank_is_not_paired_with_its_next(job, how)


@pytest.mark.network
def test_hybrid_ep_and_the_barrier_cross_nodes(job):
    buffer, batch = hybrid.new_buffer(job), hybrid.dense(job)
    assert_same(hybrid.permute(buffer, batch)[0], hybrid.padded(batch, lambda _: batch.all_x, 1))
    hybrid.check_non_blocking(batch, *hybrid.non_blocking(buffer, batch, 48, 8), 48, 8)
    buffer = elastic.new_buffer(job)
    buffer.barrier(with_cpu_sync=True)
    assert buffer.get_physical_domain_size() == (job.ranks, 1)
    assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (job.rank, 0)


@pytest.mark.network
def test_a_normal_handle_has_ten_items(job):
    buffer, batch = Buffer(job.group), job.batch()
    handle = normal.dispatch(buffer, batch)[-2]
    assert len(handle) == 10 and handle[0].shape == (len(batch.x), job.ranks)
    assert_same(handle[-4], torch.tensor(batch.per_rank).cumsum(0).int())


@pytest.mark.network
def test_a_batch_may_outgrow_the_layers_exchange(job, mesh, monkeypatch):
    test_layer.test_a_batch_may_outgrow_the_exchange_before_an_earlier_ones_backward_pass(
        job, mesh, monkeypatch
    )


@pytest.mark.network
def test_the_layer_grows_with_its_batches(job, mesh):
    unsplit = moe.unsplit_model(job.device)
    model, losses = moe.spread(unsplit, mesh), []
    for longest in 5, 300:
        of_all = moe.batches(job, tokens=[0] * (job.ranks - 1) + [longest])
        losses.append(moe.loss_of(model(of_all[job.rank])))
        moe.backward_unsplit(unsplit, of_all)
    sum(losses).backward()
    moe.assert_gradients(model, unsplit)


@pytest.mark.network
def test_low_latency_mode_sends_one_row_back_unless_it_is_exact(job, monkeypatch):
    batch, sent, sums = job.batch(tokens=8), [], []
    for exact in "01":
        monkeypatch.setenv("FERRY_EXACT_LOW_LATENCY", exact)
        buffer = Buffer(job.group)
        sums.append(low_latency.round_trip(buffer, batch, low_latency.factors(batch)))
        sent.append(buffer._low_latency.window.tracks[1].network_bytes)
    assert_same(sums[1], batch.sum_over_slots(True))
    torch.testing.assert_close(*sums, rtol=0, atol=float(sums[1].abs().max()) / 64)
    # NCCL is sent room for every slot, and libfabric only the rows that there are.
    assert sent[1] > sent[0] * (3.5 if job.device.type == "cuda" else 1)


@pytest.mark.network
def test_copies_stay_within_their_nodes(job, mesh, monkeypatch):
    monkeypatch.setenv("FERRY_NODE_ID", str(job.rank % 2))
    balancing.test_the_mapping_evens_out_blocks_and_keeps_routes_in_order(job, balancing.EACH, 1)
    balancing.test_weights_reach_the_slots_and_gradients_their_owners(job)
    layer_balancing.test_a_model_trains_to_the_same_losses(job, mesh, None)
