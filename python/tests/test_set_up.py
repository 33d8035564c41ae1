"""Set-up that goes wrong on one rank: every wait ends, names the rank, and allows a second try."""

import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch.distributed as dist
from job import EXPERTS, HIDDEN, TOP_K, Job, assert_same
from test_deep_ep_low_latency import factors, round_trip
from test_turns import buffer_for, decode, elastic, plain, prefill

import deep_ep
import ferry_ep
from ferry_ep import ExchangeEndedError, FerryError, InvalidError, MaskedError

pytestmark = pytest.mark.peers


def pids(job):
    everyone = [None] * job.ranks
    dist.all_gather_object(everyone, os.getpid(), job.group)
    return everyone


def assert_works(job):
    batch = job.batch()
    assert_same(plain(job.exchange(), batch), batch.sum_over_ranks())


@pytest.mark.parametrize(
    "place, top_k, message",
    [(None, 33, "top-k is 33"), (None, "two", "not a count"), ("gpu:0", TOP_K, "gpu")],
)
def test_one_ranks_bad_setting_is_every_ranks_error(job, place, top_k, message):
    device = place or job.device
    if job.rank == 1:
        with pytest.raises(InvalidError, match=message):
            ferry_ep.Exchange(job.group, device, ferry_ep.Config(HIDDEN, EXPERTS, top_k))
    else:
        with pytest.raises(FerryError, match=f"rank 1 could not set up: .*{message}"):
            job.exchange()
    assert_works(job)


def test_ctrl_c_in_set_up_is_the_peers_error(job):
    aside = dist.new_group()
    if job.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            job.exchange()
    dist.barrier(aside)
    if job.rank != 0:
        with pytest.raises(FerryError, match="rank 0 could not set up: KeyboardInterrupt"):
            job.exchange()
    assert_works(job)


@pytest.mark.parametrize("call", [decode, prefill, elastic])
def test_a_rank_that_is_late_for_a_new_window_is_named(job, call, monkeypatch):
    buffer, batch, pid = buffer_for(job, call), job.batch(tokens=8), pids(job)[1]
    if call is elastic:
        buffer = deep_ep.ElasticBuffer(job.group, 0, 0, buffer.num_max_tokens_per_rank)
    late = f"waited 0.3 s in set-up for rank 1, (?s:.*)process {pid} on {socket.gethostname()}"
    with monkeypatch.context() as patch:
        patch.setenv("FERRY_TIMEOUT", "0.3")
        for goes in job.rank != 1, job.rank == 1:
            if goes:
                with pytest.raises(ExchangeEndedError, match=late) as caught:
                    call(buffer, batch)
                assert caught.value.missing_rank == 1
            dist.barrier(job.group)
    assert_same(call(buffer, batch), call(buffer_for(job, call), batch))


def test_a_masked_rank_holds_up_no_new_window_and_can_be_taken_back(job, monkeypatch):
    buffer, batch = deep_ep.Buffer(job.group, enable_shrink=True), job.batch(tokens=8)
    round_trip(buffer, batch, factors(batch)).cpu()
    sums = prefill(buffer, batch).cpu()
    dist.barrier(job.group)
    if job.rank != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        with monkeypatch.context() as patch:
            patch.setenv("FERRY_TIMEOUT", "0.3")
            with pytest.raises(ExchangeEndedError, match="in set-up for rank 1"):
                buffer.low_latency_dispatch(batch.x, batch.ids, 800, EXPERTS)
            with pytest.raises(ExchangeEndedError, match="in set-up for rank 1"):
                buffer.low_latency_clean_mask_buffer()
        # Another shape in the same bytes needs nobody.
        buffer.low_latency_dispatch(batch.x, batch.ids, 8, EXPERTS)
        round_trip(buffer, batch, factors(batch)).cpu()
    dist.barrier(job.group)
    if job.rank == 1:
        with pytest.raises(MaskedError, match="calls low_latency_clean_mask_buffer"):
            for _ in range(2):
                decode(buffer, batch).cpu()
        with pytest.raises(MaskedError):
            prefill(buffer, batch)
    buffer.low_latency_clean_mask_buffer()
    assert_same(prefill(buffer, batch), sums)
    assert_same(round_trip(buffer, batch, factors(batch)), batch.sum_over_slots(True))
    assert buffer.low_latency_dispatch(batch.x, batch.ids, 800, EXPERTS)[1].tolist() == batch.counts


def test_an_error_in_a_subgroup_gives_the_global_rank(job):
    if job.ranks < 3:
        pytest.skip("a subgroup's ranks differ from the global ones only with a third")
    members, pid = [job.ranks - 2, job.ranks - 1], pids(job)[-1]
    group = dist.new_group(members)
    if job.rank in members:
        part = Job(group, job.device)
        exchange, batch = part.exchange(timeout=0.3), part.batch()
    if job.rank == members[0]:
        where = f"Rank 1 is global rank {members[1]}, process {pid} on (?s:.*)Config.timeout"
        with pytest.raises(ExchangeEndedError, match=where):
            exchange.dispatch(batch.x, batch.ids)
    dist.barrier(job.group)


DEATH = """
import os, sys, torch, torch.distributed as dist, deep_ep, ferry_ep
rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
config = ferry_ep.Config(8, 2, 1, timeout=0.3)
exchange, buffer = ferry_ep.Exchange(None, "cpu", config), deep_ep.Buffer(dist.group.WORLD)
dist.barrier()
if rank:
    os._exit(0)
x, ids = torch.ones(1, 8).bfloat16(), torch.zeros(1, 1).long()
for call in [
    lambda: buffer.low_latency_dispatch(x, ids, 1, 2, use_fp8=False),
    lambda: exchange.dispatch(x, ids),
    lambda: ferry_ep.Exchange(None, "cpu", config),
]:
    try:
        call()
    except ferry_ep.ExchangeEndedError as error:
        print(error.missing_rank, repr(str(error)), flush=True)
os._exit(0)
"""


def test_a_rank_that_has_died_is_named_and_not_taken_for_slow(job, tmp_path):
    if job.rank == 0:
        command = [sys.executable, "-c", DEATH, f"file://{tmp_path}/store"]
        said = subprocess.check_output(command, text=True, timeout=100).splitlines()
        window, call, set_up = [line for line in said if line.startswith("1 ")]
        assert "rank 1 has left" in window and "Rank 1 is process" in window
        assert "That process has ended" in call and "raise the timeout" not in call
        assert "rank 1 never joined" in set_up


STOPPED_HOST = """
import os, signal, socket, torch, torch.distributed as dist, deep_ep, ferry_ep
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
host = os.fork()
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=int(host > 0), world_size=2)
buffer = deep_ep.Buffer(dist.group.WORLD)
dist.barrier()
if not host:
    signal.raise_signal(signal.SIGSTOP)
try:
    os.waitpid(host, os.WUNTRACED)
    buffer.low_latency_dispatch(torch.ones(1, 8).bfloat16(), torch.zeros(1, 1).long(), 1, 2)
except ferry_ep.ExchangeEndedError as error:
    print(error.missing_rank, f"process {host} " in str(error), flush=True)
finally:
    os.kill(host, signal.SIGKILL)
    os._exit(0)
"""


def test_a_stopped_rank_is_named_even_if_it_serves_the_store(job):
    if job.rank == 0:
        alone = {**os.environ, "TORCHELASTIC_USE_AGENT_STORE": "False", "FERRY_TIMEOUT": "0.3"}
        command = [sys.executable, "-c", STOPPED_HOST]
        said = subprocess.check_output(command, text=True, timeout=100, env=alone)
        assert said.splitlines()[-1] == "0 True"
