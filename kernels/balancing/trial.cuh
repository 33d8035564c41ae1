// A warp tries to keep a node's ranks within one limit. src/reference/copies.rs has the rules.
#pragma once

#include "common/ptx.cuh"

// A warp finds the first of some values that is the highest. Each lane sees its own in order.
struct Highest {
  i32 value = -0x7fffffff - 1;
  u32 index = 0;

  INLINE void see(i32 other, u32 at) {
    if (other > value) value = other, index = at;
  }

  INLINE Highest in_warp() const {
    constexpr u32 SIGN = 1u << 31;
    i32 top = __reduce_max_sync(ALL_LANES, u32(value) ^ SIGN) ^ SIGN;
    return {top, __reduce_min_sync(ALL_LANES, value == top ? index : ~0u)};
  }

  INLINE static Highest of(const i32* values, u32 count) {
    Highest own;
#pragma unroll 1
    for (u32 i = lane(); i < count; i += 32) own.see(values[i], i);
    return own.in_warp();
  }
};

// The experts lie rank after rank, each at its place.
struct Node {
  const u16 *ranks, *first_place;
  u32 size;
};

struct Trial {
  i32* excess;  // by rank of the node
  i32* left;    // by place: the blocks that the owner keeps
  // By rank of the node and spare slot: the blocks of its copy, if it has one, and whose they are.
  i32 *blocks, *places;

  INLINE static u32 words(const BalanceArgs& args, u32 ranks) {
    return ranks + args.experts + 2 * ranks * args.spare_slots;
  }

  INLINE Trial(const BalanceArgs& args, u32 ranks, u32* memory)
      : excess(reinterpret_cast<i32*>(memory)),
        left(excess + ranks),
        blocks(left + args.experts),
        places(blocks + ranks * args.spare_slots) {}

  // The caller has filled in `excess` and `left`.
  INLINE bool succeeds(const BalanceArgs& args, const Node& node) const {
    u32 spare = args.spare_slots;
    i32 cost = args.cost;
#pragma unroll 1
    for (u32 i = lane(); i < node.size * spare; i += 32) blocks[i] = 0;
    __syncwarp();
    while (true) {
      Highest giver, taker;
#pragma unroll 1
      for (u32 i = lane(); i < node.size; i += 32) {
        giver.see(excess[i], i);
        taker.see(spare == 0 || blocks[i * spare] ? 0 : -excess[i], i);
      }
      giver = giver.in_warp(), taker = taker.in_warp();
      if (giver.value < cost) return true;
      const u16* first_place = node.first_place + node.ranks[giver.index];
      u32 first = first_place[0], experts = first_place[1] - first, slot = 0;
#pragma unroll 1
      for (; slot < spare && taker.value >= cost; ++slot) {
        if (giver.value < cost && Highest::of(excess, node.size).value < cost) return true;
        Highest expert = Highest::of(left + first, experts);
        if (expert.value < cost) break;
        i32 taken = min(expert.value, taker.value);
        giver.value -= taken, taker.value -= taken;
        __syncwarp();
        if (lane() == 0) {
          left[first + expert.index] = expert.value - taken;
          excess[giver.index] = giver.value, excess[taker.index] = -taker.value;
          blocks[taker.index * spare + slot] = taken;
          places[taker.index * spare + slot] = first + expert.index;
        }
        __syncwarp();
      }
      if (slot == 0) return false;
    }
  }
};
