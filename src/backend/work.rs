//! The steps that a back end runs.

use std::ffi::c_void;

use crate::model::abi::*;

/// One unit of work for a back end.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    Count(&'a DispatchArgs),
    /// Turns the summaries of direct ranks into what place reads.
    Unpack(&'a DispatchArgs),
    Place(&'a DispatchArgs),
    CountAndPlace(&'a DispatchArgs),
    /// Publishes, gathers, or does both.
    Move(&'a DispatchArgs),
    GiveBack(&'a CombineArgs),
    /// Gives back and reduces.
    WholeCombine(&'a CombineArgs),
    Reduce(&'a ReduceArgs),
    /// Waits for the lent region's last readers, withdraws, or masks.
    Control(&'a ControlArgs),
    /// Waits for all that a receive half needs, and settles which ranks it goes without.
    SettleAbsent(&'a Call),
    /// Zeroes the rows that a redispatch expected from those ranks.
    ZeroAbsent(&'a DispatchArgs),
    Balance(&'a BalanceArgs),
    /// One half of a round of a fetch or a sum.
    Copies(&'a CopiesArgs),
    Relay(RelayStep, &'a RelayArgs),
    /// A node's own part of a call that passes through the relays' pools.
    Round(SendHalf<'a>, &'a RelayParts),
}

impl<'a> Work<'a> {
    /// The address of the arguments, their window, and the call that this is a step of.
    pub fn parts(self) -> (*const c_void, &'a Window, Option<&'a Call>) {
        fn address<T>(args: &T) -> *const c_void {
            std::ptr::from_ref(args).cast()
        }
        let (args, call) = match self {
            Self::Count(args)
            | Self::Unpack(args)
            | Self::Place(args)
            | Self::CountAndPlace(args)
            | Self::Move(args)
            | Self::ZeroAbsent(args) => (address(args), &args.call),
            Self::GiveBack(args) | Self::WholeCombine(args) => (address(args), &args.call),
            Self::Reduce(args) => (address(args), &args.combine.call),
            Self::Relay(_, args) => (address(args), &args.call),
            // A kernel takes both, which its launch puts together.
            Self::Round(rows, _) => (std::ptr::null(), rows.call()),
            Self::Balance(args) => (address(args), &args.call),
            Self::Copies(args) => (address(args), &args.call),
            Self::SettleAbsent(call) => (address(call), call),
            Self::Control(args) => return (address(args), &args.window, None),
        };
        (args, &call.window, Some(call))
    }
}

/// The arguments of a call that sends rows.
#[derive(Clone, Copy)]
pub enum SendHalf<'a> {
    Dispatch(&'a DispatchArgs),
    Combine(&'a CombineArgs),
}

impl<'a> SendHalf<'a> {
    pub fn call(self) -> &'a Call {
        match self {
            Self::Dispatch(args) => &args.call,
            Self::Combine(args) => &args.call,
        }
    }
}

/// What a call does between nodes, around its transfers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RelayStep {
    /// Says that the call has begun.
    Open,
    /// Lists what goes into each message, and writes the routing messages.
    Sort,
    /// Copies one round of the outbox into the row messages.
    Pack,
    /// Makes one round of the relayed ranks' returns from their buffers.
    Collect,
    /// A GPU asks libfabric's thread for a swap, and waits for it.
    Post,
    /// Puts what has just come where the node reads it, and says so.
    Land,
}
