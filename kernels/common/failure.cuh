// Deadlines and failures. These are the rare paths, kept out of line so that the kernels stay
// short.
#pragma once

#include "common/header.cuh"

template <class T>
INLINE T* own_part(const Window& window, u64 offset) {
  return reinterpret_cast<T*>(window.own + offset);
}

// Whether no rank has failed. If one has, the host is told.
INLINE bool healthy(const Window& window) {
  u64 failure = load_relaxed(own_part<u64>(window, window.shared.failure));
  if (failure == 0) return true;
  if (lane() == lowest(__activemask())) store_relaxed(&window.status->failure, failure);
  return false;
}

// The window of this node's `index`th rank.
INLINE u8* neighbour(const Window& window, u32 index) { return window.local.neighbours[index]; }

INLINE bool masks(const Window& window) { return window.dead_ranks == DeadRanks::Mask; }

INLINE u64 failure_word(const Window& window, u32 cause, u32 step, u32 culprit, u32 detail) {
  return u64(detail) << 32 | cause | (step | window.backward) << 4 | window.rank << 8 |
         culprit << 20;
}

// Not every link has atomics. If two reports cross, either will do.
INLINE void report(const Window& window, u8* base, u64 failure) {
  u64* word = reinterpret_cast<u64*>(base + window.shared.failure);
  if (load_relaxed(word) == 0) store_relaxed(word, failure);
}

// Tells the host and the node of a failure, unless there has been one before. It gives false.
__device__ __noinline__ bool spread(const Window& window, u64 failure) {
  if (atomicCAS(own_part<u64>(window, window.shared.failure), 0, failure) == 0) {
#pragma unroll 1
    for (u32 i = 0; i < window.node_ranks; ++i) report(window, neighbour(window, i), failure);
  }
  return healthy(window);
}

INLINE bool fail(const Window& window, u32 cause, u32 step, u32 culprit, u32 detail) {
  return spread(window, failure_word(window, cause, step, culprit, detail));
}

// As healthy(), but also asks the host, whose watchdog hears of failures on other nodes.
INLINE bool healthy_everywhere(const Window& window) {
  u64 failure = load_acquire(&window.status->failure);
  return failure == 0 ? healthy(window) : spread(window, failure);
}

// From now on nobody waits for `victim`. It hears first, so that it can harm nobody if it wakes up.
INLINE void mask(const Window& window, u32 victim) {
  report(window, neighbour(window, victim), failure_word(window, FAILED_MASKED, 0, victim, 0));
  fence_system();
#pragma unroll 1
  for (u32 i = 0; i < window.node_ranks; ++i) {
    u64* masked = reinterpret_cast<u64*>(neighbour(window, i) + window.shared.masked);
    store_relaxed(masked + victim, 1);
    store_relaxed(masked + window.ranks, victim + 1);
  }
  store_relaxed(window.notices + window.ranks + victim, (window.local.state->epoch + 1) << 4);
}

// Fails a call to which `peer` has brought another header. It gives false.
INLINE bool disagree(const Window& window, u32 peer, const Header& ours, const Header& theirs) {
  bool refused = ours.refusals != theirs.refusals;
  return fail(window, refused ? FAILED_REFUSED : FAILED_MISMATCH, 0,
              is_more(ours.refusals, theirs.refusals) ? window.rank : peer, mismatch(ours, theirs));
}

enum class Owed { FLAG, HEADER };

INLINE bool has_arrived(Owed owed, u64 word, u64 wanted) {
  return owed == Owed::HEADER ? word >> 32 == wanted : word >= wanted;
}

// Ends a wait for `peer` that has lasted too long, or is in vain. True if the call can go on.
INLINE bool give_up(const Window& window, u32 cause, u32 step, u32 peer) {
  // Between nodes the watchdog masks.
  if (masks(window) && window.nodes == 1 && cause != FAILED_REFUSED && peer != window.rank &&
      healthy(window)) {
    mask(window, peer);
    return true;
  }
  // A relay that was kept waiting would have said so by now.
  u32 holder = window.local.locations[peer].holder;
  return fail(window, cause, step, holder == window.rank ? peer : holder,
              window.timeout_ns / 1000000);
}

// What a wait needs only once it lasts. It is volatile so that it stays out of registers: any that
// poll() uses are lost to every kernel that may call it.
struct WaitState {
  volatile u64 epoch, start, deadline;
  volatile u32 peer, step, cause, last_masked, is_extended;
};

enum class WaitResult { PENDING, GO_ON, FAILED };

__device__ __noinline__ WaitResult check_wait(const Window& window, WaitState& wait,
                                              bool asks_host) {
  const u64* masked = own_part<u64>(window, window.shared.masked);
  if (masks(window) && load_relaxed(masked + wait.peer)) return WaitResult::GO_ON;
  // A peer sends before it leaves, so the word got more looks after the cause was found.
  if (wait.cause)
    return give_up(window, wait.cause, wait.step, wait.peer) ? WaitResult::GO_ON
                                                             : WaitResult::FAILED;
  if (!(asks_host ? healthy_everywhere(window) : healthy(window))) return WaitResult::FAILED;
  if (asks_host && nanoseconds() - wait.start > LONG_WAIT_NS)
    store_relaxed(window.notices + wait.peer, wait.epoch << 4 | wait.step | window.backward);
  // The peer may have been waiting for the rank that has just been masked.
  if (u32 last = load_relaxed(masked + window.ranks); last != wait.last_masked) {
    wait.last_masked = last;
    wait.deadline = nanoseconds() + window.timeout_ns;
  }
  // Where rows stream, one dead rank stalls all. Each says when it has waited for half of its
  // timeout, and so gets as much again. The first report is then of the rank that said nothing.
  u64 now = nanoseconds();
  const u64* waiting = own_part<u64>(window, window.shared.waiting);
  if (now - wait.start > window.timeout_ns / 2 &&
      load_relaxed(waiting + window.rank) != wait.epoch) {
#pragma unroll 1
    for (u32 i = 0; i < window.node_ranks; ++i) {
      u64* theirs = reinterpret_cast<u64*>(neighbour(window, i) + window.shared.waiting);
      store_relaxed(theirs + window.rank, wait.epoch);
    }
  }
  if (i64(now - wait.deadline) > 0 && !masks(window) && !wait.is_extended &&
      load_relaxed(waiting + wait.peer) == wait.epoch) {
    wait.is_extended = true;
    wait.deadline = now + window.timeout_ns / 2;
  }
  // A peer that has not begun this call could itself be waiting for the rank that is really late.
  // It gets a little longer, so that its report comes first.
  u64 header = load_relaxed(own_part<u64>(window, header_offset(window, wait.epoch, wait.peer)));
  bool has_begun = has_arrived(Owed::HEADER, header, header_tag(wait.epoch));
  if (i64(now - wait.deadline) > i64(has_begun ? 0 : window.timeout_ns / 16))
    wait.cause = FAILED_LATE;
  u64 withdrawal = load_acquire(own_part<u64>(window, window.shared.withdrawals) + wait.peer);
  if (withdrawal == LEFT) wait.cause = FAILED_LEFT;
  // A peer that has gone on to refuse the next call has sent all that it will of this.
  u32 refusals = window.local.state->refusals;
  if (refuses(withdrawal, wait.epoch, refusals) ||
      (wait.peer != window.rank && refuses(withdrawal, wait.epoch + 1, refusals)))
    wait.cause = FAILED_REFUSED;
  return WaitResult::PENDING;
}

// Polls `word` until it has arrived or `peer` is masked, which give true, or the call has failed.
__device__ __noinline__ bool poll(const Window& window, u64 epoch, const u64* word, u64 wanted,
                                  Owed owed, u32 peer, u32 step) {
  u64 start = nanoseconds();
  WaitState wait = {epoch, start, start + window.timeout_ns, peer, step, 0, 0, 0};
  // A masked peer is not waited for at all.
  u32 polls = masks(window) ? 0 : 1;
  for (; !has_arrived(owed, load_acquire(word), wanted); ++polls) {
    if (polls % 32 != 0) continue;
    WaitResult result = check_wait(window, wait, polls % 1024 == 992);
    if (result != WaitResult::PENDING) return result == WaitResult::GO_ON;
  }
  atomicMax(window.local.waited + wait.peer, nanoseconds() - wait.start);
  return true;
}
