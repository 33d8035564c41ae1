"""Every rank runs every test: `torchrun --nproc-per-node 3 -m pytest`, or `pytest` for one rank."""

import gc
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from job import Job
from torch.distributed.device_mesh import DeviceMesh

from deep_ep._state import BufferState

PATIENCE = 20


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.addoption("--fabric", action="store_true", help="libfabric is installed")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs only with --device=cuda")
    config.addinivalue_line("markers", "network: runs only with --device=cuda or --fabric")
    config.addinivalue_line("markers", "fabric: runs only with --fabric")
    config.addinivalue_line("markers", "peers: needs more than one rank")


def pytest_collection_modifyitems(config, items):
    on_gpu, has_fabric = config.getoption("device") == "cuda", config.getoption("fabric")
    met = {"gpu": on_gpu, "fabric": has_fabric, "network": on_gpu or has_fabric}
    lacking = {mark for mark, is_met in met.items() if not is_met}
    lacking |= {"peers"} if os.environ.get("WORLD_SIZE", "1") == "1" else set()
    left_out = [item for item in items if any(map(item.get_closest_marker, lacking))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def device(request):
    os.environ.setdefault("FERRY_TIMEOUT", str(PATIENCE))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    device, backend = (
        torch.device(request.config.getoption("device")),
        request.config.getoption("backend"),
    )
    if device.type == "cuda":
        rank, gpus = int(os.environ.get("RANK", "0")), torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
        if backend == "nccl" and int(os.environ.get("WORLD_SIZE", "1")) > gpus:
            # NCCL refuses two ranks of one host on one GPU, and transformers goes by `LOCAL_RANK`.
            os.environ.update(NCCL_HOSTID=f"ferry-test-{rank}", LOCAL_RANK=str(device.index))
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(backend, **alone)
    yield device
    dist.destroy_process_group()


@pytest.fixture
def job(device, request):
    """A group of the test's own, so that a failure leaves the ranks in step for the next test."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=PATIENCE))
    yield Job(group, device)
    # Each of gloo's keeps a thread that polls, and hundreds of those take the whole machine. But
    # DTensor's caches give a mesh to later tests that have an equal one.
    if dist.get_backend(group) == "gloo" and "mesh" not in request.fixturenames:
        dist.barrier()
        dist.destroy_process_group(group)
    gc.collect()
    # What outlives a test, such as the compiler's modules, need not be searched after each later one.
    gc.freeze()


@pytest.fixture
def mesh(job, monkeypatch):
    """The test's group. Its layers' exchanges and their timeout end with the test."""
    monkeypatch.setattr("ferry_ep.nn._shared._SHARED", {})
    monkeypatch.setattr("ferry_ep.nn._shared._timeout", None)
    return DeviceMesh.from_group(job.group, job.device.type)


@pytest.fixture
def started(monkeypatch):
    """Says that start-up is over: from then on no window may be made."""

    def refuse(*_):
        raise AssertionError("a call made a window")

    return lambda: monkeypatch.setattr(BufferState, "open", refuse)
