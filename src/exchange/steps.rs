//! What every call does once its arguments are checked: it asks for its path, and runs its steps.

use super::{Exchange, KnownSizes};
use crate::backend::{SendHalf, Work};
use crate::model::abi::*;
use crate::model::header::{COPIES, LATENCY, LAYOUT, TOP_K};
use crate::model::{Result, require};
use crate::network::TrackRelay;
use crate::path::{self, CallFacts, Messages, Path};

impl Exchange {
    /// What the steps of a call share. `options` are the call's own bits of the header.
    pub(super) fn call(
        &self,
        kind: u32,
        plan: PlanParts,
        options: u32,
        shape: [usize; 3],
    ) -> Result<Call> {
        let (window, machine) = (&self.window, &self.endpoint.machine);
        let (messages, _) = path::messages(
            window.mode,
            window.has_rings(),
            machine.nodes,
            machine.network,
            self.config.fixed_messages,
        );
        require!(
            messages != Messages::Exact || !self.device().is_capturing(),
            "between nodes, a call in throughput mode waits for the host, so no graph can hold it.\n\
             Set Config::fixed_messages on every rank, or use latency mode."
        );
        Ok(self.unchecked_call(kind, plan, options, shape))
    }

    /// The same for a call that has to do with copies of experts.
    pub(super) fn call_on_node(&self, plan: PlanParts, options: u32, tokens: usize) -> Call {
        self.unchecked_call(CALL_PLAN, plan, COPIES.of(true) | options, [tokens, 0, 0])
    }

    fn unchecked_call(&self, kind: u32, plan: PlanParts, options: u32, shape: [usize; 3]) -> Call {
        let (mut window, machine) = (self.window, &self.endpoint.machine);
        // Spread over all the bits, it cannot make up for plans whose ids differ in a few.
        window.shape ^= self.label.wrapping_mul(0x9e37_79b1);
        let [tokens, row_bytes, scale_bytes] = shape.map(|size| size as u32);
        let pass = if window.backward == 0 {
            0
        } else {
            FORM_BACKWARD
        };
        let mode = LATENCY.of(window.mode == Mode::Latency);
        if window.mode == Mode::Latency && kind != CALL_PLAN {
            window.direct_below = self.direct_below;
        }
        if matches!(kind, CALL_DISPATCH | CALL_REDISPATCH) {
            window.ring_tokens = path::outbox_tokens(&window, row_bytes, plan.top_k, machine);
        }
        let header = Header {
            form: kind | LAYOUT.of(plan.layout) | TOP_K.of(plan.top_k) | mode | pass | options,
            shape: (row_bytes / 16) | scale_bytes << Header::SCALES_SHIFT,
            tokens,
            ..Header::default()
        };
        Call {
            window,
            plan,
            header,
            row_bytes,
            ..Call::default()
        }
    }

    /// The facts that dispatch and combine both have.
    pub(super) fn facts_of(&self, call: &Call, whole: bool) -> CallFacts {
        CallFacts {
            kind: call.kind(),
            mode: call.window.mode,
            whole,
            sms: self.sms,
            // Asking the driver takes time, and on one node a graph changes nothing.
            capturing: call.window.nodes > 1 && self.device().is_capturing(),
            fixed_messages: self.config.fixed_messages,
            tokens: call.header.tokens,
            ring: call.window.has_rings().then(|| call.window.ring_chunks()),
            direct_below: call.window.direct_below,
            packet_below: call.window.packet_below,
            top_k: call.plan.top_k,
            row_bytes: call.row_bytes,
            local_experts: call.plan.local_experts,
            grouped: call.plan.grouped(),
            ..CallFacts::default()
        }
    }

    pub(super) fn run(&self, work: Work) -> Result<()> {
        let (device, path) = (self.device(), self.paths.current());
        let pool = self.relay().filter(|_| self.window.has_pool());
        // SAFETY: the arguments have been checked, and their memory is held.
        let stream = |relay: &TrackRelay, rows| unsafe {
            relay.stream(device, path, rows, self.known.messages())
        };
        match (pool, work) {
            (Some(relay), Work::Move(args)) => stream(relay, SendHalf::Dispatch(args))?,
            (Some(relay), Work::WholeCombine(args)) => stream(relay, SendHalf::Combine(args))?,
            _ => self.endpoint.run(device, path, work)?,
        }
        self.check_failure()
    }

    /// Runs a step that moves no token's row and crosses no network. It leaves the last path as it is.
    pub(super) fn run_on_node(&self, call: &Call, work: Work) -> Result<()> {
        let facts = CallFacts {
            kind: CALL_PLAN,
            ..self.facts_of(call, false)
        };
        let path = Path::choose(&facts, &self.endpoint.machine, &self.paths.tuning);
        self.endpoint.run(self.device(), &path, work)?;
        self.check_failure()
    }

    /// The same for a send half.
    pub(super) fn send_on_node(&self, call: &Call, work: Work) -> Result<()> {
        let placement = &self.endpoint.placement;
        placement.set_busy(self.track, true);
        (self.run_on_node(call, work)).inspect_err(|_| placement.set_busy(self.track, false))
    }

    /// Runs a send half, and starts what it does between nodes.
    pub(super) fn send(&mut self, send: SendHalf, known: &KnownSizes) -> Result<()> {
        if self.window.has_pool() {
            self.known = known.clone();
        }
        let (device, placement) = (self.device(), &self.endpoint.placement);
        placement.set_busy(self.track, true);
        let path = self.paths.current();
        let sent = match self.relay() {
            None => (send.steps(path)).try_for_each(|work| self.endpoint.run(device, path, work)),
            // SAFETY: the arguments have been checked, and their memory is held.
            Some(relay) => unsafe { relay.send(device, path, send, known.messages()) },
        };
        (self.check_failure().and(sent)).inspect_err(|_| placement.set_busy(self.track, false))
    }

    /// Runs those steps of a receive half that apply.
    pub(super) fn receive(&self, steps: &[(bool, Work)]) -> Result<()> {
        let mut steps = steps.iter().filter(|(applies, _)| *applies);
        let mut run = || steps.try_for_each(|&(_, work)| self.run(work));
        match self.relay() {
            None => run(),
            Some(relay) => relay.receive(self.device(), self.paths.current(), run),
        }
    }

    /// Runs the last steps of a call, and ends it.
    pub(super) fn finish(&mut self, steps: &[(bool, Work)]) -> Result<()> {
        let received = self.receive(steps);
        self.end_call();
        self.paths.log_if_new(self.rank());
        received
    }
}
