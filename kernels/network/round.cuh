// What dispatch and combine share of a node's own steps in a call that passes through the relays'
// pools. Round r has the same chunks of every rank, so the rings and their credits serve relayed
// ranks as they do the node's own.
#pragma once

#include "network/relay.cuh"

// The routing has landed, and the caller may have paused since. Now the network is needed again.
INLINE void begin_rounds(const Link& link) {
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  store_relaxed(&link.window.status->streamed, link.epoch());
  store_relaxed(&link.window.status->landed, link.epoch() - 1);
}

// The block waits until the node has passed the chunks that these replace. Even with nothing of its
// own to send, a relay is about to write them in its areas.
INLINE bool wait_for_credits(const Link& link, Chunks chunks) {
  const Window& window = link.window;
  bool ok = healthy(window);
  for (u32 i = threadIdx.x; ok && i < (chunks.end - chunks.first) * window.ranks; i += THREADS) {
    u32 reader = i % window.ranks;
    if (link.is_neighbour(reader))
      ok = RingChunk(window, chunks.first + i / window.ranks).wait_for_credit(link, reader);
  }
  return __syncthreads_and(ok);
}

// Every thread ends a step here. True for the last block, unless the call has failed.
INLINE bool ends_step(const Link& link) {
  if (!is_last_block(&link.state().parts_sent)) return false;
  fence_system();
  return __syncthreads_and(healthy(link.window));
}

INLINE void give_credits(const Link& link, Chunks chunks) {
  if (!ends_step(link)) return;
  for (u32 chunk = chunks.first + warp(); chunk < chunks.end; chunk += WARPS)
    RingChunk(link.window, chunk).give_credit(link);
}

// Those of this round that the plan has arrivals for.
INLINE Chunks planned_chunks(const Call& call, const RelayParts& relay) {
  return {relay, relay.round, div_ceil(call.plan.head->longest, CHUNK)};
}
