// Chooses for each slot of a token which copy of its expert serves it.
#pragma once

#include "balancing/ordinals.cuh"
#include "balancing/split.cuh"

// One block. Between nodes it only prepares the dispatch that carries the counts.
INLINE void send_counts(const Link& link, const BalanceArgs& args, const u32* rows) {
  const Window& window = link.window;
  if (window.nodes > 1) {
    for (u32 i = threadIdx.x; i < div_ceil(window.ranks, 32) * args.experts; i += THREADS)
      args.rows[i / args.experts * args.row_words + i % args.experts] = rows[i % args.experts];
    for (u32 id = threadIdx.x; id < window.experts; id += THREADS) {
      if (Route route = route_of(window, id); route.local_expert() == 0)
        args.targets[route.rank()] = id;
    }
    return;
  }
  if (!link.begin_send(args.call)) return;
  let_next_kernel_start();
  for (u32 reader = warp(); reader < window.ranks; reader += WARPS) {
    u32* counts = counts_of(window, link.base_of(reader), window.rank);
    for (u32 expert = lane(); expert < args.experts; expert += 32) counts[expert] = rows[expert];
  }
  __syncthreads();
  if (warp() != 0) return;
  fence_system();
  link.tell_all(window.shared.counted, link.epoch(), link.first_neighbours());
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
  for (u32 i = first * words + threadIdx.x; i < end * words; i += THREADS)
    reinterpret_cast<i32*>(args.out_ids)[i] = -1;
  u32 slots = blockIdx.x == 0 && args.out_copies ? args.call.window.ranks * args.spare_slots : 0;
  for (u32 slot = threadIdx.x; slot < slots; slot += THREADS) args.out_copies[slot] = -1;
}

// Each block has a range of the tokens. It counts the earlier ones, and plans, for itself.
KERNEL balance(ARGS BalanceArgs args) {
  const Window& window = args.call.window;
  Link link(window, false);
  u32 tokens = args.call.header.tokens, each = div_ceil(div_ceil(tokens, CHUNK), gridDim.x) * CHUNK;
  u32 first = min(blockIdx.x * each, tokens), end = min(first + each, tokens);
  Ordinals ordinals(link, args, args.step == BalanceStep::Count ? tokens : first);
  if (args.step == BalanceStep::Count) return send_counts(link, args, ordinals.rows);

  bool assigns = args.step == BalanceStep::Assign, receives = assigns && window.nodes == 1;
  bool ok = receives ? await_counts(link, args.call) : __syncthreads_and(healthy(window));
  let_next_kernel_start();
  Split& split = Split::get();
  if (ok && assigns) {
    split.plan(link, args,
               receives ? SentRows{counts_of(window, window.own, 0), window.most_experts + 1}
                        : SentRows{args.gathered, args.row_words});
  }
  if (ok) {
    u32 bytes = assigns ? Split::bytes_before() : BALANCE_BYTES;
    ordinals.replace_ids(first, end, bytes, [&](u32 expert, u32 ordinal) {
      return assigns ? split.holder(expert, ordinal) : fixed_copy(args, expert, ordinal);
    });
  } else {
    choose_none(args, first, end);
  }
  if (receives) link.end_receive(args.call, ok, [](bool) {});
}
