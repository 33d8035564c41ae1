//! The CPU back end: the kernels' protocol on the calling thread, one file a step.

mod balance;
mod cast;
mod copies;
mod copy_plan;
mod count;
mod count_local;
mod doorbell;
mod gather;
mod give_back;
mod gradients;
mod link;
mod mask;
mod mover;
mod packets;
mod place;
mod publish;
mod reduce;
mod relay;
mod relay_move;
mod relay_sort;
mod ring;
mod round;
mod routing;
mod scales;
mod signals;
mod slots;
mod sum;
mod wait;
mod whole_combine;

use std::sync::atomic::Ordering::Release;

use super::{RelayStep, Work};
use crate::model::abi::ControlStep;
use crate::system::sync::{slice, slice_mut};
pub use count_local::count_local;
pub use doorbell::Doorbell;
use link::Link;

/// Runs a step to its end. A failure is left in the window's status.
///
/// # Safety
/// Every address in `work` must be valid for the sizes there, and the steps must come in the order
/// of the protocol. The steps' own `unsafe` functions ask for the same.
pub unsafe fn run(doorbells: &[Doorbell], work: Work) {
    // SAFETY: the caller's promise.
    unsafe {
        let link = Link::new(doorbells, work);
        let _ = link.check().and_then(|()| match work {
            Work::Count(args) => count::count(&link, args),
            Work::Unpack(_) => unreachable!("no rank on the CPU is direct"),
            Work::Place(args) => place::place(&link, args),
            Work::CountAndPlace(_) => unreachable!("the CPU runs one step at a time"),
            Work::Move(args) => mover::move_rows(&link, args),
            Work::WholeCombine(args) => whole_combine::whole_combine(&link, args),
            Work::GiveBack(args) => give_back::give_back(&link, args),
            Work::Reduce(args) => reduce::reduce(&link, &args.combine, &args.relay),
            Work::Control(args) => match args.step {
                ControlStep::Borrow => link.wait_for_readers(),
                ControlStep::Withdraw => link.withdraw(args),
                ControlStep::Mask => mask::mask_or_read(&link, args),
            },
            Work::SettleAbsent(call) => mask::settle_absent(&link, call),
            Work::ZeroAbsent(args) => mask::zero_absent(&link, args),
            Work::Balance(args) => balance::run(&link, args),
            Work::Copies(args) => copies::run(&link, args),
            Work::Relay(RelayStep::Open, args) => relay_sort::open(&link, args),
            Work::Relay(RelayStep::Sort, args) => relay_sort::sort(&link, args),
            Work::Round(rows, relay) => round::run(&link, rows, relay),
            Work::Relay(RelayStep::Post, _) => {
                unreachable!("the CPU asks libfabric's thread itself")
            }
            Work::Relay(RelayStep::Pack, args) => relay_move::pack(&link, args),
            Work::Relay(RelayStep::Collect, args) => relay_move::collect(&link, args),
            Work::Relay(RelayStep::Land, args) => relay_move::land(&link, args),
        });
        if let Work::Relay(RelayStep::Land, args) = work
            && args.is_last != 0
        {
            link.status().landed.store(link.epoch, Release);
        }
    }
}
