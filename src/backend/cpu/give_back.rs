//! Give back: an expert rank writes its part of each token's sum into a return buffer at its home.

use bytemuck::cast_slice_mut;

use super::link::{Link, Outcome};
use super::signals::await_row;
use super::slots::{Slot, Slots, arrivals, planned_chunks};
use super::sum::{Term, sum_rows};
use super::{slice, slice_mut};
use crate::model::Origin;
use crate::model::abi::*;

/// # Safety
/// As for [`super::run`].
pub unsafe fn give_back(link: &Link, args: &CombineArgs) -> Outcome {
    link.begin_send(&args.call)?;
    // SAFETY: the caller's promise.
    unsafe { planned_chunks(&args.call.plan).try_for_each(|chunk| give_chunk(link, args, chunk)) }?;
    if args.flags_tokens == 0 {
        (0..link.ranks).for_each(|home| link.flag_returned(home, 0));
        link.ring_all();
    }
    Ok(())
}

/// # Safety
/// As for [`super::run`], and every home must be done with the last combine.
pub unsafe fn give_chunk(link: &Link, args: &CombineArgs, chunk: usize) -> Outcome {
    let mut terms = Vec::new();
    // SAFETY: the caller's promise, and home has passed what was in the buffers written here.
    unsafe {
        for (origin, slots) in arrivals(link, &args.call.plan, chunk) {
            let packets = link
                .window
                .has_packets(*args.call.plan.tokens.at(origin.home));
            let flags = args.flags_tokens != 0 && !packets;
            if flags {
                link.wait_for_credit(link.holder(origin.home), chunk)?;
            }
            if !args.signals.words.is_null() {
                let mut here = slots.clone().filter(|slot| slot.route.rank() == link.rank);
                here.try_for_each(|slot| await_row(link, args, &slot))?;
            }
            give_token(link, args, origin, slots, &mut terms, packets);
            if flags {
                link.flag_returned(origin.home, origin.token);
            }
        }
    }
    link.ring_all();
    Ok(())
}

/// Which of its home's return buffers a slot's row, or its rank's sum, goes back to.
fn return_index(args: &CombineArgs, token: usize, slot: &Slot) -> usize {
    let buffers = args.buffers as usize;
    // A writer that has return buffers of its own needs only one for its sum.
    let place = match args.exact != 0 && args.call.plan.grouped() {
        true => slot.index,
        false => slot.route.place().min(buffers - 1),
    };
    token % args.call.window.ring_tokens as usize * buffers + place
}

/// Where that lies in home's area.
pub fn return_buffer(args: &CombineArgs, token: usize, slot: &Slot) -> u64 {
    let index = return_index(args, token, slot) as u64;
    args.call.window.shared.returns + index * u64::from(args.call.row_bytes)
}

/// Where its packets do.
pub fn returned_packets(args: &CombineArgs, token: usize, slot: &Slot) -> u64 {
    args.packets + return_index(args, token, slot) as u64 * u64::from(args.packet_stride)
}

unsafe fn give_token(
    link: &Link,
    args: &CombineArgs,
    Origin { home, token }: Origin,
    slots: impl Slots,
    terms: &mut Vec<Term>,
    packets: bool,
) {
    let (plan, window) = (&args.call.plan, link.window);
    let (top_k, row_bytes) = (plan.top_k as usize, args.call.row_bytes as usize);
    // SAFETY: the caller's promise; each slot of a token has one writer, the rank that it names.
    unsafe {
        let here = slots.filter(|slot| slot.route.rank() == link.rank);
        if !args.gradients.is_null() {
            for slot in here.clone() {
                let from = if plan.grouped() {
                    slot.row
                } else {
                    slot.row * top_k + slot.index
                };
                let (entry, gradient) = (token * top_k + slot.index, *args.gradients.at(from));
                match packets {
                    true => {
                        link.send_packets(home, link.slot_packet(entry), &gradient.to_ne_bytes())
                    }
                    false => *link.part(home, window.shared.gradients).at(entry) = gradient,
                }
            }
        }

        let rows = here.filter(|slot| slot.route.is_first(plan.grouped()));
        let row = |slot: &Slot| slice(args.rows, slot.row * row_bytes, row_bytes);
        let target = |slot: &Slot| {
            slice_mut(
                link.part(home, return_buffer(args, token, slot)),
                0,
                row_bytes,
            )
        };
        let send = |slot: &Slot, row: &[u8]| {
            link.send_packets(home, returned_packets(args, token, slot), row)
        };
        if args.in_place != 0 && !packets {
            for slot in rows {
                *link
                    .part(home, window.shared.lent_rows)
                    .at(token * top_k + slot.index) = slot.row as u32;
            }
        } else if args.exact != 0 || !plan.grouped() {
            if args.keeps_own == 0 || home != link.rank {
                rows.for_each(|slot| match packets {
                    true => send(&slot, row(&slot)),
                    false => target(&slot).copy_from_slice(row(&slot)),
                });
            }
        } else if let Some(first) = rows.clone().next() {
            terms.clear();
            terms.extend(rows.map(|slot| {
                let weight = match args.weighted {
                    0 => 1.0,
                    _ if args.row_weights.is_null() => slot.weight,
                    _ => *args.row_weights.at(slot.row),
                };
                (row(&slot), weight)
            }));
            if !packets {
                return sum_rows(args.row_type, &[], terms, target(&first));
            }
            let mut sum = vec![0u32; row_bytes / 4];
            sum_rows(args.row_type, &[], terms, cast_slice_mut(&mut sum));
            send(&first, cast_slice_mut(&mut sum));
        }
    }
}
