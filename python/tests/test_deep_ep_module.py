"""What callers read of `deep_ep` before they move any token."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_ep
import deep_ep.utils.event
from deep_ep import Buffer, Config, ElasticBuffer, EventHandle, EventOverlap
from ferry_ep import FerryError


def test_only_what_works_is_exported():
    assert deep_ep.topk_idx_t is torch.int64 and deep_ep.EPBuffer is ElasticBuffer
    assert (deep_ep.utils.EventHandle, deep_ep.utils.EventOverlap) == (EventHandle, EventOverlap)
    assert deep_ep.__version__.startswith("2.") and isinstance(deep_ep.EPHandle, type)
    assert deep_ep.utils.event.EventOverlap is EventOverlap
    assert not hasattr(Buffer, "low_latency_dispatch_fp4")


def test_an_event_waits_runs_its_hook_once_and_lets_go(device):
    calls, event = [], Buffer.capture()
    assert isinstance(event.event, EventHandle) and isinstance(ElasticBuffer.capture(), EventHandle)
    event.register_hook_after_wait(lambda: calls.append("hook"))
    with event:
        calls.append("body")
    assert event.event is not None
    with event(release_handle=True):
        pass
    assert calls == ["body", "hook"] and event.event is None and EventOverlap().event is None


def test_configs_and_hints(monkeypatch):
    monkeypatch.setattr(Buffer, "num_sms", Buffer.num_sms)
    assert Buffer.num_sms == 20
    Buffer.set_num_sms(24)
    assert Buffer.get_dispatch_config(3).num_sms == Buffer.get_combine_config(8).num_sms == 24
    config = Config(8, 6, 256, num_max_rdma_chunked_send_tokens=16)
    assert config and config.get_nvl_buffer_size_hint(14336, 8) > 0
    assert config.get_rdma_buffer_size_hint(14336, 8) == 0
    hint = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=128, hidden=7168, num_ranks=8, num_experts=256
    )
    # Two tracks at top-32 have 121 MB of rows.
    assert 121_000_000 < hint <= 150_000_000


def test_a_buffer_echoes_its_arguments(job):
    buffer = Buffer(job.group, 1 << 30, 7, low_latency_mode=True, allow_mnnvl=True, use_fabric=True)
    assert (buffer.group, buffer.rank, buffer.group_size) == (job.group, job.rank, job.ranks)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes, buffer.low_latency_mode) == (
        1 << 30,
        7,
        True,
    )
    assert weakref.ref(buffer)() is buffer
    scratch = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
    assert (scratch.dtype, scratch.device) == (torch.int8, job.device)
    with pytest.raises(NotImplementedError, match="comm"):
        Buffer(job.group, comm=object())


def test_an_elastic_buffer_echoes_its_arguments(job):
    sizes = {"num_max_tokens_per_rank": 128, "hidden": 7168, "num_topk": 8}
    hint = ElasticBuffer.get_buffer_size_hint(job.group, **sizes)
    buffer = ElasticBuffer(job.group, **sizes, deterministic=True, sl_idx=0, num_allocated_qps=4)
    assert hint % (2 << 20) == 0 and buffer.num_bytes == hint
    assert (buffer.group, buffer.num_max_tokens_per_rank, buffer.deterministic) == (
        job.group,
        128,
        True,
    )
    assert ElasticBuffer(job.group, num_bytes=5 * hint, **sizes).num_bytes == 5 * hint
    assert buffer.get_theoretical_num_sms(num_experts=256, num_topk=8) > 0


@pytest.mark.parametrize("hybrid", [True, False])
def test_an_elastic_buffer_knows_its_domains_and_queue_pairs(job, hybrid):
    buffer = ElasticBuffer(job.group, allow_hybrid_mode=hybrid)
    assert (buffer.rank_idx, buffer.num_ranks) == (job.rank, job.ranks)
    assert {
        buffer.get_physical_domain_size(),
        buffer.get_logical_domain_size(),
        (buffer.num_rdma_ranks, buffer.num_nvlink_ranks),
        (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks),
        deep_ep.get_physical_domain_size(job.group),
        deep_ep.get_logical_domain_size(job.group, hybrid),
    } == {(1, job.ranks)}
    assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (0, job.rank)
    assert buffer.num_allocated_qps == (129 if hybrid else 17)
    assert [*map(buffer.get_theoretical_num_qps, (4, 12))] == ([65, 129] if hybrid else [4, 9])
    assert ElasticBuffer(job.group, num_allocated_qps=5).get_theoretical_num_qps(4) == 5


@pytest.mark.parametrize("sync", [False, True])
def test_a_barrier_waits_for_every_rank(job, sync):
    buffer = ElasticBuffer(job.group, num_max_tokens_per_rank=8, hidden=64)
    store, key = dist.distributed_c10d._get_default_store(), f"at the barrier {sync}"
    time.sleep(0.1 * job.rank)
    store.add(key, 1)
    buffer.barrier(use_comm_stream=not sync, with_cpu_sync=sync, sequential=sync)
    if not sync:
        torch.zeros(1, device=job.device).cpu()
    assert store.add(key, 0) == job.ranks


@pytest.mark.gpu
def test_both_buffers_name_their_stream(job):
    for buffer in Buffer(job.group), ElasticBuffer(job.group):
        assert buffer.get_comm_stream() == buffer.get_comm_stream() != torch.cuda.current_stream()


@pytest.mark.peers
def test_a_constructors_error_names_the_callers_argument(job):
    with pytest.raises(FerryError, match="disagree on enable_shrink"):
        Buffer(job.group, 0, 8 << 20, low_latency_mode=True, enable_shrink=job.rank == 0)
