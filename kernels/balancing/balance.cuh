// Chooses for each slot of a token which copy of its expert serves it.
#pragma once

#include "balancing/ordinals.cuh"
#include "balancing/split.cuh"
#include "common/arrive.cuh"

// One block. Between nodes it only prepares the dispatch that carries the counts.
INLINE void send_counts(const Link& link, const BalanceArgs& args, const u32* rows) {
  const Window& window = link.window;
  if (window.nodes > 1) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < div_ceil(window.ranks, 32) * args.experts; i += THREADS)
      args.rows[i / args.experts * args.row_words + i % args.experts] = rows[i % args.experts];
#pragma unroll 1
    for (u32 id = threadIdx.x; id < window.experts; id += THREADS) {
      if (Route route = route_of(window, id); route.local_expert() == 0)
        args.targets[route.rank()] = id;
    }
    return;
  }
  if (!link.begin_send(args.call, true)) return;
  let_next_kernel_start();
#pragma unroll 1
  for (u32 reader = warp(); reader < window.ranks; reader += WARPS) {
    u32* counts = counts_of(window, link.base_of(reader), window.rank);
#pragma unroll 1
    for (u32 expert = lane(); expert < args.experts; expert += 32) counts[expert] = rows[expert];
  }
  __syncthreads();
  if (warp() != 0) return;
  fence_system();
  link.tell_all(window.shared.counted, link.epoch(), link.first_neighbours());
}

// The blocks tally the ranges, and the last to end adds them up.
INLINE void count_rows(const Link& link, const BalanceArgs& args) {
  Ranges ranges(args.call);
  Ordinals ordinals(link, args);
#pragma unroll 1
  for (u32 range = blockIdx.x; range < ranges.count; range += gridDim.x) {
    ordinals.start_after(0);
    ordinals.count(ranges.start(range), ranges.start(range + 1));
    ordinals.save_tally(range);
  }
  if (!is_last_block(&link.state().parts_sent)) return;
  ordinals.start_after(ranges.count);
  __syncthreads();
  send_counts(link, args, ordinals.rows);
}

INLINE bool await_counts(const Link& link, const Call& call) {
  u32 peer = threadIdx.x;
  const u64* flag = link.own<u64>(link.window.shared.counted) + peer;
  return __syncthreads_and(
      peer >= link.window.ranks ||
      (link.check_header(call, peer, [](u32, u32) {}) && link.wait_for(flag, link.epoch(), peer)));
}

INLINE u32 fixed_copy(const BalanceArgs& args, u32 expert, u32 ordinal) {
  const Window& window = args.call.window;
  const u32* starts = window.local.placement + window.experts + window.ranks + expert;
  u32 copy = (ordinal + window.rank) % (starts[1] - starts[0] + 1);
  return copy == 0 ? expert : args.experts + starts[0] + copy - 1;
}

// The host has returned by now, and its next kernels may use both as indices.
INLINE void choose_none(const BalanceArgs& args, u32 first, u32 end) {
  u32 words = args.call.plan.top_k * (args.out_id_type == TYPE_I64 ? 2 : 1);
#pragma unroll 1
  for (u32 i = first * words + threadIdx.x; i < end * words; i += THREADS)
    reinterpret_cast<i32*>(args.out_ids)[i] = -1;
  u32 slots = blockIdx.x == 0 && args.out_copies ? args.call.window.ranks * args.spare_slots : 0;
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < slots; slot += THREADS) args.out_copies[slot] = -1;
}

// Each block plans for itself. Fixed copies have no call before this, so there it also counts the
// earlier tokens for itself.
KERNEL balance(ARGS BalanceArgs args) {
  const Window& window = args.call.window;
  Link link(window, false);
  if (args.step == BalanceStep::Count) return count_rows(link, args);

  bool assigns = args.step == BalanceStep::Assign, receives = assigns && window.nodes == 1;
  bool ok = receives ? await_counts(link, args.call) : __syncthreads_and(healthy(window));
  let_next_kernel_start();
  Split& split = Split::get();
  if (ok && assigns) {
    split.plan(link, args,
               receives ? SentRows{counts_of(window, window.own, 0), window.most_experts + 1}
                        : SentRows{args.gathered, args.row_words});
  }
  Ranges ranges(args.call);
  u32 range = blockIdx.x * ranges.count / gridDim.x, first = ranges.start(range);
  u32 end = ranges.start((blockIdx.x + 1) * ranges.count / gridDim.x);
  if (ok) {
    Ordinals ordinals(link, args);
    ordinals.start_after(assigns ? range : 0);
    if (!assigns) ordinals.count(0, first);
    u32 bytes = assigns ? Split::bytes_before() : BALANCE_BYTES;
    ordinals.replace_ids(first, end, bytes, [&](u32 expert, u32 ordinal) {
      return assigns ? split.holder(expert, ordinal) : fixed_copy(args, expert, ordinal);
    });
  } else {
    choose_none(args, first, end);
  }
  if (receives) link.end_receive(args.call, ok, [](bool) {});
}
