//! A node's own steps in a call that passes through the relays' pools. Round `r` has the same chunks
//! of every rank, so the rings and their credits serve relayed ranks as they do the node's own.

use std::sync::atomic::Ordering::Release;

use super::gather::{end_gather, gather_chunk};
use super::give_back::give_chunk;
use super::link::{Link, Outcome};
use super::publish::publish_chunk;
use super::reduce::reduce_tokens;
use super::ring::chunk_tokens;
use super::slots::planned_chunks;
use crate::backend::SendHalf;
use crate::model::abi::*;

/// # Safety
/// As for [`super::run`].
pub unsafe fn run(link: &Link, rows: SendHalf, relay: &RelayParts) -> Outcome {
    let mut chunks = relay
        .rounds
        .chunks_of(relay.round, link.window.all_chunks());
    // SAFETY: the caller's promise.
    unsafe {
        match (relay.step, rows) {
            (RoundStep::Begin, _) => return begin(link, rows.call()),
            (RoundStep::Send, _) => chunks.try_for_each(|chunk| send(link, rows, chunk))?,
            (RoundStep::Receive, _) => {
                chunks.try_for_each(|chunk| receive(link, rows, relay, chunk))?
            }
            (RoundStep::End, SendHalf::Dispatch(dispatch)) => end_gather(link, dispatch),
            (RoundStep::End, SendHalf::Combine(_)) => link.end_receive(rows.call()),
        }
    }
    Ok(())
}

fn begin(link: &Link, call: &Call) -> Outcome {
    // The routing has landed, and the caller may have paused since. Now the network is needed again.
    link.status().streamed.store(link.epoch, Release);
    link.status().landed.store(link.epoch - 1, Release);
    // A new plan's count has begun the send.
    if !call.is_fresh() {
        link.begin_send(call)?;
    }
    link.begin_receive(call)?;
    link.check_capacity(call)
}

unsafe fn send(link: &Link, rows: SendHalf, chunk: usize) -> Outcome {
    // Even with nothing of its own to send, a relay is about to write this chunk of its areas.
    (link.neighbours()).try_for_each(|reader| link.wait_for_credit(reader, chunk))?;
    let is_own = !chunk_tokens(chunk, rows.call().header.tokens).is_empty();
    // SAFETY: the caller's promise.
    unsafe {
        let has_arrivals = planned_chunks(&rows.call().plan).contains(&chunk);
        match rows {
            SendHalf::Dispatch(dispatch) if is_own => publish_chunk(link, dispatch, chunk),
            SendHalf::Combine(combine) if has_arrivals => give_chunk(link, combine, chunk),
            _ => Ok(()),
        }
    }
}

unsafe fn receive(link: &Link, rows: SendHalf, relay: &RelayParts, chunk: usize) -> Outcome {
    let own = chunk_tokens(chunk, rows.call().header.tokens);
    // SAFETY: the caller's promise.
    unsafe {
        let has_arrivals = planned_chunks(&rows.call().plan).contains(&chunk);
        match rows {
            SendHalf::Dispatch(dispatch) if has_arrivals => gather_chunk(link, dispatch, chunk)?,
            SendHalf::Dispatch(_) => {}
            SendHalf::Combine(combine) => reduce_tokens(link, combine, relay, own)?,
        }
    }
    link.give_credit(chunk, usize::MAX);
    Ok(())
}
