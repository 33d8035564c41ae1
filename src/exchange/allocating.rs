//! The dispatch that allocates, and the one description of the tensors that it fills.

use super::dispatch::HowFar;
use super::{Counts, Exchange, Inbox, Payload, Plan, Routing};
use crate::device::Device;
use crate::memory::{Pool, Tensor, View, ViewMut};
use crate::model::{Cast, Dtype, Layout, Result, invalid};

/// What a dispatch brought, in tensors of the exact size. [`Inbox`] describes each.
/// Padding holds any values. They share one allocation, which lasts until all are dropped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// The rows, in the type that was sent, or U8 after a cast.
    pub rows: Tensor,
    /// Their scales, if they have any.
    pub scales: Option<Tensor>,
    /// Their local ids, with [`Layout::ByRank`].
    pub ids: Option<Tensor>,
    /// Their weights.
    pub weights: Tensor,
    /// How many there are for each expert and from each rank.
    pub counts: Counts,
}

impl Received {
    /// The counts and the offsets are on the host already.
    fn inbox(&mut self) -> Inbox<'_> {
        let mut inbox = Inbox::new(&mut self.rows).weights(&mut self.weights);
        if let Some(scales) = &mut self.scales {
            inbox = inbox.scales(scales);
        }
        match &mut self.ids {
            Some(ids) => inbox.ids(ids),
            None => inbox,
        }
    }
}

/// A tensor of a dispatch, named as in [`Inbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Part {
    Rows,
    Scales,
    Ids,
    Weights,
    Counts,
    Offsets,
}

/// The shape of an [`Output`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// For each received row, a value for every so many columns of the part that was sent, rounded up.
    Like(Part, usize),
    /// For each received row, one value.
    Column,
    /// A value for each local expert, and so many more.
    Experts(usize),
}

/// A tensor that a dispatch fills. It holds no sizes, so it also serves where those are symbolic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// Which one it is.
    pub part: Part,
    /// Its type, unless it has the one that was sent.
    pub dtype: Option<Dtype>,
    /// Its shape.
    pub shape: Shape,
}

impl Output {
    /// Those of a dispatch, in the order of [`Part`], with `None` for a part that it lacks.
    pub fn all(layout: Layout, cast: Option<Cast>, has_scales: bool) -> [Option<Self>; 6] {
        use {Dtype::*, Part::*, Shape::*};
        let new = |part, dtype, shape| Some(Self { part, dtype, shape });
        let by_rank = layout == Layout::ByRank;
        let by_expert = matches!(layout, Layout::ByExpert { .. });
        let weights = if by_rank { Like(Ids, 1) } else { Column };
        [
            new(
                Rows,
                cast.map(|_| U8),
                Like(Rows, cast.map_or(1, Cast::values_per_byte)),
            ),
            match cast.map(Cast::scales) {
                None => new(Scales, None, Like(Scales, 1)).filter(|_| has_scales),
                Some((dtype, covered)) => new(Scales, Some(dtype), Like(Rows, covered)),
            },
            new(Ids, None, Like(Ids, 1)).filter(|_| by_rank),
            new(Weights, Some(F32), weights),
            new(Counts, Some(I32), Experts(0)),
            new(Offsets, Some(I32), Experts(1)).filter(|_| by_expert),
        ]
    }
}

/// A closure that gives the memory for an output of this type and shape, or `None` to do without.
pub trait Allocator<'a>: FnMut(Output, Dtype, [usize; 2]) -> Result<Option<ViewMut<'a>>> {}
impl<'a, F: FnMut(Output, Dtype, [usize; 2]) -> Result<Option<ViewMut<'a>>>> Allocator<'a> for F {}

/// The arguments of a dispatch or, with no routing, of a redispatch.
type Sending<'a> = (Payload<'a>, Option<Routing<'a>>, &'a Plan);

fn outputs_of((payload, _, plan): Sending) -> [Option<Output>; 6] {
    Output::all(plan.layout(), payload.cast, payload.scales.is_some())
}

impl Exchange {
    /// Brings every token to the ranks that hold its experts.
    ///
    /// The host waits for the counts, to allocate exactly. The ids arrive in the type that was sent.
    pub fn dispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        routing: Routing,
        layout: Layout,
    ) -> Result<(Received, Plan)> {
        let payload = payload.into();
        let mut plan = self.prepare(|| self.pooled_plan(layout))?;
        self.start(payload, routing, &mut plan, HowFar::WithCounts)?;
        Ok((self.receive_new((payload, Some(routing), &plan))?, plan))
    }

    /// Sends other rows the way that an earlier dispatch went, as the backward pass of combine does.
    /// The ids arrive as I32.
    pub fn redispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        plan: &Plan,
    ) -> Result<Received> {
        self.receive_new((payload.into(), None, plan))
    }

    /// An inbox of so many `rows` for a dispatch or, with no routing, a redispatch. This is no call:
    /// if it fails, [`refuse`](Self::refuse) the one that it was for.
    pub fn new_inbox<'a>(
        &self,
        sent: Sending,
        rows: usize,
        mut allocator: impl Allocator<'a>,
    ) -> Result<Inbox<'a>> {
        let mut allocate = |output: Option<Output>| {
            let Some(output) = output else {
                return Ok(None);
            };
            let (dtype, shape) = self.kind_of(output, sent, rows);
            allocator(output, dtype, shape)
        };
        let [rows, others @ ..] = outputs_of(sent);
        let no_rows = || invalid!("the allocator gave no rows.");
        let mut inbox = Inbox::new(allocate(rows)?.ok_or_else(no_rows)?);
        for output in others {
            match output.map(|output| output.part).zip(allocate(output)?) {
                Some((Part::Scales, view)) => inbox = inbox.scales(view),
                Some((Part::Ids, view)) => inbox = inbox.ids(view),
                Some((Part::Weights, view)) => inbox = inbox.weights(view),
                Some((Part::Counts, view)) => inbox = inbox.counts(view),
                Some((Part::Offsets, view)) => inbox = inbox.offsets(view),
                _ => {}
            }
        }
        Ok(inbox)
    }

    /// After a send half or [`begin_dispatch`](Self::begin_dispatch): waits for the counts, and
    /// makes an inbox of exactly their size. If that fails, in the allocator too, the call is
    /// [abandoned](Self::abandon).
    pub fn exact_inbox<'a>(
        &mut self,
        sent @ (.., plan): Sending,
        allocator: impl Allocator<'a>,
    ) -> Result<(Inbox<'a>, Counts)> {
        (self.counts(plan))
            .and_then(|counts| Ok((self.new_inbox(sent, counts.rows, allocator)?, counts)))
            .inspect_err(|_| self.abandon())
    }

    /// [`max_rows`](Self::max_rows), if no rank has more `tokens` or a larger `top_k` than these.
    pub fn max_rows_for(&self, layout: Layout, tokens: usize, top_k: usize) -> Result<usize> {
        let tokens = self.ranks() * tokens.min(self.config.max_tokens);
        layout.max_rows(tokens, top_k.min(self.config.top_k), self.local_experts())
    }

    /// The type and the shape of an output, for so many `rows`.
    fn kind_of(
        &self,
        output: Output,
        (payload, routing, plan): Sending,
        rows: usize,
    ) -> (Dtype, [usize; 2]) {
        let pattern = |view: View| (view.dtype(), view.shape()[1]);
        let planned = (Dtype::I32, plan.parts.top_k as usize);
        let sent = |part| match (part, payload.scales) {
            (Part::Ids, _) => routing.map_or(planned, |routing| pattern(routing.ids)),
            (Part::Scales, Some(scales)) => pattern(scales),
            _ => pattern(payload.rows),
        };
        let shape = match output.shape {
            Shape::Like(part, every) => [rows, sent(part).1.div_ceil(every)],
            Shape::Column => [rows, 1],
            Shape::Experts(more) => [self.local_experts() + more, 1],
        };
        (output.dtype.unwrap_or(sent(output.part).0), shape)
    }

    /// For the results of calls. A graph has its own memory, and no pool can be made in a capture.
    pub(super) fn pool(&self) -> Result<Option<&Pool>> {
        if let (None, Device::Cuda(stream)) = (self.pool.get(), self.device())
            && stream.context().has_async_alloc()
            && !self.device().is_capturing()
        {
            let _ = self.pool.set(Pool::new(stream.context())?);
        }
        Ok(self.pool.get())
    }

    pub(super) fn pooled_plan(&self, layout: Layout) -> Result<Plan> {
        self.max_rows(layout)?;
        Plan::new(self.device(), self.pool()?, self.limits, layout)
    }

    /// The GPU idles from the counts to the move, so the tensors take one allocation.
    fn new_received(&self, sent: Sending, counts: Counts) -> Result<Received> {
        let [rows, scales, ids, weights, ..] = outputs_of(sent);
        let kinds = [rows, scales, ids, weights].map(|output| {
            output.map_or((Dtype::U8, [0, 0]), |it| {
                self.kind_of(it, sent, counts.rows)
            })
        });
        let (has_scales, has_ids) = (scales.is_some(), ids.is_some());
        let [rows, scales, ids, weights] = Tensor::several(self.device(), self.pool()?, kinds)?;
        let (scales, ids) = (has_scales.then_some(scales), has_ids.then_some(ids));
        Ok(Received {
            rows,
            scales,
            ids,
            weights,
            counts,
        })
    }

    fn receive_new(&mut self, sent @ (payload, routing, plan): Sending) -> Result<Received> {
        if routing.is_some() {
            let mut finish = || {
                let counts = self.counts(plan)?;
                let mut received = self.new_received(sent, counts)?;
                self.finish_dispatch(payload, plan, received.inbox())?;
                Ok(received)
            };
            return finish().inspect_err(|_| self.abandon());
        }
        self.prepare(|| payload.check(&self.config))?;
        let counts = self.counts(plan).inspect_err(|_| self.refuse())?;
        let mut received = self.prepare(|| self.new_received(sent, counts))?;
        self.redispatch_into(payload, plan, received.inbox())?;
        Ok(received)
    }
}
