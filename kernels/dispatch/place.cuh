// Place: an expert rank sums the counts, and fetches the slots of the tokens that come to it. A
// row's number is the first that its home has, plus its ordinal.
//
// Every block sums for itself, and then takes some of the chunks. So none waits for another.
#pragma once

#include "common/warm.cuh"
#include "dispatch/gather.cuh"
#include "dispatch/routing.cuh"

// A tally has a count for each local expert, and then one of distinct tokens.
INLINE u32 tally_size(const PlanParts& plan) { return plan.local_experts + 1; }

// A warp lays the experts out one after another, given the tally of everything, and adds each one's
// first row to `starts`. It returns the rows in all. With `records` the plan keeps the counts.
INLINE u32 place_experts(const PlanParts& plan, const u32* total, u32* starts, bool records) {
  u32 rows = 0;
#pragma unroll 1
  for (u32 expert = lane(); expert - lane() < plan.local_experts; expert += 32) {
    bool exists = expert < plan.local_experts;
    u32 room = plan.layout == LAYOUT_PADDED ? plan.align : 0;
    if (exists && room == 0) room = div_ceil(total[expert], plan.align) * plan.align;
    u32 end = rows + running_sum(exists ? room : 0);
    rows = from_lane(end, 31);
    if (!exists) continue;
    starts[expert] += end - room;
    if (records) plan.per_expert[expert] = total[expert];
    if (records) plan.offsets[expert] = end - room;
  }
  if (!grouped(plan)) rows = total[plan.local_experts];
  if (lane() == 0 && records) plan.offsets[plan.local_experts] = plan.head->rows = rows;
  __syncwarp();
  return rows;
}

// Which of this rank's areas holds the tokens of `home`, if any does.
INLINE bool holds(const Link& link, u32 home, u32& area) {
  Location location = link.window.nodes > 1 ? link.location(home) : Location{0, 0, home, 0};
  area = location.area;
  return location.holder == link.window.rank;
}

class Placer {
  struct Shared {
    u32 tokens[THREADS], arrivals[THREADS];  // by rank
    u32* routes[THREADS];
    u32 longest, all_arrivals;
    u32 first, end;  // the arrivals of this block's chunks
  };

  const Link& link;
  const Call& call;
  const PlanParts& plan;
  const Window& window;
  Shared* shared;
  u32* next;   // by local expert: the first row of the next rank
  u32* table;  // first a tally of everything; then `next` for each of some ranks

 public:
  INLINE Placer(const Link& link, const Call& call)
      : link(link),
        call(call),
        plan(call.plan),
        window(call.window),
        next(reinterpret_cast<u32*>(dynamic_shared)),
        table(next + tally_size(plan)) {
    __shared__ Shared memory;
    shared = &memory;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < 2 * tally_size(plan); i += THREADS) next[i] = 0;
    if (threadIdx.x == 0) shared->longest = shared->first = shared->end = 0;
  }

  // Waits for every rank's counts and sums them. The first block writes the plan's sizes.
  INLINE bool sum() const {
    u32 home = threadIdx.x, tokens = 0, arrivals = 0, experts = plan.local_experts;
    const u64* flag = link.own<u64>(window.shared.counted) + home;
    bool ok = link.read_headers(call, [&](u32, u32 count) { tokens = count; });
    if (ok && tokens > 0) ok = link.wait_for(flag, link.epoch(), home);
    shared->tokens[home] = tokens;
    if (!__syncthreads_and(ok)) return false;

    if (home < window.ranks) {
      shared->routes[home] = reads_packets(home, tokens)
                                 ? link.own<u32>(slot_packet(call, home, 0))
                                 : Routing::held(window, link.base_of(home)).routes;
    }
    if (tokens > 0) arrivals = count(home, window.experts);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < window.ranks * experts; i += THREADS)
      atomicAdd(table + i % experts, count(i / experts, i % experts));
    shared->arrivals[home] = arrivals;
    if (tokens > 0) atomicAdd(table + experts, arrivals);
    if (tokens > 0) atomicMax(&shared->longest, tokens);
    __syncthreads();

    bool records = blockIdx.x == 0;
    if (warp() == 0) place_experts(plan, table, next, records);
    if (threadIdx.x == 0) shared->all_arrivals = table[experts];
    if (records && home < window.ranks) {
      plan.tokens[home] = tokens;
      plan.per_rank[home] = arrivals;
    }
    if (records && threadIdx.x == THREADS - 1) {
      plan.head->longest = shared->longest;
      plan.head->arrivals = table[experts];
    }
    __syncthreads();
    return true;
  }

  INLINE bool fetch() const {
    u32 all = shared->all_arrivals, chunks = div_ceil(shared->longest, CHUNK);
    if (all > plan.room) return fail(window, FAILED_TOO_SMALL, 0, window.rank, all);
    if (blockIdx.x == 0 && threadIdx.x == 0) plan.starts[chunks] = all;
    u32 share = div_ceil(chunks, gridDim.x), first = blockIdx.x * share;
    u32 end = min(first + share, chunks);
    // With few chunks, the blocks that have none fetch the slots of the tokens that this rank
    // holds.
    u32 first_held = (gridDim.x - 1 - blockIdx.x) * share * CHUNK;
    if (first >= end && first_held >= shared->longest) return true;
    // The first warps fill the table meanwhile.
    for (u32 chunk = first + WARPS - 1 - warp(); chunk < end; chunk += WARPS)
      list(chunk, first, end);

    // The table seldom lacks the room for all ranks at once.
    u32 width = grouped(plan) ? plan.local_experts : 1;
    u32 height = (dynamic_shared_bytes() / 4 - tally_size(plan)) / max(width, 1u);
#pragma unroll 1
    for (u32 from = 0; from < window.ranks; from += height) {
      u32 homes = min(height, window.ranks - from);
      fill_table(from, homes, width);
      Homes rows = {from, homes, width};
      copy(rows, shared->first, min(shared->end, plan.room), plan.arrived,
           [&](u32 arrival) { return Origin::unpack(window, plan.origins[arrival]); });
      // On one node a rank holds no tokens but its own.
      u32 home = window.nodes == 1 ? window.rank : 0, area;
#pragma unroll 1
      for (u32 past = window.nodes == 1 ? home + 1 : window.ranks; home < past; ++home) {
        if (!holds(link, home, area)) continue;
        copy(rows, first_held, min(shared->tokens[home], first_held + share * CHUNK),
             area * plan.stride, [&](u32 token) { return Origin{home, token}; });
      }
      if (from + height < window.ranks) __syncthreads();
    }
    return true;
  }

 private:
  // The ranks whose first rows the table has, and how many of those each.
  struct Homes {
    u32 from, homes, width;
  };

  INLINE u32 count(u32 home, u32 index) const {
    return shared->tokens[home] > 0 ? counts_of(window, window.own, home)[index] : 0;
  }

  // Whether the slots of `home` are read in their packets, and not in its window.
  INLINE bool reads_packets(u32 home, u32 tokens) const {
    return has_packets(window, tokens) && home != window.rank;
  }

  // Which of 32 homes, from this turn on, send the lane's token of a chunk here. Their arrivals of
  // the chunks before are added to `before`.
  INLINE u32 senders(u32 chunk, u32 turn, u32& before) const {
    Marks marks = {};
    if (u32 home = home_in_turn(window, turn + lane()); turn + lane() < window.ranks) {
      marks = chunk * CHUNK < shared->tokens[home] ? marks_of(window, window.own, home)[chunk]
                                                   : Marks{0, shared->arrivals[home]};
    }
    before += __reduce_add_sync(ALL_LANES, marks.before);
    return transpose_bits(marks.tokens);
  }

  // A warp lists the arrivals of a chunk, a lane those of each token.
  INLINE void list(u32 chunk, u32 first, u32 end) const {
    u32 start = 0, homes = senders(chunk, 0, start), own = __popc(homes);
#pragma unroll 1
    for (u32 turn = 32; turn < window.ranks; turn += 32) own += __popc(senders(chunk, turn, start));
    u32 arrival = start + running_sum(own) - own;
#pragma unroll 1
    for (u32 turn = 0, unused = 0; turn < window.ranks; turn += 32) {
      if (turn > 0) homes = senders(chunk, turn, unused);
      for (; homes; homes &= homes - 1, ++arrival) {
        Origin origin = {home_in_turn(window, turn + lowest(homes)), chunk * CHUNK + lane()};
        if (arrival < plan.room) plan.origins[arrival] = origin.pack(window);
      }
    }
    if (lane() != 31) return;
    plan.starts[chunk] = start;
    if (chunk == first) shared->first = min(start, plan.room);
    if (chunk == end - 1) shared->end = arrival;
  }

  INLINE void fill_table(u32 from, u32 homes, u32 width) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < homes * width; i += THREADS) {
      u32 home = from + i / width;
      table[i] = grouped(plan) ? count(home, i % width) : shared->arrivals[home];
    }
    __syncthreads();
#pragma unroll 1
    for (u32 column = threadIdx.x; column < width; column += THREADS) {
      u32 row = next[column];
      for (u32 i = column; i < homes * width; i += width) {
        u32 rows = table[i];
        table[i] = row;
        row += rows;
      }
      next[column] = row;
    }
    __syncthreads();
  }

  // Fills in the slots of the plan's tokens `first..end` after entry `offset`, given their origins.
  template <class OriginOf>
  INLINE void copy(Homes rows, u32 first, u32 end, u32 offset, OriginOf origin_of) const {
    constexpr u32 UNROLL = 6;
    Batch batch = Batch::most(plan.top_k);
    u32 step = WARPS * batch.size;
    if (batch.token >= batch.size) return;
#pragma unroll 1
    for (first += warp() * batch.size + batch.token; first < end; first += UNROLL * step) {
      Origin origins[UNROLL];
      Slot slots[UNROLL];
#pragma unroll
      for (u32 i = 0; i < UNROLL && first + i * step < end; ++i)
        origins[i] = origin_of(first + i * step);
#pragma unroll
      for (u32 i = 0; i < UNROLL && first + i * step < end; ++i) {
        // A masked rank may read marks that the others have since written anew.
        u32 home = min(origins[i].home, window.ranks - 1), tokens = shared->tokens[home];
        u32 entry = (origins[i].token < tokens ? origins[i].token : 0) * batch.top_k + batch.slot;
        Routing routing = {shared->routes[home] + entry, window.stride};
        if (reads_packets(home, tokens)) routing = {routing.routes + 3 * entry, 1};
        slots[i] = {{*routing.routes}, *routing.weights(), *routing.ordinals(), home - rows.from};
      }
#pragma unroll
      for (u32 i = 0; i < UNROLL && first + i * step < end; ++i) {
        Slot& slot = slots[i];
        if (slot.home >= rows.homes) continue;
        if (is_here(call, slot.route))
          slot.row +=
              table[slot.home * rows.width + (grouped(plan) ? slot.route.local_expert() : 0)];
        slot.store(plan, offset + (first + i * step) * batch.top_k + batch.slot);
      }
    }
  }
};

// The block tells the host the plan's sizes, which it has just written.
INLINE void report_sizes(const DispatchArgs& args) {
  const u32* sizes = reinterpret_cast<const u32*>(args.call.plan.head);
  u32 words = args.report == sizes ? 0 : args.call.plan.starts - sizes;
  for (u32 i = threadIdx.x; i < words; i += THREADS) args.report[i] = sizes[i];
  __syncthreads();
  if (threadIdx.x != THREADS - 1) return;
  fence_system();
  store_relaxed(&args.call.window.status->reported, args.report_number);
}

INLINE void place_rows(const Link& link, const DispatchArgs& args) {
  const Call& call = args.call;
  bool only_reports = args.report == reinterpret_cast<u32*>(call.plan.head);
  if (only_reports && blockIdx.x != 0) return;
  Placer placer(link, call);
  bool ok = placer.sum();
  if (ok && args.report && blockIdx.x == 0) report_sizes(args);
  if (only_reports) return;
  let_next_kernel_start();
  ok = ok && placer.fetch();
  // If this rank has been masked, the others may have gone on and counted anew.
  if (kind_of(call) == CALL_PLAN) end_dispatch(link, args, ok && healthy(call.window));
}

KERNEL place(ARGS DispatchArgs args) {
  warm_tables(args.call.window, args.call.window.shared.published);
  place_rows(Link(args.call.window, false), args);
}
