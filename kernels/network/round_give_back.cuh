// Give back, for one round of a combine through the relays' pools.
#pragma once

#include "combine/give_back.cuh"
#include "network/round.cuh"

template <u32 TYPE>
INLINE void give_back_piece(const Link& link, const CombineArgs& args, const Summer<TYPE>& summer,
                            u32 arrival, Piece piece) {
  const Call& call = args.call;
  Batch one(call.plan.top_k);
  Slot slot = Slot::arrived(call, one, arrival, arrival + 1);
  slot.lap = slot.token / call.window.ring_tokens;
  u8* base = link.base_of(slot.home);
  bool here = slot.route.rank() == call.window.rank;
  if (here && piece.start == 0)
    give_gradient(args, slot.token * one.top_k + one.slot, slot.row, base);
  bool has_row = here && slot.route.is_first(grouped(call.plan));
  Term term = given_term(args, slot);
  term.row += piece.start;
  u8* target = base + return_buffer(args, one, slot) + piece.start;
  if (goes_back_unchanged(args))
    return PlainCopier().copy(has_row ? Move{term.row, target, lane()} : Move{}, piece.bytes,
                              Once::READ);
  u32 lanes = lanes_with(has_row);
  if (lanes)
    summer.sum(lanes, __popc(lanes & lanes_below(lane())), term, {},
               from_lane(target, lowest(lanes)), piece.bytes);
}

template <u32 TYPE>
INLINE void give_back_round(const Link& link, const ReduceArgs& both, const Summer<TYPE>& summer) {
  const CombineArgs& args = both.combine;
  const Window& window = link.window;
  const PlanParts& plan = args.call.plan;
  u32 first = 0, end = 0;
  if (wait_for_credits(link, Chunks(both.relay, both.relay.round, all_chunks(window)))) {
    Chunks chunks = planned_chunks(args.call, both.relay);
    first = plan.starts[chunks.first], end = plan.starts[chunks.end];
  }
  for_each_piece(args.call, end - first, [&](Piece piece) {
    return give_back_piece(link, args, summer, first + piece.row, piece), true;
  });
  if (!ends_step(link)) return;
  for (u32 arrival = first + threadIdx.x; arrival < end; arrival += THREADS) {
    auto [home, token] = Origin::unpack(window, plan.origins[arrival]);
    store_relaxed(
        returned_flag(window, link.base_of(home), window.rank, token % window.ring_tokens),
        stamp(link, token / window.ring_tokens));
  }
}
