// What the steps between nodes share. Messages are numbered by node, and then by relayed rank.
#pragma once

#include "common/arrive.cuh"
#include "common/copy.cuh"
#include "common/ring.cuh"
#include "common/route.cuh"

// The number of another node's message.
INLINE u32 message_of(const RelayParts& relay, u32 node) { return node - (node > relay.node); }

INLINE u32 all_messages(const Window& window, const RelayParts& relay) {
  return window.nodes - 1 + relay.relayed_count;
}

struct RoutingMessage {
  MessageHead* head;
  f32* weights;
  u32* routes;

  INLINE RoutingMessage(const RelayArgs& args, u32 message)
      : head(reinterpret_cast<MessageHead*>(args.relay.routing +
                                            message * args.relay.routing_bytes)),
        weights(reinterpret_cast<f32*>(head + 1)),
        routes(reinterpret_cast<u32*>(weights + args.call.window.stride)) {}
};

INLINE u32 all_chunks(const Window& window) { return div_ceil(window.max_tokens, CHUNK); }

// The chunks of one round.
struct Chunks {
  u32 first, end;

  INLINE Chunks(const RelayParts& relay, u32 round, u32 all)
      : first(min(round * relay.rounds.chunks, all)), end(min(first + relay.rounds.chunks, all)) {}
};

// What a message holds of the chunks before this one.
INLINE MessageSize& size_before(const Window& window, const RelayParts& relay, u32 message,
                                u32 chunk) {
  return relay.sizes[u64(chunk) * all_messages(window, relay) + message];
}

// One round of one row message, in the outgoing or the incoming `buffers`.
struct RoundMessage {
  u32 first, rows;  // `first` is its first row's number in the whole message
  u8* start;

  INLINE RoundMessage(const Window& window, const RelayParts& relay, u8* buffers, u32 message,
                      u32 round, bool exact) {
    Chunks chunks(relay, round, all_chunks(window));
    MessageSize before = size_before(window, relay, message, chunks.first),
                after = size_before(window, relay, message, chunks.end);
    first = exact ? before.rows : before.tokens;
    rows = (exact ? after.rows : after.tokens) - first;
    u32 index = message < window.nodes - 1 ? message : message - (window.nodes - 1);
    start = buffers + index * relay.message_bytes + round % relay.rounds.held * relay.rounds.bytes;
  }

  INLINE RoundMessage(const RelayArgs& args, u8* buffers, u32 message)
      : RoundMessage(args.call.window, args.relay, buffers, message, args.relay.round, args.exact) {
  }

  // A sender that has failed sends stale rows, and says so here.
  INLINE u64& failure() const { return *reinterpret_cast<u64*>(start); }

  INLINE u8* row(const RelayParts& relay, u32 index) const {
    return start + relay.rounds.rows_at + index * relay.rounds.row_stride;
  }

  INLINE f32* gradients(const RelayParts& relay, u32 token, u32 top_k) const {
    return reinterpret_cast<f32*>(start + ROUND_HEAD_BYTES) +
           token % (relay.rounds.chunks * CHUNK) * top_k;
  }
};

// A header's plan on its way to another node, or back from that. A node moves copies of experts by
// itself, so it could be some calls ahead, and its headers then differ.
INLINE u32 mixed_with_epoch(u32 plan, u64 epoch) { return plan ^ u32(epoch) << 16; }

// What RelayState::landed reaches once a round of the call has landed.
INLINE u64 landing(u64 epoch, u32 round) {
  return epoch * ROUNDS - (ROUNDS - 1 - min(round, ROUNDS - 1));
}

// A part of one of some rows. With few rows, several warps share each.
struct Piece {
  u32 row, start, bytes;
};

INLINE void copy_piece(const u8* from, u8* to, Piece piece) {
  Move move = {from + piece.start, to + piece.start, 0};
  PlainCopier().copy(lane() == 0 ? move : Move{}, piece.bytes, Once::READ);
}

// The warps of the grid take the pieces of `rows` rows in order, for as long as `work` gives true.
template <class Work>
INLINE bool for_each_piece(const Call& call, u32 rows, Work work) {
  u32 bytes = call.window.mode == Mode::Latency ? 2 * WARP_BYTES : call.row_bytes;
  u32 parts = div_ceil(call.row_bytes, bytes);
  for (u64 i = warp() * gridDim.x + blockIdx.x; i < u64(rows) * parts; i += WARPS * gridDim.x) {
    u32 start = i % parts * bytes;
    if (!work(Piece{u32(i / parts), start, min(bytes, call.row_bytes - start)})) return false;
  }
  return true;
}
