//! Combine: whole, into the caller's tensors, in halves, or in place.

use super::{Combine, Combined, Exchange, Plan, Sent};
use crate::backend::{SendHalf, Work};
use crate::memory::{Hold, Tensor, View, ViewMut};
use crate::model::abi::{
    CALL_COMBINE, CombineArgs, ControlArgs, ControlStep, Moves, Ptr, ReduceArgs, bytes_as_packets,
};
use crate::model::{Dtype, Result, require};
use crate::path::{CallFacts, Flags, OwnRows, Steps, combine_packets};
use crate::system::range;

impl Exchange {
    /// Brings the experts' outputs back to their tokens and sums them, into a new tensor.
    pub fn combine<'a>(&mut self, combine: impl Into<Combine<'a>>, plan: &Plan) -> Result<Tensor> {
        let combine = combine.into();
        let [mut sums] = self.prepare(|| {
            let (dtype, [_, values]) = combine.rows(self.lent)?;
            Tensor::several(
                self.device(),
                self.pool()?,
                [(dtype, [plan.tokens(), values])],
            )
        })?;
        self.combine_into(combine, plan, Combined::new(&mut sums))?;
        Ok(sums)
    }

    /// Combines into the caller's tensors. It allocates nothing, and waits only as
    /// [`dispatch_into`](Self::dispatch_into) does.
    ///
    /// Once it is complete, it reports an [`Error::BadId`](crate::Error::BadId) that the host has
    /// learnt of.
    pub fn combine_into<'a>(
        &mut self,
        combine: impl Into<Combine<'a>>,
        plan: &Plan,
        combined: Combined,
    ) -> Result<()> {
        let _range = range("combine");
        let (combine, device) = (combine.into().before(&combined), self.device().clone());
        let mut hold = self.hold(&device);
        let mut args = self.prepare(|| {
            let (mut args, dtype) = self.combine_args(combine, plan, &mut hold)?;
            combined.fill(dtype, &mut args, &mut hold)?;
            Ok(args)
        })?;
        self.give_back(&mut args, plan, true)?;
        self.reduce(&args)?;
        self.report_bad_id()
    }

    /// The send half of a combine. The caller's rows are not needed after it.
    pub fn send_combine<'a>(&mut self, combine: impl Into<Combine<'a>>, plan: &Plan) -> Result<()> {
        let _range = range("send_combine");
        let (combine, device) = (combine.into(), self.device().clone());
        let mut hold = self.hold(&device);
        let (mut args, dtype) = self.prepare(|| {
            self.check_halves()?;
            self.combine_args(combine, plan, &mut hold)
        })?;
        self.give_back(&mut args, plan, false)?;
        self.sent = Some(Sent::Combine {
            args,
            serial: plan.serial,
            dtype,
        });
        Ok(())
    }

    /// The receive half of a combine. If `combined` is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn receive_combine(&mut self, plan: &Plan, combined: Combined) -> Result<()> {
        let _range = range("receive_combine");
        self.check_failure()?;
        let (mut args, dtype) = match self.sent {
            Some(Sent::Combine {
                args,
                serial,
                dtype,
            }) if serial == plan.serial => (args, dtype),
            _ => {
                return Err(super::nothing_sent("send_combine with this plan"));
            }
        };
        let device = self.device().clone();
        let mut hold = self.hold(&device);
        hold.adopt("the plan", &plan.memory.device)?;
        combined.fill(dtype, &mut args, &mut hold)?;
        self.reduce(&args)?;
        self.report_bad_id()
    }

    /// Lends the region of [`Config::lent_bytes`](crate::Config::lent_bytes), for the experts to
    /// write the rows of one [`Combine::in_place`].
    ///
    /// Its address changes only with the shape, but it must be borrowed anew for each use: this call waits, in
    /// the device's order, for the ranks that still read its last rows.
    pub fn lend(&mut self, dtype: Dtype, shape: [usize; 2]) -> Result<ViewMut<'_>> {
        self.prepare(|| {
            require!(
                self.window.nodes == 1 && !self.masks(),
                "a combine in place needs one node, and no masking of dead ranks.\n\
                 Pass the rows to Combine::new."
            );
            let bytes = dtype.bytes(shape);
            require!(
                bytes <= self.config.lent_bytes,
                "{shape:?} of {dtype:?} is {bytes} bytes, and the lent region has {}.\n\
                 Raise Config::lent_bytes on every rank.",
                self.config.lent_bytes
            );
            Ok(())
        })?;
        self.run(Work::Control(&ControlArgs::new(
            ControlStep::Borrow,
            self.window,
        )))?;
        self.lent = Some((dtype, shape));
        let region = View::on(self.device(), self.lent_region().0, dtype, shape);
        Ok(ViewMut::exclusive(region))
    }

    fn combine_args<'a>(
        &self,
        combine: Combine<'a>,
        plan: &Plan,
        hold: &mut Hold<'a>,
    ) -> Result<(CombineArgs, Dtype)> {
        plan.check_serves(self.limits)?;
        hold.adopt("the plan", &plan.memory.device)?;
        let rows @ (dtype, [capacity, values]) = combine.rows(self.lent)?;
        let (mut args, options) = combine.check(rows, plan, &self.config, &self.window, hold)?;
        let shape = [plan.tokens(), values * dtype.size(), 0];
        args.call = self.call(CALL_COMBINE, plan.parts, options, shape)?;
        args.call.capacity = capacity as u32;
        if !args.signals.words.is_null() {
            self.check_halves()?;
        }
        args.call.window.packet_below =
            combine_packets(&args.call, args.buffers, &self.endpoint.machine);
        let window = &args.call.window;
        let slots = window.packet_below.saturating_sub(1) * plan.parts.top_k;
        args.packets = window.shared.packets + window.shared.packet_bytes + 16 * u64::from(slots);
        args.packet_stride = bytes_as_packets(args.call.row_bytes);
        if args.in_place != 0 {
            args.rows = Ptr::new(self.window.own.0 + self.window.shared.lent);
        }
        Ok((args, dtype))
    }

    /// Completes `args` with what the path has chosen, and sends.
    fn give_back(&mut self, args: &mut CombineArgs, plan: &Plan, whole: bool) -> Result<()> {
        let facts = CallFacts {
            exact: args.exact != 0,
            in_place: args.in_place != 0,
            has_signals: !args.signals.words.is_null(),
            ..self.facts_of(&args.call, whole)
        };
        self.paths.choose(facts, &self.endpoint);
        let path = self.paths.current();
        args.keeps_own = (path.own_rows.0 == OwnRows::Kept).into();
        (args.flags_tokens, args.split) = ((path.flags.0 != Flags::Call).into(), path.split);
        if let Steps::Overlapped { lead } = path.steps.0 {
            (args.lead, args.listers, args.job_arrivals) = (lead, path.listers, path.job_arrivals);
        }
        if args.in_place != 0 {
            self.lent = None;
        }
        // Where each writer has return buffers of its own, give back sees only this rank's.
        let mut args = *args;
        let parts = &mut args.call.window.shared;
        let own = self.rank() as u64 * parts.writer_bytes;
        (parts.returns, parts.gradients) = (parts.returns + own, parts.gradients + own);
        self.send(SendHalf::Combine(&args), &plan.known)
    }

    pub(super) fn reduce(&mut self, args: &CombineArgs) -> Result<()> {
        if !self.paths.current().sends_first() {
            let moves = Moves::Both;
            return self.finish(&[(true, Work::WholeCombine(&CombineArgs { moves, ..*args }))]);
        }
        let relay = (self.relay()).map(|relay| {
            relay
                .args(self.paths.current(), SendHalf::Combine(args))
                .0
                .relay
        });
        let (moves, relay) = (Moves::Receive, relay.unwrap_or_default());
        let combine = CombineArgs { moves, ..*args };
        let settle = (self.masks(), Work::SettleAbsent(&args.call));
        self.finish(&[settle, (true, Work::Reduce(&ReduceArgs { combine, relay }))])
    }
}
