//! Give back and reduce, in the [mover](super::mover)'s order.

use super::give_back::give_chunk;
use super::link::{Link, Outcome};
use super::reduce::reduce_tokens;
use super::ring::chunk_tokens;
use super::slots::planned_chunks;
use crate::model::abi::*;

/// # Safety
/// As for [`super::run`].
pub unsafe fn whole_combine(link: &Link, args: &CombineArgs) -> Outcome {
    let (call, tokens) = (&args.call, args.call.header.tokens);
    link.begin_send(call)?;
    link.begin_receive(call)?;
    // SAFETY: the caller's promise.
    unsafe {
        let mut ungiven = planned_chunks(&call.plan);
        let (own_chunks, lead) = (
            tokens.div_ceil(CHUNK) as usize,
            (args.lead / CHUNK) as usize,
        );
        for chunk in ungiven.clone() {
            let due = if chunk == 0 { lead + 1 } else { 1 };
            (ungiven.by_ref().take(due)).try_for_each(|chunk| give_chunk(link, args, chunk))?;
            let own = chunk_tokens(chunk, tokens);
            reduce_tokens(link, args, &RelayParts::default(), own)?;
            link.give_credit(chunk, own_chunks);
        }
    }
    link.end_receive(call);
    Ok(())
}
