// Finds who is the last to finish some work, and so may flag it.
#pragma once

#include "common/ptx.cuh"

// Counts the warp in. True for the one that brings the count to `all`: with a fence_system(), the
// writes of every warp counted then precede its next ones, for any observer.
INLINE bool is_last_warp(u32* count, u32 all) {
  __syncwarp();
  if (!lanes_with(lane() == 0 && arrive_in_block(count) == all - 1)) return false;
  __syncwarp();
  return true;
}

// The same among the warps of a kernel, with that fence. The count returns to zero.
INLINE bool is_last_in_grid(u32* count, u32 all) {
  __syncwarp();
  if (!lanes_with(lane() == 0 && arrive_in_grid(count, all - 1) == all - 1)) return false;
  __syncwarp();
  fence_system();
  return true;
}

// Every thread ends a step here. True for the last block, after a fence.
INLINE bool is_last_block(u32* count) {
  __syncthreads();
  return __syncthreads_or(warp() == 0 && is_last_in_grid(count, gridDim.x));
}

// Every thread of a block ends one of a send's `parts` here. True for one warp, after the last.
INLINE bool ends_send(State& state, u32 parts) {
  __syncthreads();
  return warp() == 0 && is_last_in_grid(&state.parts_sent, parts);
}
