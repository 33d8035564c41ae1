// A block works out every node's copies, and which of this rank's rows each serves.
#pragma once

#include "balancing/trial.cuh"
#include "dispatch/routing.cuh"

// Every rank's rows for each expert.
struct SentRows {
  const u32* counts;
  u32 stride;

  INLINE u32 of(u32 home, u32 expert) const { return counts[home * stride + expert]; }
};

// It lies at the end of shared memory. A holder is an expert or a spare slot, and has its id.
class Split {
  static constexpr u16 NONE = 0xffff;
  // By holder. Its share is in blocks at first, and then the rows that it takes from other ranks.
  u32 share[BALANCED_SLOTS], end[BALANCED_SLOTS];
  u16 expert_of[BALANCED_SLOTS], rank_of[BALANCED_SLOTS], next[BALANCED_SLOTS];
  // By expert: the rows before this rank's among those that leave their ranks, less those that
  // stay.
  u32 before[BALANCED_SLOTS], staying[BALANCED_SLOTS];
  u16 own_holder[BALANCED_SLOTS], first_holder[BALANCED_SLOTS];
  u16 expert_at[BALANCED_SLOTS];
  // By rank.
  u32 load[THREADS];
  u16 first_place[THREADS + 2], node_ranks[THREADS];
  u32 node_size, winner;

 public:
  INLINE static constexpr u32 bytes_before() { return BALANCE_BYTES - sizeof(Split); }
  INLINE static Split& get() { return *reinterpret_cast<Split*>(dynamic_shared + bytes_before()); }

  INLINE void plan(const Link& link, const BalanceArgs& args, SentRows sent) {
    add_up(link.window, args, sent);
#pragma unroll 1
    for (u32 node = 0; node < link.window.nodes; ++node) plan_node(link, args, node);
    keep_own_rows(link.window, args, sent);
    order_holders(args.experts, args.experts + link.window.ranks * args.spare_slots);
  }

  INLINE u32 holder(u32 expert, u32 ordinal) const {
    if (ordinal < staying[expert]) return own_holder[expert];
    u32 id = first_holder[expert];
#pragma unroll 1
    while (next[id] != NONE && before[expert] + ordinal >= end[id]) id = next[id];
    return id;
  }

 private:
  // What lies between the ordinals' rows and this.
  INLINE static u32* scratch(u32 experts) {
    return reinterpret_cast<u32*>(dynamic_shared) + experts;
  }

  INLINE void add_up(const Window& window, const BalanceArgs& args, SentRows sent) {
    u32 experts = args.experts, set_up_spare = (window.experts - experts) / window.ranks;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < experts; i += THREADS) share[i] = before[i] = staying[i] = 0;
    if (u32 rank = threadIdx.x; rank < window.ranks) {
      first_place[rank] = experts_before(window, rank) - rank * set_up_spare;
      load[rank] = 0;
    }
    if (threadIdx.x == 0) first_place[window.ranks] = experts;
    __syncthreads();
    // Several threads share an expert's sources.
    constexpr u32 AT_ONCE = 8;
    u32 sharing = max(THREADS / experts, 1u);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < sharing * experts; i += THREADS) {
      u32 expert = i % experts, all = 0, earlier = 0;
#pragma unroll 1
      for (u32 first = i / experts; first < window.ranks; first += AT_ONCE * sharing) {
#pragma unroll
        for (u32 j = 0; j < AT_ONCE; ++j) {
          u32 home = first + j * sharing, rows = home < window.ranks ? sent.of(home, expert) : 0;
          all += rows, earlier += home < window.rank ? rows : 0;
        }
      }
      atomicAdd(share + expert, all), atomicAdd(before + expert, earlier);
    }
    __syncthreads();
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
      Route route = route_of(window, expert);
      share[expert] = div_ceil(share[expert], args.align);
      atomicAdd(load + route.rank(), share[expert]);
      expert_of[expert] = expert_at[first_place[route.rank()] + route.local_expert()] = expert;
      rank_of[expert] = route.rank();
    }
  }

  // The warps try limits side by side. One of the lowest can usually be met, so those go first,
  // each with one of the SM's four schedulers to itself.
  INLINE void plan_node(const Link& link, const BalanceArgs& args, u32 number) {
    if (warp() == 0) list_ranks(link, number);
    __syncthreads();
    Node node = {node_ranks, first_place, node_size};
    u32* memory = scratch(args.experts);
    u32 words = Trial::words(args, node.size), first = 0;
    u32 fitting = min((bytes_before() / 4 - args.experts) / words, WARPS);
#pragma unroll 1
    for (u32 count = min(fitting, 4u);; first += count, count = fitting) {
      u32 step = first + warp();
      bool found = warp() < count && step < TRIALS &&
                   attempt(args, node, Trial(args, node.size, memory + warp() * words), step);
      if (found && lane() == 0) atomicMin(&winner, step);
      if (!__syncthreads_and(!found) || first + count >= TRIALS) break;
    }
    Trial trial(args, node.size, memory + (winner - first) * words);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < node.size * args.spare_slots; i += THREADS) {
      u32 rank = node.ranks[i / args.spare_slots], blocks = trial.blocks[i];
      u32 slot = rank * args.spare_slots + i % args.spare_slots, id = args.experts + slot;
      u32 expert = blocks ? expert_at[trial.places[i]] : NONE;
      share[id] = blocks, expert_of[id] = expert, rank_of[id] = rank;
      if (blocks) atomicAdd(share + expert, -blocks);
      if (blockIdx.x == 0) args.out_copies[slot] = blocks ? i32(expert) : -1;
    }
    __syncthreads();
  }

  INLINE void list_ranks(const Link& link, u32 node) {
    u32 size = 0;
#pragma unroll 1
    for (u32 first = 0; first < link.window.ranks; first += 32) {
      u32 rank = first + lane();
      bool is_here =
          rank < link.window.ranks && (link.window.nodes == 1 || link.location(rank).node == node);
      u32 here = lanes_with(is_here);
      if (is_here) node_ranks[size + __popc(here & lanes_below(lane()))] = rank;
      size += __popc(here);
    }
    if (lane() == 0) node_size = size, winner = TRIALS - 1;
  }

  INLINE bool attempt(const BalanceArgs& args, const Node& node, Trial trial, u32 step) const {
    constexpr u32 LAST = TRIALS - 1;
    u32 total = 0, highest = 0;
#pragma unroll 1
    for (u32 i = lane(); i < node.size; i += 32)
      total += load[node.ranks[i]], highest = max(highest, load[node.ranks[i]]);
    total = __reduce_add_sync(ALL_LANES, total), highest = __reduce_max_sync(ALL_LANES, highest);
    u64 span = u64(node.size) * highest - total;
    u64 limit = total + span * (step * step * step) / (LAST * LAST * LAST);
    u32 each = limit / node.size, longer = u32(limit) - each * node.size;
#pragma unroll 1
    for (u32 i = lane(); i < node.size; i += 32)
      trial.excess[i] = load[node.ranks[i]] - each - (i < longer);
#pragma unroll 1
    for (u32 i = lane(); i < args.experts; i += 32) trial.left[i] = share[expert_at[i]];
    return trial.succeeds(args, node);
  }

  INLINE void keep_own_rows(const Window& window, const BalanceArgs& args, SentRows sent) {
#pragma unroll 1
    for (u32 id = threadIdx.x; id < args.experts + window.ranks * args.spare_slots; id += THREADS) {
      u32 expert = expert_of[id], rank = rank_of[id], rows = share[id] * args.align;
      if (expert == NONE) continue;
      u32 stays = args.in_order ? 0 : min(rows, sent.of(rank, expert));
      share[id] = rows - stays;
      if (rank <= window.rank) atomicAdd(before + expert, -stays);
      if (rank == window.rank) staying[expert] = stays, own_holder[expert] = id;
    }
    __syncthreads();
  }

  // Links each expert's holders in order of rank. No rank has two of them.
  INLINE void order_holders(u32 experts, u32 holders) {
    // First a chain from each expert through its copies, in any order.
    u32* chain = scratch(experts);
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) chain[expert] = NONE;
    __syncthreads();
#pragma unroll 1
    for (u32 id = experts + threadIdx.x; id < holders; id += THREADS) {
      if (expert_of[id] != NONE) chain[id] = atomicExch(chain + expert_of[id], id);
    }
    __syncthreads();
#pragma unroll 1
    for (u32 id = threadIdx.x; id < holders; id += THREADS) {
      u32 expert = expert_of[id], rank = rank_of[id], rows = 0, later = NONE, is_first = true;
      if (expert == NONE) continue;
#pragma unroll 1
      for (u32 other = expert; other != NONE; other = chain[other]) {
        if (rank_of[other] <= rank) {
          rows += share[other], is_first &= other == id;
        } else if (later == NONE || rank_of[other] < rank_of[later]) {
          later = other;
        }
      }
      end[id] = rows, next[id] = later;
      if (is_first) first_holder[expert] = id;
    }
    __syncthreads();
  }
};

// Whatever the sizes, there is room for the ordinals' rows, and for one trial or the chains.
static_assert(BALANCE_BYTES - sizeof(Split) >= 4 * (2 * BALANCED_SLOTS + THREADS));
