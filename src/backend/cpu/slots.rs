//! Reads a plan. `kernels/common/route.cuh` is the same for the GPU.

use std::ops::Range;

use super::link::Link;
use super::slice;
use crate::model::abi::*;
use crate::model::{Origin, Route};

/// One slot of a token, as a plan has it.
#[derive(Clone, Copy)]
pub struct Slot {
    pub index: usize,
    pub route: Route,
    pub weight: f32,
    /// Valid where the route names the plan's rank.
    pub row: usize,
}

pub trait Slots: Iterator<Item = Slot> + Clone {}
impl<T: Iterator<Item = Slot> + Clone> Slots for T {}

/// The slots of one of this rank's own tokens.
///
/// # Safety
/// For this and the following: place must have filled the plan.
pub unsafe fn own_slots(plan: &PlanParts, token: usize) -> impl Slots {
    // SAFETY: the caller's promise.
    unsafe { slots_from(plan, token * plan.top_k as usize) }
}

/// The routes of the first `tokens` of the rank that has this one's `area`.
pub unsafe fn held_routes<'a>(plan: &PlanParts, area: usize, tokens: u32) -> &'a [Route] {
    let (first, len) = (area * plan.stride as usize, tokens * plan.top_k);
    // SAFETY: the caller's promise.
    unsafe { slice(Ptr::new(plan.routes.0), first, len as usize) }
}

/// The chunks of the rank that sent most.
pub unsafe fn planned_chunks(plan: &PlanParts) -> Range<usize> {
    // SAFETY: the caller's promise.
    0..unsafe { (*plan.head.at(0)).longest }.div_ceil(CHUNK) as usize
}

/// The arrivals of one chunk of every rank.
pub unsafe fn arrivals(
    link: &Link,
    plan: &PlanParts,
    chunk: usize,
) -> impl Iterator<Item = (Origin, impl Slots)> {
    // SAFETY: the caller's promise.
    unsafe {
        (*plan.starts.at(chunk) as usize..*plan.starts.at(chunk + 1) as usize).map(|arrival| {
            let first = plan.arrived as usize + arrival * plan.top_k as usize;
            let origin = Origin::unpack(*plan.origins.at(arrival), link.ranks);
            (origin, slots_from(plan, first))
        })
    }
}

unsafe fn slots_from(plan: &PlanParts, first: usize) -> impl Slots {
    let top_k = plan.top_k as usize;
    // SAFETY: the caller's promise.
    let (routes, weights, rows) = unsafe {
        (
            slice(plan.routes, first, top_k),
            slice(plan.weights, first, top_k),
            slice(plan.rows, first, top_k),
        )
    };
    (0..top_k).map(move |index| Slot {
        index,
        route: Route(routes[index]),
        weight: weights[index],
        row: rows[index] as usize,
    })
}
