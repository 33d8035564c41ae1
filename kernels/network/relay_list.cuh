// Lists the rows of a message between nodes.
#pragma once

#include "network/relay.cuh"

// The block lists those of a message whose home has so many `tokens`. Its `routes` to `node` count.
// `visit` is given each token, and a bit for each of its slots there.
template <class Visit>
INLINE void list_message(const Link& link, const RelayArgs& args, u32 message, const u32* routes,
                         u32 tokens, u32 node, Visit visit) {
  __shared__ u32 warp_counts[WARPS];
  const Window& window = link.window;
  const RelayParts& relay = args.relay;
  u32 top_k = args.call.plan.top_k;
  bool comes_back = link.combining && node != relay.node;
  MessageSize before = {};
  for (u32 token = threadIdx.x; token - threadIdx.x < tokens; token += THREADS) {
    u32 there = 0, with_row = 0;
    for (u32 slot = 0; token < tokens && slot < top_k; ++slot) {
      Route route = {routes[token * top_k + slot]};
      // A peer in another shape may have sent anything, before its header gives it away.
      if (route.rank() >= window.ranks || link.location(route.rank()).node != node) continue;
      there |= 1u << slot;
      with_row |= u32(route.is_first(grouped(args.call.plan))) << slot;
    }
    // One scan serves both counts: tokens in the low half, and rows in the high.
    u32 count = (there != 0) | __popc(with_row) << 16, upto = running_sum(count);
    if (lane() == 31) warp_counts[warp()] = upto;
    __syncthreads();
    u32 ends = running_sum(warp_counts[lane()]), total = from_lane(ends, WARPS - 1);
    u32 start = from_lane(ends, warp()) - warp_counts[warp()] + upto - count;
    __syncthreads();
    MessageSize place = {before.tokens + (start & 0xffff), before.rows + (start >> 16)};
    before = {before.tokens + (total & 0xffff), before.rows + (total >> 16)};
    if (token >= tokens) continue;

    if (lane() == 0) size_before(window, relay, message, token / CHUNK) = place;
    for (u32 rest = there; rest; rest &= rest - 1) {
      u32 slot = lowest(rest), entry = token * top_k + slot;
      u32 row = args.exact ? place.rows + __popc(with_row & lanes_below(slot)) : place.tokens;
      if (comes_back) {
        relay.places[entry] = row;
      } else if (!args.exact || with_row >> slot & 1) {
        relay.lists[message * window.stride + row] = entry;
      }
    }
    visit(token, there);
  }
  for (u32 chunk = div_ceil(tokens, CHUNK) + threadIdx.x; chunk <= all_chunks(window);
       chunk += THREADS)
    size_before(window, relay, message, chunk) = before;
}
