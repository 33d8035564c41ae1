//! The plan call: count and place, with no rows.

use super::plan::new_serial;
use super::{Counts, Exchange, Plan, Routing, Sent};
use crate::backend::{SendHalf, Work};
use crate::memory::Hold;
use crate::model::abi::{CALL_PLAN, DispatchArgs, PlanParts};
use crate::model::{Layout, Result, require};
use crate::path::Planning;
use crate::system::range;

impl Exchange {
    /// Works out where every row will go, before there are any. It never waits for the device, so it
    /// can be queued as soon as the router has chosen.
    ///
    /// [`counts`](Self::counts) then gives the sizes, and [`redispatch`](Self::redispatch) or
    /// [`redispatch_into`](Self::redispatch_into) moves the rows. All ranks must make this call, and
    /// not a dispatch.
    pub fn plan(&mut self, routing: Routing, layout: Layout) -> Result<Plan> {
        let mut plan = self.prepare(|| self.pooled_plan(layout))?;
        self.plan_into(routing, &mut plan)?;
        Ok(plan)
    }

    /// The same into the caller's plan. It allocates nothing.
    pub fn plan_into(&mut self, routing: Routing, plan: &mut Plan) -> Result<()> {
        let _range = range("plan");
        self.prepare(|| {
            plan.check_takes(self.limits, routing.tokens(&self.config)?)?;
            Hold::new(self.device(), false).adopt("the plan", &plan.memory.device)
        })?;
        self.send_plan(routing, plan.layout())?;
        self.receive_plan(plan).inspect_err(|_| self.abandon())
    }

    /// The send half of a plan call, which a window of any size takes. The routing is not needed
    /// after it.
    pub fn send_plan(&mut self, routing: Routing, layout: Layout) -> Result<()> {
        let _range = range("send_plan");
        let device = self.device().clone();
        self.start_plan(routing, layout, false, &mut self.hold(&device))
    }

    /// [`send_plan`](Self::send_plan) and [`pending_counts`](Self::pending_counts), with one launch
    /// fewer. If the counts fail, the call is [abandoned](Self::abandon).
    pub fn plan_counts(&mut self, routing: Routing, layout: Layout) -> Result<Counts> {
        let device = self.device().clone();
        let mut hold = self.hold(&device);
        self.start_plan(routing, layout, true, &mut hold)?;
        self.pending_counts().inspect_err(|_| self.abandon())
    }

    /// If the host asks for the counts `at_once`, the count may be left to that.
    fn start_plan<'a>(
        &mut self,
        routing: Routing<'a>,
        layout: Layout,
        at_once: bool,
        hold: &mut Hold<'a>,
    ) -> Result<()> {
        let mut args = self.prepare(|| {
            self.take_bad_id()?;
            self.max_rows(layout)?;
            let tokens = routing.tokens(&self.config)?;
            // Until there is a plan, the report stands in for one.
            let report = self.endpoint.own.backend.report(self.track);
            let (parts, _) = Plan::lay_out(report.0, self.limits.with_room(0, 0), layout);
            let parts = self.to_fill(parts, routing.check(tokens, &self.config)?);
            let mut args = self.dispatch_args(CALL_PLAN, parts, 0, [tokens, 0, 0])?;
            routing.fill(&mut args, hold)?;
            Ok(args)
        })?;
        self.spread_over_copies(&mut args)?;
        (self.paths).choose(self.facts_of(&args.call, at_once), &self.endpoint);
        self.send(SendHalf::Dispatch(&args), &Default::default())?;
        let rows = None;
        self.sent = Some(Sent::Plan { args, layout, rows });
        Ok(())
    }

    /// Between the halves of a plan call, waits for its counts. [`new_plan_for`](Self::new_plan_for)
    /// can then make a plan of exactly their size.
    pub fn pending_counts(&mut self) -> Result<Counts> {
        let _range = range("counts");
        let (args, layout, _) = self.sent_plan()?;
        self.place_and_report(args, new_serial())?;
        let counts = self.read_report(&args.call.plan)?;
        let rows = Some(counts.rows);
        self.sent = Some(Sent::Plan { args, layout, rows });
        Ok(counts)
    }

    /// The receive half of a plan call. If the plan is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn receive_plan(&mut self, plan: &mut Plan) -> Result<()> {
        let _range = range("receive_plan");
        let (mut args, layout, rows) = self.sent_plan()?;
        let (device, tokens) = (self.device().clone(), args.call.header.tokens as usize);
        let mut hold = self.hold(&device);
        plan.check_takes(self.limits, tokens)?;
        require!(
            plan.layout() == layout,
            "the plan has {:?}, but the call was sent for {layout:?}.",
            plan.layout()
        );
        hold.adopt("the plan", &plan.memory.device)?;
        // A graph could fill a plan that has been used before, behind the report's back.
        let reports = rows.is_none() && plan.serial == 0 && !device.is_capturing();
        args.call.plan = self.to_fill(plan.parts, args.call.plan.top_k as usize);
        plan.refill(args.call.plan, tokens);
        if let Some(rows) = rows {
            let _ = plan.known.rows().set(rows);
        }
        if reports {
            self.ask_for_report(&mut args, plan.serial);
        }
        let settle = (self.settles(), Work::SettleAbsent(&args.call));
        self.finish(&[settle, (true, Work::Place(&args))])?;
        plan.mark_received();
        Ok(())
    }

    /// A plan's parts, for a routing of `top_k` under the current placement.
    pub(super) fn to_fill(&self, parts: PlanParts, top_k: usize) -> PlanParts {
        PlanParts {
            top_k: top_k as u32,
            local_experts: self.local_experts() as u32,
            ..parts
        }
    }

    /// Places the call that has been sent, ahead of its receive half, and has it report its counts.
    pub(super) fn place_and_report(&mut self, mut args: DispatchArgs, serial: u64) -> Result<()> {
        let (settles, counts) = (
            self.settles(),
            self.paths.current().plan.0 == Planning::AtOnce,
        );
        if let Some(mut facts) = self.paths.facts() {
            facts.counts_first = true;
            self.paths.choose(facts, &self.endpoint);
        }
        self.ask_for_report(&mut args, serial);
        let has_direct_ranks = self.paths.current().has_direct_ranks;
        self.receive(&[
            (settles, Work::SettleAbsent(&args.call)),
            (has_direct_ranks, Work::Unpack(&args)),
            (counts, Work::CountAndPlace(&args)),
            (!counts, Work::Place(&args)),
        ])
    }

    /// Whether the running call has yet to settle which ranks it goes without.
    pub(super) fn settles(&self) -> bool {
        self.masks() && self.paths.current().plan.0 != Planning::Early
    }

    fn sent_plan(&self) -> Result<(DispatchArgs, Layout, Option<usize>)> {
        self.check_failure()?;
        match self.sent {
            Some(Sent::Plan { args, layout, rows }) => Ok((args, layout, rows)),
            _ => Err(super::nothing_sent("send_plan")),
        }
    }
}
