// A warp tries to keep a node's ranks within one limit. src/reference/copies.rs has the rules.
#pragma once

#include "common/ptx.cuh"

struct Highest {
  i32 value;
  u32 index;

  // A warp finds the first of `count` that has the highest value.
  template <class Value>
  INLINE static Highest of(u32 count, Value value_of) {
    constexpr u32 SIGN = 1u << 31;
    u32 most = 0, index = 0;
    for (u32 i = lane(); i < count; i += 32) {
      if (u32 value = value_of(i) ^ SIGN; value > most) most = value, index = i;
    }
    u32 top = __reduce_max_sync(ALL_LANES, most);
    return {i32(top ^ SIGN), __reduce_min_sync(ALL_LANES, most == top ? index : ~0u)};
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
    for (u32 i = lane(); i < node.size * spare; i += 32) blocks[i] = 0;
    __syncwarp();
    auto busiest = [&] { return Highest::of(node.size, [&](u32 i) { return excess[i]; }); };
    for (Highest over = busiest(); over.value >= cost;) {
      if (spare == 0) return false;
      Highest to =
          Highest::of(node.size, [&](u32 i) { return blocks[i * spare] ? 0 : -excess[i]; });
      u32 from = over.index, first = node.first_place[node.ranks[from]], slot = 0;
      u32 experts = node.first_place[node.ranks[from] + 1] - first;
      for (; slot < spare && over.value >= cost; ++slot) {
        Highest expert = Highest::of(experts, [&](u32 i) { return left[first + i]; });
        i32 taken = min(expert.value, to.value);
        if (taken < cost) break;
        __syncwarp();
        if (lane() == 0) {
          left[first + expert.index] -= taken;
          excess[from] -= taken, excess[to.index] += taken;
          blocks[to.index * spare + slot] = taken;
          places[to.index * spare + slot] = first + expert.index;
        }
        __syncwarp();
        to.value -= taken, over = busiest();
      }
      if (slot == 0) return false;
    }
    return true;
  }
};
