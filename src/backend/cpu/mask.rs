//! Carrying on without dead ranks. `kernels/masking/mask.cuh` is the same for the GPU.

use std::sync::atomic::Ordering::Relaxed;

use super::gather::zero_row;
use super::link::{Link, Outcome};
use super::slots::{arrivals, own_slots, planned_chunks};
use crate::model::abi::*;
use crate::model::header;

/// Does all the waiting of a receive half beforehand, so that a rank is absent from all of it or none.
///
/// # Safety
/// As for [`super::run`].
pub unsafe fn settle_absent(link: &Link, call: &Call) -> Outcome {
    let (window, ours) = (link.window, link.header(call));
    for peer in 0..link.ranks {
        let theirs = link.read_header(peer)?;
        // The receive half reports a peer that made another call.
        let agreed = &ours.words()[..AGREED_WORDS as usize];
        if link.is_masked(peer) || header::compare(agreed, &theirs.words()).is_some() {
            continue;
        }
        if call.is_fresh() {
            link.wait_for_counts(peer)?;
        }
        match call.kind() {
            CALL_PLAN => {}
            // Whatever crosses between nodes has landed by now.
            CALL_COMBINE if link.holder(peer) != peer => {}
            CALL_COMBINE => {
                for token in 0..ours.tokens as usize {
                    // SAFETY: the caller's promise.
                    let mut slots = unsafe { own_slots(&call.plan, token) };
                    if slots.any(|slot| slot.route.rank() == peer) {
                        link.wait_for_returned(link.rank, peer, token)?;
                    }
                }
            }
            _ => (0..theirs.tokens.div_ceil(CHUNK) as usize)
                .try_for_each(|chunk| link.wait_for_published(peer, chunk))?,
        }
    }
    for peer in 0..link.ranks {
        (link.word_in(window.local.absent, peer)).store(link.is_masked(peer).into(), Relaxed);
    }
    Ok(())
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn zero_absent(link: &Link, args: &DispatchArgs) -> Outcome {
    let plan = &args.call.plan;
    // SAFETY: the caller's promise; the gather has checked the plan's rows against the capacity.
    unsafe {
        let all = planned_chunks(plan).flat_map(|chunk| arrivals(link, plan, chunk));
        for (_, slots) in all.filter(|(origin, _)| link.is_absent(origin.home)) {
            let here = slots.filter(|slot| slot.route.rank() == link.rank);
            here.for_each(|slot| zero_row(args, slot.row));
        }
    }
    Ok(())
}

/// # Safety
/// As for [`super::run`].
pub unsafe fn mask_or_read(link: &Link, args: &ControlArgs) -> Outcome {
    if args.out.is_null() {
        link.mask(args.rank as usize);
        return Ok(());
    }
    for rank in 0..link.ranks {
        // SAFETY: the caller's promise.
        unsafe { *args.out.at(rank) = link.is_masked(rank).into() };
    }
    Ok(())
}
