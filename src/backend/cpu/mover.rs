//! The mover: publishes, gathers, or does both.
//!
//! Doing both, all ranks keep one order: publish chunk `c + lead`, and then gather chunk `c`. As the
//! lead is less than the ring, whatever a rank waits for comes earlier in that order.

use super::gather::{end_gather, gather_chunk};
use super::link::{Link, Outcome};
use super::publish::publish_chunk;
use super::slots::planned_chunks;
use crate::model::abi::*;

/// # Safety
/// As for [`super::run`].
pub unsafe fn move_rows(link: &Link, args: &DispatchArgs) -> Outcome {
    let (call, sends) = (&args.call, args.moves != Moves::Receive);
    // A new plan's count has begun the send.
    if sends && !call.is_fresh() {
        link.begin_send(call)?;
    }
    let mut unsent = 0..(call.header.tokens.div_ceil(CHUNK) * u32::from(sends)) as usize;
    // SAFETY: the caller's promise.
    unsafe {
        if args.moves == Moves::Send {
            return unsent.try_for_each(|chunk| publish_chunk(link, args, chunk));
        }
        link.begin_receive(call)?;
        link.check_capacity(call)?;
        let chunks = planned_chunks(&call.plan);
        for chunk in chunks.clone() {
            let due = if chunk == 0 {
                args.lead as usize + 1
            } else {
                1
            };
            (unsent.by_ref().take(due)).try_for_each(|chunk| publish_chunk(link, args, chunk))?;
            gather_chunk(link, args, chunk)?;
            link.give_credit(chunk, chunks.end);
        }
        end_gather(link, args);
    }
    Ok(())
}
