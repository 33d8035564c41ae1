//! Dispatch into the caller's tensors, whole or in halves.

use super::{Exchange, Inbox, Payload, Plan, Routing, Sent};
use crate::backend::{SendHalf, Work};
use crate::model::abi::*;
use crate::model::{Layout, Result, require};
use crate::path::{CallFacts, Planning, Steps, dispatch_packets};
use crate::system::range;

/// How much of a dispatch the caller makes at once.
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost every call an allocation"
)]
pub(super) enum HowFar<'a> {
    Whole(Inbox<'a>),
    /// All that can come before the host has the counts.
    UntilCounts,
    /// The same, for a host that waits for them next.
    WithCounts,
    SendHalf,
}

impl Exchange {
    /// Dispatches into the caller's plan and tensors. It allocates nothing, and waits for the device
    /// only as [`Config::fixed_messages`](crate::Config::fixed_messages) says.
    /// [`max_rows`](Self::max_rows) rows are enough for any routing.
    pub fn dispatch_into<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        routing: Routing,
        plan: &mut Plan,
        inbox: Inbox,
    ) -> Result<()> {
        self.start(payload.into(), routing, plan, HowFar::Whole(inbox))
    }

    /// [`redispatch`](Self::redispatch) into the caller's tensors. It allocates nothing, and
    /// waits only as [`dispatch_into`](Self::dispatch_into) does.
    pub fn redispatch_into<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        plan: &Plan,
        inbox: Inbox,
    ) -> Result<()> {
        self.start_along(payload.into(), plan, Some(inbox))
    }

    /// The send half of a dispatch, which starts to fill `plan`. The payload and the routing are
    /// not needed after it.
    pub fn send_dispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        routing: Routing,
        plan: &mut Plan,
    ) -> Result<()> {
        self.start(payload.into(), routing, plan, HowFar::SendHalf)
    }

    /// The send half of [`redispatch`](Self::redispatch).
    pub fn send_redispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        plan: &Plan,
    ) -> Result<()> {
        self.start_along(payload.into(), plan, None)
    }

    /// Begins a dispatch whose inbox is to be sized by its [`counts`](Self::counts). Unlike a send
    /// half it may leave the rows to [`finish_dispatch`](Self::finish_dispatch), which then moves
    /// them as fast as a whole call does, and through a window of any size.
    pub fn begin_dispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        routing: Routing,
        plan: &mut Plan,
    ) -> Result<()> {
        self.start(payload.into(), routing, plan, HowFar::UntilCounts)
    }

    /// Ends that dispatch, with the same payload. If that or the inbox is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn finish_dispatch<'a>(
        &mut self,
        payload: impl Into<Payload<'a>>,
        plan: &Plan,
        inbox: Inbox,
    ) -> Result<()> {
        let _range = range("finish_dispatch");
        self.resume(Some(payload.into()), plan, inbox)
    }

    /// The receive half of a dispatch or a redispatch. If the inbox is refused, call it again or
    /// [`abandon`](Self::abandon) the call.
    pub fn receive_dispatch(&mut self, plan: &Plan, inbox: Inbox) -> Result<()> {
        let _range = range("receive_dispatch");
        self.resume(None, plan, inbox)
    }

    fn resume(&mut self, payload: Option<Payload>, plan: &Plan, inbox: Inbox) -> Result<()> {
        self.check_failure()?;
        let mut args = self.sent_dispatch(plan)?;
        let device = self.device().clone();
        let mut hold = self.hold(&device);
        hold.adopt("the plan", &plan.memory.device)?;
        let facts = self.paths.facts().expect("a call has been sent");
        require!(
            payload.is_some() == facts.whole,
            "finish_dispatch follows begin_dispatch, and receive_dispatch a send half."
        );
        if let Some(payload) = payload {
            let (shape, sent) = (payload.check(&self.config)?, args.call);
            let given = self.call(sent.kind(), sent.plan, payload.options(), shape)?;
            require!(
                given.header.words() == sent.header.words(),
                "the payload has another shape, type or cast than the dispatch began with."
            );
            payload.fill(&mut args, &mut hold)?;
        }
        inbox.fill(&mut args, &mut hold)?;
        plan.check_capacity("received rows", args.call.capacity as usize)?;
        let zero_padding = args.zero_padding != 0;
        (self.paths).choose(
            CallFacts {
                zero_padding,
                has_byte_scales: args.has_byte_scales(),
                makes_gradients: !args.outputs.is_null(),
                ..facts
            },
            &self.endpoint,
        );
        self.gather(args, plan)
    }

    /// Checks everything, and makes so much of the call.
    pub(super) fn start(
        &mut self,
        payload: Payload,
        routing: Routing,
        plan: &mut Plan,
        how_far: HowFar,
    ) -> Result<()> {
        let device = self.device().clone();
        let mut hold = self.hold(&device);
        let (name, whole, ends) = match how_far {
            HowFar::Whole(_) => ("dispatch", true, true),
            HowFar::UntilCounts => ("begin_dispatch", true, false),
            HowFar::WithCounts => ("dispatch", true, false),
            HowFar::SendHalf => ("send_dispatch", false, false),
        };
        let (_range, reports) = (range(name), matches!(how_far, HowFar::WithCounts));
        let mut args = self.prepare(|| {
            // A track may carry nothing but dispatches.
            self.take_bad_id()?;
            let max_rows = self.max_rows(plan.layout())?;
            let shape = payload.check(&self.config)?;
            plan.check_takes(self.limits, shape[0])?;
            let parts = self.to_fill(plan.parts, routing.check(shape[0], &self.config)?);
            hold.adopt("the plan", &plan.memory.device)?;
            let mut args = self.dispatch_args(CALL_DISPATCH, parts, payload.options(), shape)?;
            payload.fill(&mut args, &mut hold)?;
            routing.fill(&mut args, &mut hold)?;
            match how_far {
                HowFar::Whole(inbox) => {
                    inbox.fill(&mut args, &mut hold)?;
                    let rows = args.call.capacity as usize;
                    require!(
                        plan.layout() != Layout::Padded || rows >= max_rows,
                        "received rows: there are {rows} rows, but the slabs have {max_rows}."
                    );
                }
                HowFar::UntilCounts | HowFar::WithCounts => {}
                HowFar::SendHalf => self.check_halves()?,
            }
            Ok(args)
        })?;
        self.spread_over_copies(&mut args)?;
        plan.refill(args.call.plan, args.call.header.tokens as usize);
        let facts = CallFacts {
            pauses: !ends && !reports,
            is_sized: !ends,
            ..self.facts_of(&args.call, whole)
        };
        self.publish(&mut args, plan, facts)?;
        self.gather_if(ends, args, plan)?;
        if reports {
            self.place_early(args, plan.serial)
                .inspect_err(|_| self.abandon())?;
        }
        Ok(())
    }

    /// The same along an old plan.
    fn start_along(&mut self, payload: Payload, plan: &Plan, inbox: Option<Inbox>) -> Result<()> {
        let (whole, device) = (inbox.is_some(), self.device().clone());
        let mut hold = self.hold(&device);
        let _range = range(if whole {
            "redispatch"
        } else {
            "send_redispatch"
        });
        let mut args = self.prepare(|| {
            plan.check_serves(self.limits)?;
            let shape = payload.check(&self.config)?;
            let (tokens, planned) = (shape[0], plan.tokens());
            require!(
                tokens == planned,
                "rows: there are {tokens}, but the plan has {planned} tokens."
            );
            hold.adopt("the plan", &plan.memory.device)?;
            let mut args =
                self.dispatch_args(CALL_REDISPATCH, plan.parts, payload.options(), shape)?;
            payload.fill(&mut args, &mut hold)?;
            match inbox {
                Some(inbox) => {
                    inbox.fill(&mut args, &mut hold)?;
                    plan.check_capacity("received rows", args.call.capacity as usize)?;
                }
                None => self.check_halves()?,
            }
            Ok(args)
        })?;
        let facts = CallFacts {
            pauses: !whole,
            ..self.facts_of(&args.call, whole)
        };
        self.publish(&mut args, plan, facts)?;
        self.gather_if(whole, args, plan)
    }

    /// Chooses the path, and runs what it has before the receive half.
    fn publish(&mut self, args: &mut DispatchArgs, plan: &Plan, facts: CallFacts) -> Result<()> {
        let facts = CallFacts {
            message_bytes: args.message_bytes,
            cast: args.cast,
            has_byte_scales: args.has_byte_scales(),
            makes_gradients: !args.outputs.is_null(),
            zero_padding: args.zero_padding != 0,
            has_full_plan: plan.limits.is_full(),
            ..facts
        };
        self.paths.choose(facts, &self.endpoint);
        (args.moves, args.lead) = match self.paths.current().steps.0 {
            Steps::Overlapped { lead } => (Moves::Both, lead),
            Steps::Fused => (Moves::Both, 0),
            Steps::Separate => (Moves::Send, args.call.window.ring_chunks()),
        };
        let path = self.paths.current();
        (args.early_chunks, args.split) = (path.early_chunks, path.split);
        [args.portions, args.portion_tokens] = path.portions;
        args.staged_bytes = args.message_bytes * u32::from(path.stages);
        self.send(SendHalf::Dispatch(args), &plan.known)
    }

    /// Ends the call now, or leaves that to a later one.
    fn gather_if(&mut self, ends: bool, args: DispatchArgs, plan: &Plan) -> Result<()> {
        if ends {
            return self.gather(args, plan);
        }
        let serial = plan.serial;
        self.sent = Some(Sent::Dispatch { args, serial });
        Ok(())
    }

    pub(super) fn dispatch_args(
        &self,
        kind: u32,
        plan: PlanParts,
        options: u32,
        shape: [usize; 3],
    ) -> Result<DispatchArgs> {
        let (mut call, scale_words) = (
            self.call(kind, plan, options, shape)?,
            shape[2].div_ceil(4) as u32,
        );
        if kind == CALL_DISPATCH {
            call.window.packet_below = dispatch_packets(&call, scale_words, &self.endpoint.machine);
        }
        let slots = call.window.ranks * call.window.packet_below.saturating_sub(1) * plan.top_k;
        let message_bytes = message_bytes(call.row_bytes, scale_words);
        Ok(DispatchArgs {
            call,
            messages: call.window.shared.packets + 16 * u64::from(slots),
            message_bytes,
            message_stride: bytes_as_packets(message_bytes),
            scale_words,
            salt: self.endpoint.salt.wrapping_add((self.track as u32) << 27),
            ..DispatchArgs::default()
        })
    }

    /// The arguments of the send that `plan` awaits.
    pub(super) fn sent_dispatch(&self, plan: &Plan) -> Result<DispatchArgs> {
        match self.sent {
            Some(Sent::Dispatch { args, serial }) if serial == plan.serial => Ok(args),
            _ => Err(super::nothing_sent(
                "send_dispatch, send_redispatch or begin_dispatch with this plan",
            )),
        }
    }

    /// Places the dispatch that has been sent, unless that has been done, and has it report.
    pub(super) fn place_early(&mut self, args: DispatchArgs, serial: u64) -> Result<()> {
        if matches!(
            self.paths.current().plan.0,
            Planning::Reused | Planning::Early
        ) {
            return Ok(());
        }
        self.place_and_report(args, serial)
    }

    fn gather(&mut self, mut args: DispatchArgs, plan: &Plan) -> Result<()> {
        let path = self.paths.current();
        let (places, reuses) = (
            path.plan.0 == Planning::Counted,
            path.plan.0 == Planning::Reused,
        );
        if args.moves == Moves::Send {
            args.moves = Moves::Receive;
        }
        self.finish(&[
            (self.settles(), Work::SettleAbsent(&args.call)),
            (places && path.has_direct_ranks, Work::Unpack(&args)),
            (places, Work::Place(&args)),
            (path.plan.0 == Planning::AtOnce, Work::CountAndPlace(&args)),
            (true, Work::Move(&args)),
            (self.masks() && reuses, Work::ZeroAbsent(&args)),
        ])?;
        plan.mark_received();
        Ok(())
    }
}
