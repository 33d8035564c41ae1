// A block numbers a rank's rows within each expert. A word has a bit for each token of a chunk that
// names an expert, so a repeated id counts once and no race decides a number.
#pragma once

#include "dispatch/routing.cuh"

// The tokens are cut into ranges in the same way whatever the SMs, so that one half of a call finds
// the other's tallies. The counts' own dispatch between nodes has one chunk, and so leaves none.
struct Ranges {
  u32 tokens, count, each;

  INLINE explicit Ranges(const Call& call)
      : tokens(call.header.tokens),
        count(max(min(div_ceil(tokens, CHUNK), BALANCE_RANGES), 1u)),
        each(div_ceil(div_ceil(tokens, CHUNK), count) * CHUNK) {}

  INLINE u32 start(u32 range) const { return min(range * each, tokens); }
};

static_assert(BALANCE_RANGES <= COUNT_RANGES && BALANCE_RANGES * BALANCED_SLOTS <= TALLY_WORDS);

class Ordinals {
  const Link& link;
  const BalanceArgs& args;

 public:
  // By expert, those of the tokens so far. It is the start of shared memory.
  u32* const rows = reinterpret_cast<u32*>(dynamic_shared);

  INLINE Ordinals(const Link& link, const BalanceArgs& args) : link(link), args(args) {}

  // Starts from the tallies of so many ranges.
  INLINE void start_after(u32 ranges) const {
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS) {
      u32 sum = 0;
#pragma unroll
      for (u32 range = 0; range < BALANCE_RANGES; ++range)
        sum += range < ranges ? tally(range)[expert] : 0;
      rows[expert] = sum;
    }
  }

  INLINE void save_tally(u32 range) const {
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS)
      tally(range)[expert] = rows[expert];
  }

  // Adds these tokens, with all of shared memory.
  INLINE void count(u32 first, u32 end) const {
    advance(first, end, BALANCE_BYTES, [](u32, u32) {});
  }

  // The same within so many `bytes`. It writes the id that `choose` gives for an expert and the
  // number of its earlier rows.
  template <class Choose>
  INLINE void replace_ids(u32 first, u32 end, u32 bytes, Choose choose) const {
    u32 top_k = args.call.plan.top_k;
    advance(first, end, bytes, [&](u32 first, u32 end) {
#pragma unroll 1
      for (u32 entry = first * top_k + threadIdx.x; entry < end * top_k; entry += THREADS) {
        i64 id = read_id(args, entry), chosen = -1;
        if (u64(id) < args.experts) {
          chosen = choose(u32(id), ordinal(id, entry / top_k - first));
        } else if (id != -1) {
          link.report_bad_id(entry / top_k, id);
        }
        if (args.copied_ids) args.copied_ids[entry] = id;
        if (args.out_id_type == TYPE_I64) {
          reinterpret_cast<i64*>(args.out_ids)[entry] = chosen;
        } else {
          reinterpret_cast<i32*>(args.out_ids)[entry] = chosen;
        }
      }
      __syncthreads();
    });
  }

 private:
  INLINE u32* tally(u32 range) const { return link.window.local.tallies + range * args.experts; }

  // By chunk and expert.
  INLINE u32* marks() const { return rows + args.experts; }

  // `token` counts from the first that is marked.
  INLINE u32 ordinal(u32 expert, u32 token) const {
    u32 before = rows[expert], *word = marks() + expert;
#pragma unroll 1
    for (u32 chunk = 0; chunk < token / CHUNK; ++chunk, word += args.experts)
      before += __popc(*word);
    return before + __popc(*word & lanes_below(token % CHUNK));
  }

  // `visit` is given each run of tokens while it is marked. An ordinal costs a look at each earlier
  // chunk of its run, so those are short.
  template <class Visit>
  INLINE void advance(u32 first, u32 last, u32 bytes, Visit visit) const {
    u32 run = min(bytes / 4 / args.experts - 1, 32u) * CHUNK;
#pragma unroll 1
    for (; first < last; first += run) {
      u32 end = min(first + run, last), words = div_ceil(end - first, CHUNK) * args.experts;
#pragma unroll 1
      for (u32 i = threadIdx.x; i < words; i += THREADS) marks()[i] = 0;
      __syncthreads();
      mark(first, end);
      __syncthreads();
      visit(first, end);
#pragma unroll 1
      for (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS) {
        u32 sum = rows[expert];
#pragma unroll 1
        for (u32 i = expert; i < words; i += args.experts) sum += __popc(marks()[i]);
        rows[expert] = sum;
      }
      __syncthreads();
    }
  }

  INLINE void mark(u32 first, u32 end) const {
    constexpr u32 AT_ONCE = 2;
    u32 top_k = args.call.plan.top_k, entries = (end - first) * top_k;
#pragma unroll 1
    for (u32 start = threadIdx.x; start < entries; start += AT_ONCE * THREADS) {
      u64 ids[AT_ONCE];
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i)
        ids[i] = read_id(args, first * top_k + min(start + i * THREADS, entries - 1));
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) {
        u32 entry = start + i * THREADS, token = entry / top_k;
        if (entry < entries && ids[i] < args.experts)
          atomicOr(marks() + token / CHUNK * args.experts + u32(ids[i]), 1u << token % CHUNK);
      }
    }
  }
};
