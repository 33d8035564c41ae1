// The flags and credits of rows. A fence_system() must come between a row's writes and its flag.
#pragma once

#include "common/arrive.cuh"
#include "common/signal.cuh"

// Whether a rank with so many tokens flags each.
INLINE bool is_direct(const Window& window, u32 tokens) { return tokens < window.direct_below; }

// What a flag holds once it is set. Only rings have a second lap.
INLINE u64 stamp(const Link& link, u32 lap = 0) { return link.epoch() << LAP_BITS | lap; }

// These are flags in the window or the area at `base`.
INLINE u64* published_flag(const Window& window, u8* base, u32 home, u32 place) {
  return reinterpret_cast<u64*>(base + window.shared.published) + home * window.published_stride +
         place;
}

INLINE u64* returned_flag(const Window& window, u8* base, u32 giver, u32 place) {
  return reinterpret_cast<u64*>(base + window.shared.returned) + place * window.ranks + giver;
}

// The flags that a rank with so many tokens sets in a dispatch, unless they stream.
INLINE u32 published_flags(const Window& window, u32 tokens) {
  return is_direct(window, tokens) ? tokens : div_ceil(tokens, CHUNK);
}

INLINE bool wait_for_published(const Link& link, u32 home, u32 place, u32 lap = 0) {
  const Window& window = link.window;
  return link.wait_for(published_flag(window, window.own, home, place), stamp(link, lap), home);
}

INLINE bool wait_for_returned(const Link& link, u32 giver, u32 place, u32 lap = 0) {
  const Window& window = link.window;
  return link.wait_for(returned_flag(window, window.own, giver, place), stamp(link, lap), giver);
}

// A wait that lasts this long is no longer part of a call's ordinary flow.
constexpr u32 PATIENCE_NS = 100000;

// Gives a flag that is due soon the time to come. Unlike a wait it acquires nothing, which would
// empty L1 again and again under the warps that have work.
INLINE bool linger(const u64* flag, u64 wanted, u32 patience = PATIENCE_NS) {
  u32 start = nanoseconds();
  while (load_relaxed(flag) < wanted) {
    if (u32(nanoseconds()) - start >= patience) return false;
  }
  return true;
}

INLINE u32 ring_chunks(const Window& window) { return div_ceil(window.ring_tokens, CHUNK); }

// Whether one of so many `chunks` is to take the place of this one.
INLINE bool needs_credit(const Window& window, u32 chunk, u32 chunks) {
  return chunk + ring_chunks(window) < chunks;
}

// Where a chunk lies in a ring.
struct RingChunk {
  u32 lap, place;

  RingChunk() = default;
  INLINE RingChunk(const Window& window, u32 chunk)
      : lap(chunk / ring_chunks(window)), place(chunk - lap * ring_chunks(window)) {}

  // Waits until `reader` has passed the chunk whose place this one takes.
  INLINE bool wait_for_credit(const Link& link, u32 reader) const {
    const u64* credit = link.own<u64>(credits(link.window)) + reader;
    if (lap == 0 || load_acquire(credit) >= stamp(link, lap - 1)) return true;
    linger(credit, stamp(link, lap - 1));
    return link.wait_for(credit, stamp(link, lap - 1), reader, link.receive_step());
  }

  // A warp has finished one of the chunk's `parts`. The last tells the node that this rank has
  // passed it. No part may end before this rank has passed the lap before.
  INLINE void pass(const Link& link, u32 parts) const {
    if (is_last_in_grid(link.window.local.passed + place, parts)) give_credit(link);
  }

  INLINE void give_credit(const Link& link) const {
    link.tell_all(credits(link.window), stamp(link, lap), link.first_neighbours());
  }

 private:
  INLINE u64 credits(const Window& window) const {
    return window.shared.credits + 8 * u64(place * window.ranks);
  }
};
