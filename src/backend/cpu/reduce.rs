//! Reduce: home sums what came back for each of its tokens.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::give_back::{return_buffer, returned_packets};
use super::link::{Link, Outcome, Stopped};
use super::relay::{RoundMessage, landing};
use super::slots::{Slot, own_slots};
use super::sum::sum_rows;
use super::{slice, slice_mut};
use crate::model::Route;
use crate::model::abi::*;
use crate::system::sync;

/// Where a slot's row and its gradient have come back to.
type Returned = (Ptr<u8>, Ptr<f32>);

/// # Safety
/// As for [`super::run`].
pub unsafe fn reduce(link: &Link, args: &CombineArgs, relay: &RelayParts) -> Outcome {
    let call = &args.call;
    link.begin_receive(call)?;
    // SAFETY: the caller's promise.
    unsafe { reduce_tokens(link, args, relay, 0..call.header.tokens as usize) }?;
    if link.window.nodes > 1 {
        // Ending the call frees the relayed ranks' return buffers too, which the side stream may
        // still be reading. SAFETY: the caller's promise.
        unsafe { wait_for_round(link, relay, ROUNDS - 1, link.rank) }?;
    }
    link.end_receive(call);
    Ok(())
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn reduce_tokens(
    link: &Link,
    args: &CombineArgs,
    relay: &RelayParts,
    tokens: Range<usize>,
) -> Outcome {
    let (call, plan) = (&args.call, &args.call.plan);
    let (top_k, row_bytes) = (plan.top_k as usize, call.row_bytes as usize);
    let every_row = args.exact != 0 && plan.grouped();
    let (mut sources, mut terms) = (Vec::new(), Vec::new());
    // By slot: the row and then the gradient that have come as packets.
    let packets = link.window.has_packets(call.header.tokens);
    let mut unpacked = vec![vec![0u32; row_bytes / 4 + 1]; top_k * usize::from(packets)];
    for token in tokens {
        // SAFETY: the caller's promise. What came back is read after its flag, and stays until this
        // rank has passed its chunk.
        unsafe {
            sources.clear();
            for slot in own_slots(plan, token) {
                let mut gradient = 0.0;
                if slot.route != Route::NONE && !link.is_absent(slot.route.rank()) {
                    let location = link.locations[slot.route.rank()];
                    let (row, returned) = match location.node == relay.node {
                        true if packets => {
                            await_packets(link, args, token, &slot, &mut unpacked[slot.index])?
                        }
                        true => await_neighbour(link, args, token, &slot)?,
                        false => await_relay(link, args, relay, token, &slot)?,
                    };
                    if !args.out_gradients.is_null() {
                        gradient = *returned.at(0);
                    }
                    let weight = match every_row {
                        true => weight(args, token, &slot, returned),
                        false => Some(1.0),
                    };
                    let is_summed = args.relays_weigh != 0 && location.node != relay.node;
                    let is_listed =
                        |&(order, ..): &(u32, f32, Ptr<u8>)| is_summed && order == location.order;
                    if let Some(weight) = weight.filter(|_| slot.route.is_first(every_row))
                        && !sources.iter().any(is_listed)
                    {
                        sources.push((location.order, if is_summed { 1.0 } else { weight }, row));
                    }
                }
                if !args.out_gradients.is_null() {
                    *args.out_gradients.at(token * top_k + slot.index) = gradient;
                }
            }
            if args.exact == 0 {
                // The ranks of another node come as one term.
                sources.sort_unstable_by_key(|&(order, ..)| order);
                sources.dedup_by_key(|&mut (order, ..)| order);
            }
            terms.clear();
            terms.extend(
                (sources.iter()).map(|&(_, weight, row)| (slice(row, 0, row_bytes), weight)),
            );
            let mut biases = [&[][..]; 2];
            let biases = &mut biases[..args.biases as usize];
            for (bias, gap) in biases.iter_mut().zip([0, args.bias_gap]) {
                *bias = slice(
                    Ptr::new(args.bias.0.wrapping_add(gap)),
                    token * row_bytes,
                    row_bytes,
                );
            }
            let out = slice_mut(args.out_rows, token * row_bytes, row_bytes);
            sum_rows(args.row_type, biases, &terms, out);
        }
    }
    Ok(())
}

unsafe fn await_neighbour(
    link: &Link,
    args: &CombineArgs,
    token: usize,
    slot: &Slot,
) -> Result<Returned, Stopped> {
    let (window, row_bytes) = (link.window, u64::from(args.call.row_bytes));
    let (rank, first) = (slot.route.rank(), token * args.call.plan.top_k as usize);
    link.wait_for_returned(link.rank, rank, token * args.flags_tokens as usize)?;
    let writer = rank as u64 * window.shared.writer_bytes;
    let row = if args.in_place != 0 {
        // SAFETY: the caller's promise.
        let row: u32 = unsafe {
            *link
                .part(link.rank, window.shared.lent_rows)
                .at(first + slot.index)
        };
        link.part(rank, window.shared.lent + u64::from(row) * row_bytes)
    } else if args.keeps_own != 0 && rank == link.rank {
        Ptr::new(args.rows.0 + slot.row as u64 * row_bytes)
    } else {
        link.part(link.rank, writer + return_buffer(args, token, slot))
    };
    let gradient = writer + window.shared.gradients + 4 * (first + slot.index) as u64;
    Ok((row, link.part(link.rank, gradient)))
}

/// This rank's own rows come so too: no path keeps them.
fn await_packets(
    link: &Link,
    args: &CombineArgs,
    token: usize,
    slot: &Slot,
    words: &mut [u32],
) -> Result<Returned, Stopped> {
    let (plan, rank, row_bytes) = (
        &args.call.plan,
        slot.route.rank(),
        args.call.row_bytes as usize,
    );
    let (row, gradient) = cast_slice_mut(words).split_at_mut(row_bytes);
    if !args.gradients.is_null() {
        let entry = token * plan.top_k as usize + slot.index;
        link.receive_packets(rank, link.slot_packet(entry), gradient)?;
    }
    let gradient = Ptr::new(gradient.as_ptr().expose_provenance() as u64);
    if slot.route.is_first(args.exact != 0 && plan.grouped()) {
        link.receive_packets(rank, returned_packets(args, token, slot), row)?;
    }
    Ok((Ptr::new(row.as_ptr().expose_provenance() as u64), gradient))
}

unsafe fn await_relay(
    link: &Link,
    args: &CombineArgs,
    relay: &RelayParts,
    token: usize,
    slot: &Slot,
) -> Result<Returned, Stopped> {
    let (rank, entry) = (
        slot.route.rank(),
        token * args.call.plan.top_k as usize + slot.index,
    );
    let (node, round) = (
        link.locations[rank].node,
        token as u32 / CHUNK / relay.rounds.chunks,
    );
    let message = (
        relay.incoming,
        (node - u32::from(node > relay.node)) as usize,
    );
    // SAFETY: the caller's promise; the sort gave this slot a place.
    unsafe {
        wait_for_round(link, relay, round, rank)?;
        let round = RoundMessage::new(&args.call, relay, message, round, args.every_row_crosses());
        Ok((
            round.row(*relay.places.at(entry) as usize),
            round.gradient(entry),
        ))
    }
}

unsafe fn wait_for_round(link: &Link, relay: &RelayParts, round: u32, peer: usize) -> Outcome {
    // SAFETY: the caller's promise, and the word is only used atomically.
    let landed = unsafe { sync::word(&raw mut (*relay.state.at(0)).landed) };
    link.wait_for(landed, landing(link.epoch, round), peer)
}

/// The weight of a row that has come back by itself, unless all the slots that name it are dropped.
unsafe fn weight(args: &CombineArgs, token: usize, slot: &Slot, returned: Ptr<f32>) -> Option<f32> {
    let plan = &args.call.plan;
    // SAFETY: the caller's promise.
    unsafe {
        if args.weights.is_null() {
            return Some(match args.weighted {
                0 => 1.0,
                _ if args.row_weights.is_null() => slot.weight,
                _ => *returned.at(0),
            });
        }
        let given = (args.weights, args.id_signs, args.id_words);
        late_weight(plan, given, token, slot.route)
    }
}

/// The same of weights that are `given` to combine alone, with the signs of ids and the words of one.
///
/// # Safety
/// As for [`super::run`].
pub unsafe fn late_weight(
    plan: &PlanParts,
    (weights, id_signs, id_words): (Ptr<f32>, Ptr<i32>, u32),
    token: usize,
    route: Route,
) -> Option<f32> {
    let first = token * plan.top_k as usize;
    // SAFETY: the caller's promise.
    unsafe {
        let is_kept =
            |entry: &usize| id_signs.is_null() || *id_signs.at(entry * id_words as usize) >= 0;
        let same = own_slots(plan, token).filter(|other| other.route.same_expert(route));
        (same.map(|other| first + other.index).filter(is_kept))
            .map(|entry| *weights.at(entry))
            .reduce(|sum, weight| sum + weight)
    }
}
