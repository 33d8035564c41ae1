//! The start of a call between nodes: what goes into each message, and where.

use std::sync::atomic::Ordering::Release;

use super::count::Routing;
use super::link::{Link, Outcome};
use super::reduce::late_weight;
use super::relay::{RoutingMessage, size_before};
use super::slots::held_routes;
use super::{slice, slice_mut};
use crate::model::Route;
use crate::model::abi::*;

/// # Safety
/// As for [`super::run`].
pub unsafe fn open(link: &Link, args: &RelayArgs) -> Outcome {
    // SAFETY: the caller's promise; the side stream is idle.
    unsafe { (*args.relay.state.at(0)).epoch = link.epoch };
    let (status, Header { form, shape, .. }) = (link.status(), args.call.header);
    let words = [
        &status.refusals,
        &status.form,
        &status.shape,
        &status.window_shape,
    ];
    for (word, value) in words
        .into_iter()
        .zip([link.refusals(), form, shape, link.window.shape])
    {
        word.store(link.epoch << 32 | u64::from(value), Release);
    }
    status.begun.store(link.epoch, Release);
    Ok(())
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn sort(link: &Link, args: &RelayArgs) -> Outcome {
    let (others, fresh) = (link.window.nodes as usize - 1, args.call.is_fresh());
    // Without a plan the routing may hold anything, and then the messages are empty.
    let ok = fresh || link.head(&args.call).id != 0;
    // SAFETY: the caller's promise; the side stream is idle.
    unsafe {
        (0..others).for_each(|message| sort_own(link, args, message, ok));
        // The relayed ranks of a new plan are listed as their routing lands.
        for source in (0..args.relay.relayed_count as usize).filter(|_| !fresh) {
            sort_relayed(link, args, source, ok);
        }
    }
    Ok(())
}

fn is_on(link: &Link, node: u32, route: Route) -> bool {
    (link.locations.get(route.rank())).is_some_and(|location| location.node == node)
}

/// Lists the rows of a message whose home has these `routes`, of which those to `node` count.
///
/// # Safety
/// As for [`super::run`], and no other step may use the message's list and sizes now.
pub unsafe fn list(link: &Link, args: &RelayArgs, message: usize, routes: &[Route], node: u32) {
    let (window, plan, relay) = (link.window, &args.call.plan, &args.relay);
    let (top_k, comes_back) = (plan.top_k as usize, link.combining && node != relay.node);
    let (mut size, mut tokens) = (MessageSize::default(), routes.chunks(top_k).enumerate());
    for chunk in 0..=window.all_chunks() as usize {
        // SAFETY: the caller's promise. A message has no more rows than slots.
        unsafe {
            *size_before(window, relay, message, chunk) = size;
            for (token, slots) in tokens.by_ref().take(CHUNK as usize) {
                let slots = (token * top_k..).zip(slots);
                let mut there = slots
                    .filter(|(_, route)| is_on(link, node, **route))
                    .peekable();
                let goes = there.peek().is_some();
                for (entry, route) in there {
                    let (row, is_first) = (
                        size.travelling(args.exact != 0),
                        route.is_first(plan.grouped()),
                    );
                    if comes_back {
                        *relay.places.at(entry) = row;
                    } else if is_first || args.exact == 0 {
                        *relay
                            .lists
                            .at(message * window.stride as usize + row as usize) = entry as u32;
                    }
                    size.rows += u32::from(is_first);
                }
                size.tokens += u32::from(goes);
            }
        }
    }
}

/// Sorts this rank's own tokens for one other node, and writes the routing message to the relay there.
unsafe fn sort_own(link: &Link, args: &RelayArgs, message: usize, ok: bool) {
    let (plan, fresh) = (&args.call.plan, args.call.is_fresh());
    let (top_k, tokens) = (plan.top_k as usize, args.call.header.tokens * u32::from(ok));
    let (sent, own) = (
        RoutingMessage::new(args, message),
        Routing::of(link, link.rank),
    );
    let node = message as u32 + u32::from(message as u32 >= args.relay.node);
    // SAFETY: the caller's promise. No message has more entries than this rank.
    unsafe {
        let routes = match fresh {
            true => slice(Ptr::new(own.routes.0), 0, tokens as usize * top_k),
            false => held_routes(plan, 0, tokens),
        };
        list(link, args, message, routes, node);
        for (entry, &route) in routes.iter().enumerate() {
            let is_there = is_on(link, node, route);
            if fresh {
                *sent.routes.at(entry) = if is_there { route } else { Route::NONE }.0;
                *sent.weights.at(entry) = *own.weights.at(entry);
            } else if args.weighs != 0 && is_there {
                let given = (args.weights, args.id_signs, args.id_words);
                let weight = late_weight(plan, given, entry / top_k, route);
                let bits = weight.map_or(NO_WEIGHT, |it| it.to_bits().min(NO_WEIGHT - 1));
                *sent.weights.at(entry) = f32::from_bits(bits);
            }
        }
        let header = Header {
            tokens,
            ..link.mixed_with_epoch(link.header(&args.call))
        };
        *sent.head.at(0) = MessageHead { failure: 0, header };
    }
}

/// Lists the rows of a relayed rank, and keeps its routes where the side stream may read them.
unsafe fn sort_relayed(link: &Link, args: &RelayArgs, source: usize, ok: bool) {
    let (plan, message) = (&args.call.plan, link.window.nodes as usize - 1 + source);
    // SAFETY: the caller's promise. The plan is no larger than the window.
    unsafe {
        let rank = *args.relay.relayed.at(source) as usize;
        let routes = held_routes(plan, 1 + source, if ok { *plan.tokens.at(rank) } else { 0 });
        let kept = RoutingMessage::new(args, message).routes;
        slice_mut::<Route>(Ptr::new(kept.0), 0, routes.len()).copy_from_slice(routes);
        list(link, args, message, routes, args.relay.node);
    }
}
