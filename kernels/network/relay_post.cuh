// Starts a swap over libfabric. Only the GPU knows how many rows each message holds, so a graph
// sends no more than those.
#pragma once

#include "network/relay.cuh"

KERNEL relay_post(ARGS RelayArgs args) {
  Link link(args);
  const Window& window = link.window;
  const RelayParts& relay = args.relay;
  SwapRequest* request = relay.request;
  // After a failure the steps do nothing, so what would be sent is stale.
  if (!__syncthreads_and(threadIdx.x != 0 || healthy_everywhere(window))) return;
  for (u32 message = threadIdx.x; args.swap.rows && message < all_messages(window, relay);
       message += THREADS)
    reinterpret_cast<u32*>(request + 1)[message] = RoundMessage(args, relay.outgoing, message).rows;
  __syncthreads();
  if (threadIdx.x == 0) {
    u64 number = ++relay.state->posted;
    request->swap = args.swap;
    fence_system();
    store_relaxed(&request->posted, number);
    // The watchdog keeps the deadline: it fails the exchange, or masks the late rank.
    while (load_acquire(&request->done) < number && healthy_everywhere(window)) {
    }
  }
  __syncthreads();
  // The steps that follow must all see one mask, with every rank that the swap has gone without.
  if (masks(window) && threadIdx.x < window.ranks &&
      load_acquire(window.notices + window.ranks + threadIdx.x))
    store_relaxed(link.own<u64>(window.shared.masked) + threadIdx.x, 1);
}
