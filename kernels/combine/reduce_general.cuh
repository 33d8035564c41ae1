// Reduce where a token's terms do not all lie in its buffers: some come from other nodes, or each
// rank writes buffers of its own and may be absent.
#pragma once

#include "combine/reduce.cuh"
#include "network/round_give_back.cuh"

// Where a slot's row and gradient have come back to.
struct Returned {
  const u8* row = nullptr;
  const f32* gradient = nullptr;
};

INLINE bool await_neighbour(const Link& link, const CombineArgs& args, const Batch& one,
                            const Slot& slot, Returned& returned) {
  const Window& window = link.window;
  const u8* own = window.own + slot.route.rank() * window.shared.writer_bytes;
  returned = {own + return_buffer(args, one, slot),
              reinterpret_cast<const f32*>(own + window.shared.gradients) + slot.token * one.top_k +
                  one.slot};
  return wait_for_returned(link, slot.route.rank(), slot.place(window), slot.lap);
}

INLINE bool await_relay(const Link& link, const ReduceArgs& both, const Batch& one,
                        const Slot& slot, u32 node, Returned& returned) {
  const auto& [args, relay] = both;
  u32 round = slot.token / CHUNK / relay.rounds.chunks,
      row = relay.places[slot.token * one.top_k + one.slot];
  RoundMessage message(link.window, relay, relay.incoming, message_of(relay, node), round,
                       args.exact && !args.relays_weigh);
  returned = {message.row(relay, row - message.first),
              message.gradients(relay, slot.token, one.top_k) + one.slot};
  return link.wait_for(&relay.state->landed, landing(link.epoch(), round), slot.route.rank());
}

template <u32 TYPE>
INLINE bool reduce_piece(const Link& link, const ReduceArgs& both, const Summer<TYPE>& summer,
                         Piece piece) {
  const CombineArgs& args = both.combine;
  Batch one(args.call.plan.top_k);
  Slot slot = Slot::own(args.call, one, piece.row);
  slot.lap = piece.row / link.window.ring_tokens;
  auto [weight, counts] = factor_at_home(args, one, slot);
  bool comes = !slot.route.is_none() && !link.is_absent(slot.route.rank()), ok = true;
  Location location = comes ? link.location(slot.route.rank()) : Location{0, ROUTE_RANK_MASK};
  Returned returned;
  if (comes) {
    ok = location.node == both.relay.node
             ? await_neighbour(link, args, one, slot, returned)
             : await_relay(link, both, one, slot, location.node, returned);
  }
  if (lanes_with(!ok)) return false;
  __syncwarp();
  if (args.out_gradients && piece.start == 0 && lane() < one.top_k)
    args.out_gradients[piece.row * one.top_k + lane()] = comes ? *returned.gradient : 0.0f;
  if (weight_travels(args) && comes) weight = *returned.gradient;

  // Unless the sum is exact, the slots of one rank here, or of one other node, are one term.
  u32 same = __match_any_sync(ALL_LANES, location.order);
  u32 lanes = lanes_with(
      comes && counts &&
      (args.exact ? slot.route.is_first(grouped(args.call.plan)) : lane() == lowest(same)));
  // With late weights another node's are, and its relay has applied them.
  bool is_summed = args.relays_weigh && location.node != both.relay.node;
  lanes &= lanes_with(!is_summed || lane() == lowest(lanes & same));
  if (is_summed) weight = 1;
  u32 key = args.exact ? lane() : location.order, position = 0;
  for (u32 rest = lanes; rest; rest &= rest - 1) position += from_lane(key, lowest(rest)) < key;
  u64 at = u64(piece.row) * args.call.row_bytes + piece.start;
  summer.sum(lanes, position, {returned.row + piece.start, weight}, Biases::of(args, at),
             args.out_rows + at, piece.bytes);
  return true;
}

// In a pool it runs each step of each round, and otherwise the whole receive half.
template <u32 TYPE>
INLINE void reduce_general(const ReduceArgs& both) {
  const Call& call = both.combine.call;
  const RelayParts& relay = both.relay;
  Link link(call.window, true);
  Summer<TYPE> summer;
  bool pooled = call.window.ring_tokens < call.window.max_tokens;
  if (pooled && relay.step == RoundStep::Send) return give_back_round(link, both, summer);
  if (pooled && relay.step == RoundStep::Begin) {
    begin_rounds(link);
    if (!link.begin_send(call)) return;
  }
  bool ok = link.begin_receive(call);
  if (pooled && relay.step == RoundStep::Begin) return;

  Chunks chunks(relay, relay.round, all_chunks(call.window));
  bool receives = pooled && relay.step == RoundStep::Receive;
  u32 tokens = call.header.tokens, first = pooled ? min(chunks.first * CHUNK, tokens) : 0;
  u32 end = receives ? min(chunks.end * CHUNK, tokens) : pooled ? first : tokens;
  ok = ok && for_each_piece(call, end - first, [&](Piece piece) {
         return reduce_piece(link, both, summer, {first + piece.row, piece.start, piece.bytes});
       });
  if (receives) return give_credits(link, chunks);
  // Ending the call frees the relayed ranks' return buffers too, which the side stream may still be
  // reading.
  if (ok && threadIdx.x == 0 && call.window.nodes > 1)
    ok = link.wait_for(&relay.state->landed, landing(link.epoch(), ROUNDS), call.window.rank);
  link.end_receive(call, ok, [](bool) {});
}

KERNELS_BY_TYPE(reduce_general, ReduceArgs);
