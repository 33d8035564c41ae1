// A dispatch through the relays' pools. The network sets its pace, so one kernel serves every
// payload.
#pragma once

#include "dispatch/mover.cuh"
#include "network/round.cuh"

INLINE void publish_round(const Link& link, const DispatchArgs& args, Chunks chunks) {
  const Window& window = link.window;
  PlainCopier copier;
  u32 tokens = args.call.header.tokens;
  u32 end = wait_for_credits(link, chunks) ? min(chunks.end * CHUNK, tokens) : 0;
  for (u32 token = chunks.first * CHUNK + own_item(warp()); token < end; token += WARPS * gridDim.x)
    store_rows<Rows::CAST_BY_HAND, Scaling::BYTES>(link, args, copier, token,
                                                   token % window.ring_tokens, 1);
  if (!ends_step(link)) return;
  for (u32 chunk = chunks.first + warp(); chunk < chunks.end; chunk += WARPS)
    flag_published(link, RingChunk(window, chunk), 1);
}

template <class Copier>
INLINE void gather_round(const Link& link, const DispatchArgs& args, Chunks chunks) {
  const Call& call = args.call;
  Copier copier;
  Batch batch(call.plan.top_k, Batch::fitting(call.plan.top_k, call.row_bytes, BATCH_BYTES));
  // The warps take the batches in turn, whichever chunk they are of.
  u32 turn = own_item(warp());
  for (u32 chunk = chunks.first; chunk < chunks.end; ++chunk) {
    u32 start = call.plan.starts[chunk], end = call.plan.starts[chunk + 1];
    u32 batches = div_ceil(end - start, batch.size);
    for (; turn < batches; turn += WARPS * gridDim.x) {
      u32 first = start + turn * batch.size;
      if (!gather_arrivals<Scaling::BYTES>(link, args, copier, batch, RingChunk(call.window, chunk),
                                           first, min(first + batch.size, end), false))
        return;
    }
    turn -= batches;
  }
}

KERNEL round_dispatch(ARGS RoundArgs both) {
  const auto& [args, relay] = both;
  const Call& call = args.call;
  Link link(call.window, false);
  Chunks chunks(relay, relay.round, all_chunks(call.window));
  if (relay.step == RoundStep::Send) return publish_round(link, args, chunks);
  // If the call has failed, the plan may hold anything.
  bool ok = __syncthreads_and(healthy(call.window));
  if (relay.step == RoundStep::End) return end_dispatch(link, args, ok);
  if (relay.step == RoundStep::Begin) {
    begin_rounds(link);
    if (ok) begin_move(link, args, call.plan.head->rows, 0);
    return;
  }
  if (ok && args.outputs) gather_round<GradientCopier>(link, args, planned_chunks(call, relay));
  if (ok && !args.outputs) gather_round<PlainCopier>(link, args, planned_chunks(call, relay));
  give_credits(link, chunks);
}
