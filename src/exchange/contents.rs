//! A plan read back by the host, for callers that want to know where each row came from.

use super::{Exchange, Plan};
use crate::memory;
use crate::model::abi::{PlanHead, Ptr};
use crate::model::{Origin, Result, Route};

/// The tokens that one dispatch brought. A list by slot has `top_k` entries for each token, and -1
/// for a slot whose expert is elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// For each token, in order of source rank and token: that rank.
    pub homes: Vec<i32>,
    /// Its number there.
    pub tokens: Vec<i32>,
    /// By slot of those tokens: its local expert.
    pub experts: Vec<i32>,
    /// The same slots' received rows.
    pub rows: Vec<i32>,
}

impl Exchange {
    /// Waits for a plan that is complete, and copies it to the host.
    pub fn contents(&mut self, plan: &Plan) -> Result<Contents> {
        plan.check_belongs(self.limits)?;
        let (device, parts) = (self.device().clone(), plan.parts);
        let mut hold = self.hold(&device);
        hold.adopt("the plan", &plan.memory.device)?;
        self.wait_for_device(None)?;
        self.check_failure()?;
        let read = |part: Ptr<u32>, first: usize, len: usize| {
            let mut words = vec![0u32; len];
            let bytes = bytemuck::cast_slice_mut(&mut words);
            // SAFETY: the plan has these words.
            unsafe { memory::download(&device, part.at(first) as u64, bytes) }.map(|()| words)
        };
        let (top_k, arrived) = (parts.top_k as usize, parts.arrived as usize);
        let arrivals = std::mem::offset_of!(PlanHead, arrivals) / 4;
        let arrivals = read(Ptr::new(parts.head.0), arrivals, 1)?[0].min(parts.room) as usize;
        let origins = read(parts.origins, 0, arrivals)?;
        let routes = read(parts.routes, arrived, arrivals * top_k)?;
        let rows = read(parts.rows, arrived, arrivals * top_k)?;

        let mut contents = Contents::default();
        let or_none = |exists: bool, value: usize| if exists { value as i32 } else { -1 };
        let unpack = |word| Origin::unpack(word, self.ranks());
        let mut order = Vec::from_iter(origins.into_iter().map(unpack).zip(0..));
        order.sort_unstable_by_key(|(origin, _)| (origin.home, origin.token));
        for (Origin { home, token }, arrival) in order {
            contents.homes.push(home as i32);
            contents.tokens.push(token as i32);
            for entry in arrival * top_k..(arrival + 1) * top_k {
                let route = Route(routes[entry]);
                let here = route.rank() == self.rank();
                contents.experts.push(or_none(here, route.local_expert()));
                contents.rows.push(or_none(here, rows[entry] as usize));
            }
        }
        Ok(contents)
    }
}
