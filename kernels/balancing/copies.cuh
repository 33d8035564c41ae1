// One half of a round of a fetch or a sum of copies. A rank puts its pieces in its own window,
// where its neighbours read them.
#pragma once

#include "common/arrive.cuh"
#include "common/copy.cuh"
#include "common/route.cuh"
#include "common/signal.cuh"
#include "common/sum.cuh"

// The node's part of the table of copies, as every block has it.
struct CopyTable {
  static constexpr u16 NONE = 0xffff;
  // By entry: its expert and that one's route, and the first and the next entry with the same.
  u32 route[BALANCED_SLOTS];
  u16 expert[BALANCED_SLOTS], first[BALANCED_SLOTS], next[BALANCED_SLOTS];
  // The entries that this half has work for.
  u16 jobs[BALANCED_SLOTS];
  u32 job_count, fingerprint;

  INLINE bool read(const Link& link, const CopiesArgs& args) {
    u32 entries = link.window.ranks * args.spare_slots, mixed = 0;
    bool ok = true;
    if (threadIdx.x == 0) fingerprint = 0;
    __syncthreads();
    for (u32 entry = threadIdx.x; entry < entries; entry += THREADS) {
      u32 holder = entry / args.spare_slots,
          id = link.is_neighbour(holder) ? args.copies[entry] : -1;
      expert[entry] = id < args.experts ? id : NONE;
      if (id == ~0u) continue;
      if (id < args.experts) route[entry] = route_of(link.window, id).bits;
      if (id >= args.experts || !link.is_neighbour(owner(entry).rank()))
        ok = fail(link.window, FAILED_COPY, 0, holder, entry % args.spare_slots);
      u32 word = (id << 16 | entry) * 0x9e3779b1 + 1;
      mixed += (word ^ word >> 15) * 0x85ebca6b;
    }
    if (mixed) atomicAdd(&fingerprint, mixed);
    if (!__syncthreads_and(ok)) return false;
    for (u32 entry = threadIdx.x; entry < entries; entry += THREADS) {
      first[entry] = next[entry] = NONE;
      for (u32 other = entries; expert[entry] != NONE && other-- > 0;) {
        if (expert[other] != expert[entry]) continue;
        first[entry] = other;
        if (other > entry) next[entry] = other;
      }
    }
    __syncthreads();
    if (warp() == 0) list_jobs(link.window, args, entries);
    __syncthreads();
    return true;
  }

  INLINE Route owner(u32 entry) const { return {route[entry]}; }

  // Where the entry's piece lies between the halves.
  INLINE u8* staged(const Link& link, const CopiesArgs& args, u32 entry) const {
    u32 sender = args.sums ? entry / args.spare_slots : owner(entry).rank();
    u32 place = args.sums       ? entry % args.spare_slots
                : args.by_entry ? first[entry]
                                : owner(entry).local_expert();
    return link.part<u8>(sender, link.window.shared.outbox + place * args.piece_bytes);
  }

  // Its row in this half's tensor.
  INLINE u32 row(const CopiesArgs& args, u32 entry) const {
    return is_owners_half(args) ? owner(entry).local_expert() : entry % args.spare_slots;
  }

 private:
  INLINE static bool is_owners_half(const CopiesArgs& args) {
    return (args.moves == Moves::Send) != bool(args.sums);
  }

  INLINE void list_jobs(const Window& window, const CopiesArgs& args, u32 entries) {
    u32 count = 0;
    for (u32 start = 0; start < entries; start += 32) {
      u32 entry = start + lane();
      bool is_job =
          entry < entries && expert[entry] != NONE &&
          (is_owners_half(args) ? first[entry] == entry && owner(entry).rank() == window.rank
                                : entry / args.spare_slots == window.rank);
      u32 found = lanes_with(is_job);
      if (is_job) jobs[count + __popc(found & lanes_below(lane()))] = entry;
      count += __popc(found);
    }
    if (lane() == 0) job_count = count;
  }
};

// The warps take spans of all jobs in turn, so that no link waits for another.
template <class Work>
INLINE void for_each_span(const CopyTable& table, const CopiesArgs& args, Work work) {
  constexpr u32 SPAN = PlainCopier::VECTORS * WARP_BYTES;
  u64 tickets = (args.piece_bytes + SPAN - 1) / SPAN * table.job_count;
  for (u64 ticket = warp() * gridDim.x + blockIdx.x; ticket < tickets;
       ticket += WARPS * gridDim.x) {
    u64 at = ticket / table.job_count * SPAN;
    work(table.jobs[ticket % table.job_count], at, u32(min(u64(SPAN), args.piece_bytes - at)));
  }
}

INLINE void copy_span(const u8* from, u8* to, u32 bytes) {
  PlainCopier().copy(lane() == 0 ? Move{from, to, 0} : Move{}, bytes, Once::READ);
}

// Adds a span of each of an expert's copies to `out`, from its first `entry` on.
template <u32 TYPE>
INLINE void add_span(const Link& link, const CopiesArgs& args, const CopyTable& table, u32 entry,
                     u64 start, u32 bytes, u8* out) {
  constexpr u32 VECTORS = 2;
  for (u32 at = lane() * 16; at < bytes; at += VECTORS * WARP_BYTES) {
    auto load = [&](const u8* span, u32 i) {
      return load_vector_if(at + i * WARP_BYTES < bytes, span + at + i * WARP_BYTES);
    };
    Values<TYPE> totals[VECTORS];
#pragma unroll
    for (u32 i = 0; i < VECTORS; ++i) totals[i] = Values<TYPE>::widen(load(out, i));
    for (u32 term = entry; term != CopyTable::NONE; term = table.next[term]) {
      const u8* from = table.staged(link, args, term) + start;
#pragma unroll
      for (u32 i = 0; i < VECTORS; ++i) totals[i].add(1.0f, load(from, i));
    }
#pragma unroll
    for (u32 i = 0; i < VECTORS; ++i) {
      if (at + i * WARP_BYTES < bytes) store_vector(out + at + i * WARP_BYTES, totals[i].round());
    }
  }
}

// Ranks whose tables differ have different headers.
INLINE Header header_with(const Link& link, const Call& call, const CopyTable& table) {
  Header header = link.own_header(call);
  header.shape ^= table.fingerprint;
  return header;
}

INLINE void send_pieces(const Link& link, const CopiesArgs& args, const CopyTable& table) {
  const Window& window = link.window;
  // The watchdogs of several nodes blame the rank that is furthest behind.
  if (window.nodes > 1 && blockIdx.x == 0 && threadIdx.x == 0) {
    store_relaxed(&window.status->landed, link.epoch());
    fence_system();
    store_relaxed(&window.status->begun, link.epoch());
  }
  if (!link.begin_send(args.call, false)) return;
  if (blockIdx.x == 0 && threadIdx.x < window.node_ranks)
    link.write_header(neighbour(window, threadIdx.x), window.rank,
                      header_with(link, args.call, table));
  for_each_span(table, args, [&](u32 entry, u64 at, u32 bytes) {
    const u8* from = args.rows + table.row(args, entry) * args.row_bytes + at;
    copy_span(from, table.staged(link, args, entry) + at, bytes);
  });
  if (ends_send(link.state(), gridDim.x))
    link.tell_all(window.shared.counted, link.epoch(), link.first_neighbours());
}

INLINE bool await_pieces(const Link& link, const Call& call, const CopyTable& table) {
  u32 peer = threadIdx.x;
  if (peer >= link.window.ranks || !link.is_neighbour(peer)) return true;
  Header ours = header_with(link, call, table), theirs;
  if (!healthy(link.window) || !link.read_header(peer, theirs, [] {})) return false;
  if (!agree(ours, theirs)) return disagree(link.window, peer, ours, theirs);
  return link.wait_for(link.own<u64>(link.window.shared.counted) + peer, link.epoch(), peer);
}

KERNEL move_copies(ARGS CopiesArgs args) {
  __shared__ CopyTable table;
  Link link(args.call.window, false);
  if (!table.read(link, args)) return;
  if (args.moves == Moves::Send) return send_pieces(link, args, table);
  bool ok = __syncthreads_and(await_pieces(link, args.call, table));
  if (ok) {
    for_each_span(table, args, [&](u32 entry, u64 at, u32 bytes) {
      u8* out = args.out_rows + table.row(args, entry) * args.row_bytes + at;
      if (!args.sums) return copy_span(table.staged(link, args, entry) + at, out, bytes);
      if (args.row_type == TYPE_BF16)
        return add_span<TYPE_BF16>(link, args, table, entry, at, bytes, out);
      if (args.row_type == TYPE_F16)
        return add_span<TYPE_F16>(link, args, table, entry, at, bytes, out);
      add_span<TYPE_F32>(link, args, table, entry, at, bytes, out);
    });
  }
  link.end_receive(args.call, ok, [](bool) {});
}
