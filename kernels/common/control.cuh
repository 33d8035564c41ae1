// The steps that move no rows.
#pragma once

#include "common/signal.cuh"

// Tells the peers not to wait for this rank: in a call, or ever again.
INLINE void withdraw(const Link& link, const ControlArgs& args) {
  if (args.kind == WITHDRAW_SKIP_GATHER) return link.end_receive(Call{}, true, [](bool) {});
  if (warp() != 0 ||
      lanes_with(link.own<u64>(args.window.shared.withdrawals)[args.window.rank] == LEFT))
    return;
  u32 refusals = from_lane(link.state().refusals, 0) + args.refusals;
  if (args.kind == WITHDRAW_REFUSE && lane() == 0) link.state().refusals = refusals;
  // A peer that sees this must also see all that this rank has sent.
  fence_system();
  u64 epoch = link.epoch() + (args.kind == WITHDRAW_REFUSE_NEXT);
  u64 withdrawal = args.kind == WITHDRAW_LEAVE ? LEFT : withdrawal_word(epoch, refusals);
  link.tell_all(args.window.shared.withdrawals, withdrawal, link.first_neighbours());
  if (lane() == 0) store_relaxed(&args.window.status->withdrawal, withdrawal);
}

INLINE void mask_or_read(const Link& link, const ControlArgs& args) {
  const Window& window = args.window;
  if (!args.out) {
    if (threadIdx.x == 0 && healthy(window)) mask(window, args.rank);
  } else if (threadIdx.x < window.ranks) {
    const u64* masked =
        window.nodes == 1 ? link.own<u64>(window.shared.masked) : window.notices + window.ranks;
    args.out[threadIdx.x] = load_relaxed(masked + threadIdx.x) != 0;
  }
}

KERNEL control(ARGS ControlArgs args) {
  Link link(args.window, args.step == ControlStep::Borrow);
  if (args.step == ControlStep::Withdraw) return withdraw(link, args);
  if (args.step == ControlStep::Mask) return mask_or_read(link, args);
  // This holds the stream until the lent region's last readers are done.
  link.wait_for_readers([] { return true; }, [] {});
}
