// A block numbers a rank's rows within each expert. A word has a bit for each token of a chunk that
// names an expert, so a repeated id counts once and no race decides a number.
#pragma once

#include "dispatch/routing.cuh"

class Ordinals {
  const Link& link;
  const BalanceArgs& args;

 public:
  // By expert, those of the tokens so far. It is the start of shared memory.
  u32* const rows = reinterpret_cast<u32*>(dynamic_shared);

  // Counts the tokens before `end`, with all of shared memory.
  INLINE Ordinals(const Link& link, const BalanceArgs& args, u32 end) : link(link), args(args) {
    for (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS) rows[expert] = 0;
    advance(0, end, BALANCE_BYTES, [](u32, u32) {});
  }

  // Goes on from there, within so many `bytes`. It writes the id that `choose` gives for an expert
  // and the number of its earlier rows.
  template <class Choose>
  INLINE void replace_ids(u32 first, u32 end, u32 bytes, Choose choose) const {
    u32 top_k = args.call.plan.top_k;
    advance(first, end, bytes, [&](u32 first, u32 end) {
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
  // By chunk and expert.
  INLINE u32* marks() const { return rows + args.experts; }

  // `token` counts from the first that is marked.
  INLINE u32 ordinal(u32 expert, u32 token) const {
    u32 before = rows[expert], *word = marks() + expert;
    for (u32 chunk = 0; chunk < token / CHUNK; ++chunk, word += args.experts)
      before += __popc(*word);
    return before + __popc(*word & lanes_below(token % CHUNK));
  }

  // `visit` is given each run of tokens while it is marked.
  template <class Visit>
  INLINE void advance(u32 first, u32 last, u32 bytes, Visit visit) const {
    u32 run = (bytes / 4 / args.experts - 1) * CHUNK;
    for (__syncthreads(); first < last; first += run) {
      u32 end = min(first + run, last), words = div_ceil(end - first, CHUNK) * args.experts;
      for (u32 i = threadIdx.x; i < words; i += THREADS) marks()[i] = 0;
      __syncthreads();
      mark(first, end);
      __syncthreads();
      visit(first, end);
      for (u32 i = threadIdx.x; i < words; i += THREADS) {
        if (u32 tokens = marks()[i]) atomicAdd(rows + i % args.experts, u32(__popc(tokens)));
      }
      __syncthreads();
    }
  }

  INLINE void mark(u32 first, u32 end) const {
    constexpr u32 AT_ONCE = 8;
    u32 top_k = args.call.plan.top_k, entries = (end - first) * top_k;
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
