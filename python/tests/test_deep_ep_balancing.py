"""`EPBuffer`'s `lb_*` calls."""

import pytest
import torch
import torch.distributed as dist
from job import HIDDEN, TOP_K, assert_same

import deep_ep
from deep_ep import BufferAllocator, EPBuffer
from ferry_ep import ExchangeEndedError, InvalidError

EACH = 4


def new_buffer(job, **options):
    return EPBuffer(job.group, num_max_tokens_per_rank=64, hidden=HIDDEN, num_topk=TOP_K, **options)


def gathered(job, tensor):
    dist.all_gather_object(values := [None] * job.ranks, tensor.cpu(), job.group)
    return torch.cat(values)


def neighbours(buffer):
    node_of = buffer._state.node_of
    return [rank for rank, node in enumerate(node_of) if node == node_of[buffer.rank_idx]]


def test_planned_tensors_get_their_memory_from_the_buffer(job):
    plan, step = BufferAllocator(), deep_ep.get_num_allocation_alignment()
    first, second = plan.allocate((2, 3), torch.bfloat16), plan.allocate((step, 1), torch.float32)
    assert first.is_meta and (plan.num_bytes, step) == (5 * step, 2 << 20)
    assert deep_ep.get_num_tma_alignment() == 32
    assert new_buffer(job, lb_allocation_plan_or_num_bytes=plan).lb_get_theoretical_num_sms() > 0
    assert (first.device, first.shape, second.dtype) == (job.device, (2, 3), torch.float32)
    assert first.data_ptr() % step == 0 and second.data_ptr() == first.data_ptr() + step
    with pytest.raises(InvalidError, match="already"):
        new_buffer(job, lb_allocation_plan_or_num_bytes=plan)


@pytest.mark.parametrize(("spare", "align"), [(EACH, 1), (EACH, 4), (1, 1), (0, 1)])
def test_the_mapping_evens_out_blocks_and_keeps_routes_in_order(job, spare, align):
    buffer, experts = new_buffer(job), EACH * job.ranks
    batch = job.batch(experts=experts)
    noise = batch.normal(len(batch.all_ids), experts)
    all_ids = (noise - torch.arange(experts) / 2).topk(TOP_K).indices
    all_ids[::5, 1], all_ids[::7, 2] = -1, -3
    ids, mapping = buffer.lb_get_redundancy_mapping(batch.own(all_ids), experts, spare, align)
    near, physical = torch.tensor(neighbours(buffer)), gathered(job, ids)
    assert (ids.dtype, mapping.dtype, mapping.shape) == (
        torch.int64,
        torch.int32,
        (len(near), spare),
    )
    assert_same(physical[all_ids < 0], all_ids[all_ids < 0])

    of_domain = (near[:, None] * EACH + torch.arange(EACH)).flatten()
    copies = torch.where(mapping.cpu() < 0, -1, of_domain[mapping.cpu()])
    held = torch.cat([of_domain.view(-1, EACH), copies], 1)
    for own in held.tolist():
        assert len({*own} - {-1}) == len(own) - own.count(-1)
    blocks = torch.zeros(len(near), dtype=torch.int64)
    for expert in of_domain:
        slots = physical[all_ids == expert]
        ranks, local = torch.searchsorted(near, slots // (EACH + spare)), slots % (EACH + spare)
        assert (held[ranks, local] == expert).all() and (ranks.diff() >= 0).all()
        split = -(-ranks.bincount(minlength=len(near)) // align)
        assert split.sum() == -(-len(slots) // align)
        blocks += split
    if spare == EACH:
        assert blocks.tolist() == [
            len(it) for it in torch.arange(blocks.sum()).tensor_split(len(near))
        ]

    options = {"num_experts": job.ranks * (EACH + spare), "do_expand": True}
    rows, _, _, handle, _ = buffer.dispatch(batch.x, ids.clamp(min=-1), batch.weights, **options)
    assert len(rows) == (physical[physical >= 0] // (EACH + spare) == job.rank).sum()
    assert buffer.combine(rows, handle)[0].shape == batch.x.shape


def test_weights_reach_the_slots_and_gradients_their_owners(job):
    plan = BufferAllocator()
    slots = [plan.allocate((2, 5, 64), torch.float8_e4m3fn), plan.allocate((2, 8), torch.float32)]
    buffer = new_buffer(job, lb_allocation_plan_or_num_bytes=plan)
    near = neighbours(buffer)
    place, numbers = near.index(job.rank), torch.arange(EACH, device=job.device) + EACH * job.rank
    own = [
        (numbers[:, None] + torch.ones_like(it[0], dtype=torch.float32).flatten()).to(it.dtype)
        for it in slots
    ]
    mapping = torch.tensor([[1, -1]] * len(near), dtype=torch.int32, device=job.device)
    mapping[0] = torch.tensor([EACH * len(near) - 1, -1])
    buffer.lb_prefetch_weights(slots, own, mapping).current_stream_wait()
    expert = near[0] * EACH + 1 if place else near[-1] * EACH + EACH - 1
    assert (slots[1][0] == expert + 1).all() and not slots[1][1].any()
    assert_same(slots[0][0, 0, :8].float(), slots[1][0].to(slots[0].dtype).float())

    gradients = torch.ones_like(own[1])
    slots[1].fill_(10)
    buffer.lb_reduce_grads(slots[1], gradients, mapping, previous_event=buffer.capture()).wait()
    uses = (mapping.flatten() == torch.arange(EACH, device=job.device)[:, None] + place * EACH).sum(
        1
    )
    assert_same(gradients, (1.0 + 10 * uses)[:, None].expand(-1, 8))
    assert (slots[1] == 10).all()


def test_wrong_arguments_are_refused_with_their_cause(job):
    buffer, ids = new_buffer(job), job.batch().ids
    own, slots = torch.ones(EACH, 8, device=job.device), torch.ones(1, 8, device=job.device)
    mapping = torch.full((job.ranks, 1), EACH * job.ranks, dtype=torch.int32, device=job.device)
    with pytest.raises(InvalidError, match="no more redundant"):
        buffer.lb_get_redundancy_mapping(ids, EACH * job.ranks, EACH + 1)
    with pytest.raises(InvalidError, match="must be int32"):
        buffer.lb_prefetch_weights(slots, own, mapping.long())
    with pytest.raises(InvalidError, match="equally long"):
        buffer.lb_prefetch_weights([slots], [own, own], mapping)
    dist.barrier(job.group)
    with pytest.raises(ExchangeEndedError, match="neither -1 nor an expert"):
        buffer.lb_reduce_grads(slots, own, mapping).wait()
        buffer.barrier(with_cpu_sync=True)
