// The steps on either side of a transfer between nodes: pack or collect before it, and land after.
#pragma once

#include "common/sum.cuh"
#include "dispatch/count.cuh"
#include "network/relay_list.cuh"

// The messages of a masked rank may hold anything. Another track can mask it between two looks, so
// threads that go on together take a vote.
INLINE bool is_masked(const Link& link, u32 rank) {
  return masks(link.window) && load_relaxed(link.own<u64>(link.window.shared.masked) + rank);
}

// The grid takes this round's rows of so many messages from `first` on, a row of each in turn.
// `work` is given a message's index among those, its round, a slot of the row, and the piece.
template <class Work>
INLINE void for_each_row(const RelayArgs& args, u8* buffers, u32 first, u32 messages, Work work) {
  if (messages == 0) return;
  const Window& window = args.call.window;
  u32 tokens = min(args.relay.rounds.chunks * CHUNK, window.max_tokens);
  u32 most = tokens * (args.exact ? args.call.plan.top_k : 1);
  for_each_piece(args.call, messages * most, [&](Piece piece) {
    u32 index = piece.row % messages;
    RoundMessage round(args, buffers, first + index);
    if ((piece.row /= messages) >= round.rows) return true;
    return work(index, round,
                args.relay.lists[(first + index) * window.stride + round.first + piece.row], piece);
  });
}

enum class Way { TO_MESSAGE, TO_OUTBOX };

// A warp copies a piece of a row between a message and the outbox of an `area`. The first piece
// takes the scales along.
template <Way WAY>
INLINE void copy_row(const RelayArgs& args, u8* area, u32 entry, u8* packed, Piece piece) {
  const Window& window = args.call.window;
  u64 place = entry / args.call.plan.top_k % window.ring_tokens, row_bytes = args.call.row_bytes;
  u8 *outbox = area + window.shared.outbox, *held = outbox + place * row_bytes;
  WAY == Way::TO_MESSAGE ? copy_piece(held, packed, piece) : copy_piece(packed, held, piece);
  u32* held_scales =
      reinterpret_cast<u32*>(outbox + window.ring_tokens * row_bytes) + place * args.scale_words;
  u32* packed_scales = reinterpret_cast<u32*>(packed + row_bytes);
  for (u32 i = lane(); piece.start == 0 && i < args.scale_words; i += 32)
    WAY == Way::TO_MESSAGE ? packed_scales[i] = held_scales[i] : held_scales[i] = packed_scales[i];
}

// The block vouches for this round of so many messages from `first` on, or says why it cannot.
INLINE void vouch(const Link& link, const RelayArgs& args, u32 first, u32 messages) {
  if (threadIdx.x >= messages) return;
  RoundMessage(args, args.relay.outgoing, first + threadIdx.x).failure() =
      load_relaxed(link.own<u64>(link.window.shared.failure));
}

KERNEL relay_pack(ARGS RelayArgs args) {
  Link link(args);
  u32 others = link.window.nodes - 1;
  if (blockIdx.x == 0) vouch(link, args, 0, others);
  for_each_row(args, args.relay.outgoing, 0, others,
               [&](u32, RoundMessage round, u32 entry, Piece piece) {
                 copy_row<Way::TO_MESSAGE>(args, link.window.own, entry,
                                           round.row(args.relay, piece.row), piece);
                 return true;
               });
}

// A returned row is the sum of a token's buffers, with any late weights, or, if the combine is
// exact, one of them.
template <u32 TYPE>
INLINE bool collect_piece(const Link& link, const RelayArgs& args, const Summer<TYPE>& summer,
                          u32 source, RoundMessage round, u32 entry, Piece piece) {
  const Window& window = link.window;
  RoutingMessage routing(args, window.nodes - 1 + source);
  u32 top_k = args.call.plan.top_k, token = entry / top_k, own = token * top_k + lane();
  Route route = {lane() < top_k ? routing.routes[own] : ROUTE_NONE};
  bool has_row = args.exact ? own == entry : route.is_first(args.weighs);
  f32 weight = args.weighs && has_row ? routing.weights[own] : 1;

  u8* area = link.base_of(args.relay.relayed[source]);
  u32 lap = token / window.ring_tokens, at = token - lap * window.ring_tokens;
  const u64* flag = returned_flag(window, area, route.rank(), at);
  if (lanes_with(has_row && !link.wait_for(flag, stamp(link, lap), route.rank()))) return false;
  __syncwarp();
  bool has_come =
      !route.is_none() & (!args.exact | (route.rank() == from_lane(route.rank(), entry % top_k)));
  if (args.has_gradients && piece.start == 0 && has_come) {
    round.gradients(args.relay, token, top_k)[lane()] =
        reinterpret_cast<const f32*>(area + window.shared.gradients)[own];
  }

  u32 place = (args.exact || args.weighs) && grouped(args.call.plan) ? lane() : route.place();
  const u8* row =
      area + window.shared.returns + u64(at * args.buffers + place) * args.call.row_bytes;
  u8* out = round.row(args.relay, piece.row);
  if (args.exact) return copy_piece(from_lane(row, entry % top_k), out, piece), true;
  u32 lanes = lanes_with(has_row && __float_as_uint(weight) != NO_WEIGHT);
  u32 position = args.weighs ? __popc(lanes & lanes_below(lane())) : place;
  summer.sum(lanes, position, {row + piece.start, weight}, {}, out + piece.start, piece.bytes);
  return true;
}

template <u32 TYPE>
INLINE void relay_collect(const RelayArgs& args) {
  Link link(args);
  Summer<TYPE> summer;
  u32 first = link.window.nodes - 1, relayed = args.relay.relayed_count;
  for_each_row(args, args.relay.outgoing, first, lanes_with(!healthy(link.window)) ? 0 : relayed,
               [&](u32 source, RoundMessage round, u32 entry, Piece piece) {
                 if (lanes_with(is_masked(link, args.relay.relayed[source]))) return true;
                 return collect_piece(link, args, summer, source, round, entry, piece);
               });
  if (is_last_block(&args.relay.state->blocks_done)) vouch(link, args, first, relayed);
}

// The block sets so many flags in every window of the node. `set` is given a window and a number.
template <class Set>
INLINE void flag_all(const Window& window, u32 flags, Set set) {
  __syncthreads();
  fence_system();
  for (u32 i = threadIdx.x; i < flags * window.node_ranks; i += THREADS)
    set(neighbour(window, i % window.node_ranks), i / window.node_ranks);
}

// The block does for a relayed rank what count does for a rank of this node.
INLINE void land_routing(const Link& link, const RelayArgs& args, u32 source) {
  const Window& window = link.window;
  const Call& call = args.call;
  u32 rank = args.relay.relayed[source], message = window.nodes - 1 + source;
  if (__syncthreads_or(is_masked(link, rank))) return;
  RoutingMessage routing(args, message);
  MessageHead head = *routing.head;
  if (head.failure != 0) return void(spread(window, head.failure));
  u32 tokens = head.header.tokens = min(head.header.tokens, window.max_tokens);
  head.header.plan = mixed_with_epoch(head.header.plan, link.epoch());
  if (threadIdx.x < window.node_ranks)
    link.write_header(neighbour(window, threadIdx.x), rank, head.header);
  if (!is_fresh(call)) return;

  Routing held = Routing::held(window, link.base_of(rank));
  for (u32 entry = threadIdx.x; entry < tokens * call.plan.top_k; entry += THREADS) {
    held.routes[entry] = routing.routes[entry];
    held.weights()[entry] = routing.weights[entry];
  }
  Counter counter(link, call.plan, held, rank, tokens);
  __syncthreads();
  counter.count_all();
  flag_all(window, 1, [&](u8* base, u32) {
    store_relaxed(reinterpret_cast<u64*>(base + window.shared.counted) + rank, link.epoch());
  });
  if (kind_of(call) != CALL_PLAN)
    list_message(link, args, message, held.routes, tokens, args.relay.node, [](u32, u32) {});
}

// The block flags this round of every relayed rank. A direct one has all its tokens in it.
INLINE void flag_round(const Link& link, const RelayArgs& args) {
  const Window& window = link.window;
  Chunks chunks(args.relay, args.relay.round, all_chunks(window));
  u32 sources = args.relay.relayed_count;
  u32 most = max(chunks.end - chunks.first, min(window.direct_below, window.max_tokens));
  flag_all(window, most * sources, [&](u8* base, u32 number) {
    u32 source = number % sources, index = number / sources;
    u32 tokens = window.direct_below
                     ? RoutingMessage(args, window.nodes - 1 + source).head->header.tokens
                     : 0;
    bool direct = is_direct(window, tokens);
    if (index >= (direct ? tokens : chunks.end - chunks.first)) return;
    RingChunk at(window, direct ? 0 : chunks.first + index);
    store_relaxed(
        published_flag(window, base, args.relay.relayed[source], direct ? index : at.place),
        stamp(link, at.lap));
  });
}

// An aborted transfer ends as one that succeeded does. The host sets the failure before it aborts.
// A dispatch's round lands after its routing has, in a kernel of its own.
KERNEL relay_land(ARGS RelayArgs args) {
  Link link(args);
  const Window& window = link.window;
  const RelayParts& relay = args.relay;
  u32 first = link.combining ? 0 : window.nodes - 1;
  u32 messages = !args.has_round ? 0 : link.combining ? window.nodes - 1 : relay.relayed_count;
  u64 failure = 0;
  // A failed rank sends nothing over libfabric, and a masked one anything.
  if (threadIdx.x < messages && !relay.request) {
    RoundMessage round(args, relay.incoming, first + threadIdx.x);
    if (round.rows > 0) failure = round.failure();
  }
  // After an abort the words may hold anything, so the host's failure comes first.
  bool ok = (threadIdx.x != 0 && failure == 0) || healthy_everywhere(window);
  ok = __syncthreads_and(ok && (failure == 0 || spread(window, failure)));
  for (u32 source = blockIdx.x; ok && args.has_routing && source < relay.relayed_count;
       source += gridDim.x)
    land_routing(link, args, source);
  bool scatters = args.has_round && !link.combining;
  for_each_row(args, relay.incoming, first, ok && scatters ? messages : 0,
               [&](u32 source, RoundMessage round, u32 entry, Piece piece) {
                 u32 rank = relay.relayed[source];
                 if (!lanes_with(is_masked(link, rank)))
                   copy_row<Way::TO_OUTBOX>(args, link.base_of(rank), entry,
                                            round.row(relay, piece.row), piece);
                 return true;
               });

  if (!is_last_block(&relay.state->blocks_done)) return;
  ok = __syncthreads_and(healthy(window));
  if (ok && scatters) flag_round(link, args);
  if (threadIdx.x != 0) return;
  if (ok && link.combining && args.has_round)
    store_relaxed(&relay.state->landed, landing(link.epoch(), args.is_last ? ROUNDS : relay.round));
  if (args.is_last) store_relaxed(&window.status->landed, link.epoch());
}

KERNELS_BY_TYPE(relay_collect, RelayArgs);
