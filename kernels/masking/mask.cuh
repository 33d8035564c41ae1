// Carrying on without dead ranks.
#pragma once

#include "dispatch/gather.cuh"
#include "dispatch/summary.cuh"

// One block does all the waiting of a receive half beforehand. So the blocks of that half agree on
// who is absent, even if a rank is masked while they run.
KERNEL settle_absent(ARGS Call call) {
  const Window& window = call.window;
  Link link(window, kind_of(call) == CALL_COMBINE);
  __shared__ u32 flags[THREADS];  // by rank: how many of its published flags count, or SILENT
  __shared__ bool sends_summaries[THREADS];
  constexpr u32 SILENT = ~0u;
  const u64* masked = link.own<u64>(window.shared.masked);
  bool ok = true;
  if (u32 peer = threadIdx.x; peer < window.ranks) {
    Header theirs = {};
    ok = healthy(window) && link.read_header(peer, theirs, [] {});
    // The receive half reports a peer that made another call.
    bool sends = ok && !load_relaxed(masked + peer) && agree(link.own_header(call), theirs);
    bool publishes = !link.combining && kind_of(call) != CALL_PLAN;
    flags[peer] = !sends ? SILENT : publishes ? published_flags(window, theirs.tokens) : 0;
    sends_summaries[peer] =
        is_fresh(call) && is_direct(window, theirs.tokens) && link.is_neighbour(peer);
    if (sends && is_fresh(call) && !sends_summaries[peer])
      ok = link.wait_for(link.own<u64>(window.shared.counted) + peer, link.epoch(), peer);
  }
  ok = __syncthreads_and(ok);

  for (u32 peer = warp(); ok && peer < window.ranks; peer += WARPS) {
    for (u32 flag = lane(); ok && flags[peer] != SILENT && flag < flags[peer]; flag += 32)
      ok = wait_for_published(link, peer, flag);
    if (ok && flags[peer] != SILENT && sends_summaries[peer])
      ok = await_summary(link, call.plan, peer, lane(), 32, [](u32, u32) {});
  }
  u32 entries = link.combining ? call.header.tokens * call.plan.top_k : 0;
  for (u32 entry = threadIdx.x; ok && entry < entries; entry += THREADS) {
    Route route = {call.plan.routes[entry]};
    // Whatever crosses between nodes has landed by now.
    if (route.is_first(false) && flags[route.rank()] != SILENT && link.is_neighbour(route.rank()))
      ok = wait_for_returned(link, route.rank(), entry / call.plan.top_k);
  }
  __syncthreads();
  if (threadIdx.x < window.ranks)
    window.local.absent[threadIdx.x] = load_relaxed(masked + threadIdx.x);
}

// After a redispatch, zeroes the rows that the plan has from absent ranks.
KERNEL zero_absent(ARGS DispatchArgs args) {
  const Window& window = args.call.window;
  const PlanParts& plan = args.call.plan;
  Link link(window, false);
  if (lanes_with(!healthy(window))) return;
  u32 arrivals = plan.head->arrivals;
  for (u32 arrival = warp() * gridDim.x + blockIdx.x; arrival < arrivals;
       arrival += WARPS * gridDim.x) {
    Slot slot = Slot::arrived(args.call, Batch(plan.top_k), arrival, arrivals);
    bool has_row = is_here(args.call, slot.route) && slot.route.is_first(grouped(plan));
    bool zeroes = has_row && link.is_absent(slot.home);
    if (zeroes && args.outputs) args.out_weights[slot.row] = 0;
    for (u32 rest = lanes_with(zeroes); rest; rest &= rest - 1)
      zero_row(args, from_lane(slot.row, lowest(rest)));
  }
}
