//! The steps on either side of a transfer between nodes: pack or collect before it, and land after.
//!
//! A rank on the CPU sends nothing once it has failed, so its rounds need no failure word.

use std::sync::atomic::Ordering::Release;

use super::count::{Routing, count_for};
use super::link::{Link, Outcome};
use super::relay::{RoundMessage, RoutingMessage, landing};
use super::relay_sort::list;
use super::sum::sum_rows;
use super::{slice, slice_mut};
use crate::model::Route;
use crate::model::abi::*;
use crate::system::sync;

/// The relayed ranks that are not masked, with their messages. Those of the others may hold anything.
unsafe fn present_sources(link: &Link, args: &RelayArgs) -> impl Iterator<Item = (usize, usize)> {
    // SAFETY: the caller's promise.
    let relayed = unsafe { slice(args.relay.relayed, 0, args.relay.relayed_count as usize) };
    let homes = relayed.iter().map(|&home| home as usize);
    (homes.zip(link.window.nodes as usize - 1..)).filter(|&(home, _)| !link.is_masked(home))
}

/// This round of a message, and each of its rows with a slot of that.
unsafe fn this_round(
    args: &RelayArgs,
    buffers: Ptr<u8>,
    message: usize,
) -> (RoundMessage, impl Iterator<Item = (usize, usize)>) {
    let (relay, list) = (&args.relay, message * args.call.window.stride as usize);
    // SAFETY: the caller's promise, and the message has been listed.
    unsafe {
        let round = RoundMessage::new(
            &args.call,
            relay,
            (buffers, message),
            relay.round,
            args.exact != 0,
        );
        let rows = round.rows.clone();
        (
            round,
            rows.map(move |row| (row, *relay.lists.at(list + row) as usize)),
        )
    }
}

/// Gives each row of this round and its scales, as they lie in a message and in `home`'s outbox.
unsafe fn for_each_part(
    link: &Link,
    args: &RelayArgs,
    (buffers, message): (Ptr<u8>, usize),
    home: usize,
    copy: impl Fn(&mut [u8], &mut [u8]),
) {
    let (window, row_bytes) = (link.window, args.call.row_bytes as usize);
    let outbox = link.part::<u8>(home, window.shared.outbox);
    let scales = (
        row_bytes,
        window.ring_tokens as usize * row_bytes,
        4 * args.scale_words as usize,
    );
    // SAFETY: the caller's promise.
    unsafe {
        let (round, rows) = this_round(args, buffers, message);
        for (row, entry) in rows {
            let place = link.place_of(entry / args.call.plan.top_k as usize);
            for (in_row, in_outbox, bytes) in [(0, 0, row_bytes), scales] {
                copy(
                    slice_mut(round.row(row), in_row, bytes),
                    slice_mut(outbox, in_outbox + place * bytes, bytes),
                );
            }
        }
    }
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn pack(link: &Link, args: &RelayArgs) -> Outcome {
    for message in 0..link.window.nodes as usize - 1 {
        let copy = |packed: &mut [u8], held: &mut [u8]| packed.copy_from_slice(held);
        // SAFETY: the caller's promise. The side stream reads these rows only after this step.
        unsafe { for_each_part(link, args, (args.relay.outgoing, message), link.rank, copy) };
    }
    Ok(())
}

/// A returned row is the sum of a token's buffers, with any late weights, or, if the combine is exact, one of them.
///
/// # Safety
/// As for [`super::run`].
pub unsafe fn collect(link: &Link, args: &RelayArgs) -> Outcome {
    let (shared, plan) = (&link.window.shared, &args.call.plan);
    let (top_k, row_bytes) = (plan.top_k as usize, args.call.row_bytes as usize);
    let mut terms = Vec::new();
    // SAFETY: the caller's promise. A buffer is read after its flag, and stays until this rank has
    // passed its chunk.
    unsafe {
        for (home, message) in present_sources(link, args) {
            let routing = RoutingMessage::new(args, message);
            let route = |entry| Route(*routing.routes.at(entry));
            let await_row = |entry: usize, place: usize| {
                let (token, rank) = (entry / top_k, route(entry).rank());
                let start = (link.place_of(token) * args.buffers as usize + place) * row_bytes;
                let buffers = link.part::<u8>(home, shared.returns);
                (link.wait_for_returned(home, rank, token))
                    .map(|()| slice(buffers, start, row_bytes))
            };
            let (round, rows) = this_round(args, args.relay.outgoing, message);
            for (row, entry) in rows {
                let out = slice_mut(round.row(row), 0, row_bytes);
                let entries = entry / top_k * top_k..(entry / top_k + 1) * top_k;
                let firsts = entries
                    .clone()
                    .filter(|&entry| route(entry).is_first(args.weighs != 0));
                terms.clear();
                if args.exact != 0 {
                    let place = if plan.grouped() {
                        entry % top_k
                    } else {
                        route(entry).place()
                    };
                    out.copy_from_slice(await_row(entry, place)?);
                } else if args.weighs != 0 {
                    for entry in firsts {
                        let (row, weight) =
                            (await_row(entry, entry % top_k)?, *routing.weights.at(entry));
                        terms.extend((weight.to_bits() != NO_WEIGHT).then_some((row, weight)));
                    }
                } else {
                    terms.resize(firsts.clone().count(), (&[][..], 1.0));
                    for entry in firsts {
                        terms[route(entry).place()].0 = await_row(entry, route(entry).place())?;
                    }
                }
                if args.exact == 0 {
                    sum_rows(args.row_type, &[], &terms, out);
                }
                let has_come =
                    |&other: &usize| args.exact == 0 || route(other).rank() == route(entry).rank();
                for entry in entries.filter(|_| args.has_gradients != 0).filter(has_come) {
                    *round.gradient(entry).at(0) = *link.part(home, shared.gradients).at(entry);
                }
            }
        }
    }
    Ok(())
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn land(link: &Link, args: &RelayArgs) -> Outcome {
    let relay = &args.relay;
    // SAFETY: the caller's promise. The transfer has ended, this rank's own send has waited for the
    // readers, and `landed` is only used atomically.
    unsafe {
        for (home, message) in present_sources(link, args) {
            if args.has_routing != 0 {
                land_routing(link, args, home, message);
            }
            if args.has_round != 0 && !link.combining {
                let copy = |packed: &mut [u8], held: &mut [u8]| held.copy_from_slice(packed);
                for_each_part(link, args, (relay.incoming, message), home, copy);
                (relay
                    .rounds
                    .chunks_of(relay.round, link.window.all_chunks()))
                .for_each(|chunk| link.flag_published(home, chunk));
            }
        }
        if link.combining && args.has_round != 0 {
            let round = if args.is_last != 0 {
                ROUNDS
            } else {
                relay.round
            };
            sync::word(&raw mut (*relay.state.at(0)).landed)
                .store(landing(link.epoch, round), Release);
            link.doorbells[link.rank].ring();
        }
    }
    Ok(())
}

/// Does for a relayed rank what count does for a rank of this node.
unsafe fn land_routing(link: &Link, args: &RelayArgs, home: usize, message: usize) {
    let routing = RoutingMessage::new(args, message);
    // SAFETY: the caller's promise.
    unsafe {
        let header = link.mixed_with_epoch((*routing.head.at(0)).header);
        let tokens = header.tokens.min(link.window.max_tokens);
        link.send_header(home, Header { tokens, ..header });
        if args.call.is_fresh() {
            let entries = (tokens * args.call.plan.top_k) as usize;
            let (routes, weights) = (
                slice(routing.routes, 0, entries),
                slice(routing.weights, 0, entries),
            );
            Routing::of(link, home).write(0, routes, weights);
            count_for(link, &args.call.plan, home, tokens);
            list(
                link,
                args,
                message,
                slice(Ptr::new(routing.routes.0), 0, entries),
                args.relay.node,
            );
        }
    }
}
