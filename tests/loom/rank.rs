//! One rank's calls, as an exchange hands them to the back end. A token has one expert.

use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;

use crate::backend::{Work, cpu};
use crate::model::Error;
use crate::model::Failure;
use crate::model::abi::*;
use crate::node::{MAX_TOKENS, Node, ROW_BYTES, STRIDE, address};
use crate::sync;

const MAX_RANKS: usize = 3;
/// Rows, and arrivals. Most tokens of a long call have no expert.
const CAPACITY: usize = MAX_TOKENS;

/// One value, repeated.
type Row = [f32; ROW_BYTES / 4];

struct Plan {
    head: [PlanHead; 1],
    tokens: [u32; MAX_RANKS],
    per_rank: [u32; MAX_RANKS],
    per_expert: [u32; 1],
    starts: [u32; 4],
    origins: [u32; CAPACITY],
    routes: [u32; STRIDE + CAPACITY],
    weights: [f32; STRIDE + CAPACITY],
    rows: [u32; STRIDE + CAPACITY],
}

pub struct Rank {
    pub index: usize,
    pub window: Window,
    pub in_place: bool,
    node: Rc<Node>,
    plan: Box<Plan>,
    /// In the last dispatch.
    tokens: usize,
}

// SAFETY: loom runs all threads of a model on one real thread.
unsafe impl Send for Rank {}

impl Rank {
    pub fn new(node: Rc<Node>, index: usize) -> Self {
        Self {
            index,
            window: node.windows[index],
            node,
            // SAFETY: it is all numbers.
            plan: Box::new(unsafe { std::mem::zeroed() }),
            tokens: 0,
            in_place: false,
        }
    }

    pub fn dispatch(&mut self, tokens: &[(f32, i32)]) -> Result<Vec<f32>, Error> {
        self.send_dispatch(tokens)?;
        self.receive_dispatch()
    }

    /// Sends each token's value to the rank beside it.
    pub fn send_dispatch(&mut self, tokens: &[(f32, i32)]) -> Result<(), Error> {
        self.count(tokens)?;
        self.move_rows(tokens, Moves::Send, 0).map(drop)
    }

    /// The values that came here.
    pub fn receive_dispatch(&mut self) -> Result<Vec<f32>, Error> {
        let call = self.call(CALL_DISPATCH);
        self.settle_absent(&call)?;
        self.place()?;
        self.move_rows(&[], Moves::Receive, 0)
    }

    pub fn count(&mut self, tokens: &[(f32, i32)]) -> Result<(), Error> {
        let mut ids = Vec::from_iter(tokens.iter().map(|token| token.1));
        self.tokens = tokens.len();
        let call = self.call(CALL_DISPATCH);
        self.run(Work::Count(&DispatchArgs {
            call,
            ids: Ptr::new(address(&mut ids)),
            id_type: TYPE_I32,
            ..DispatchArgs::default()
        }))
    }

    pub fn place(&mut self) -> Result<(), Error> {
        let call = self.call(CALL_DISPATCH);
        self.run(Work::Place(&DispatchArgs {
            call,
            ..DispatchArgs::default()
        }))
    }

    pub fn move_rows(
        &mut self,
        tokens: &[(f32, i32)],
        moves: Moves,
        lead: u32,
    ) -> Result<Vec<f32>, Error> {
        let values = Vec::from_iter(tokens.iter().map(|token| token.0));
        let (call, mut sent, mut received) = (self.call(CALL_DISPATCH), rows(&values), rows(&[]));
        self.run(Work::Move(&DispatchArgs {
            call,
            rows: Ptr::new(address(&mut sent)),
            out_rows: Ptr::new(address(&mut received)),
            messages: self.window.shared.packets + self.slot_packets(self.window.ranks),
            message_stride: bytes_as_packets(ROW_BYTES as u32),
            moves,
            lead,
            ..DispatchArgs::default()
        }))?;
        Ok(values_of(&received[..self.plan.head[0].rows as usize]))
    }

    /// Gives back while it sums, so many chunks ahead.
    pub fn whole_combine(&mut self, values: &[f32], lead: u32) -> Result<Vec<f32>, Error> {
        let (mut args, mut sent, mut sums) = (self.combine_args(), rows(values), rows(&[]));
        args.rows = Ptr::new(address(&mut sent));
        (args.out_rows, args.lead) = (Ptr::new(address(&mut sums)), lead * CHUNK);
        self.run(Work::WholeCombine(&args))?;
        Ok(values_of(&sums[..self.tokens]))
    }

    pub fn combine(&mut self, values: &[f32]) -> Result<Vec<f32>, Error> {
        self.send_combine(values)?;
        self.receive_combine()
    }

    /// Gives back a value for each row of the last dispatch.
    pub fn send_combine(&mut self, values: &[f32]) -> Result<(), Error> {
        let (mut args, mut sent) = (self.combine_args(), rows(values));
        (args.rows, args.call.capacity) = (Ptr::new(address(&mut sent)), values.len() as u32);
        if self.in_place {
            self.run(Work::Control(&ControlArgs::new(
                ControlStep::Borrow,
                self.window,
            )))?;
            let lent = Ptr::<Row>::new(self.window.own.0 + self.window.shared.lent);
            // SAFETY: the region has a row for each token, and has just been borrowed.
            unsafe { sync::copy(sent.as_ptr(), lent.at(0), values.len()) };
        }
        self.run(Work::GiveBack(&args))
    }

    /// The values that came back for this rank's tokens.
    pub fn receive_combine(&mut self) -> Result<Vec<f32>, Error> {
        let (mut args, mut sums) = (self.combine_args(), rows(&[]));
        args.out_rows = Ptr::new(address(&mut sums));
        self.settle_absent(&args.call)?;
        self.run(Work::Reduce(&ReduceArgs {
            combine: args,
            ..ReduceArgs::default()
        }))?;
        Ok(values_of(&sums[..self.tokens]))
    }

    /// Runs the step with this `WITHDRAW_` value, for one call.
    pub fn withdraw(&self, kind: u32) -> Result<(), Error> {
        self.run(Work::Control(&ControlArgs {
            kind,
            refusals: 1,
            ..ControlArgs::new(ControlStep::Withdraw, self.window)
        }))
    }

    /// As a new placement does behind a graph's back.
    pub fn set_local_experts(&self, experts: u32) {
        let state = self.window.local.state;
        // SAFETY: the state is this rank's alone.
        unsafe { (*state.at(0)).local_experts = experts };
    }

    pub fn mask(&self, rank: u32) -> Result<(), Error> {
        self.run(Work::Control(&ControlArgs {
            rank,
            ..ControlArgs::new(ControlStep::Mask, self.window)
        }))
    }

    fn settle_absent(&self, call: &Call) -> Result<(), Error> {
        match self.window.dead_ranks {
            DeadRanks::Mask => self.run(Work::SettleAbsent(call)),
            DeadRanks::Fail => Ok(()),
        }
    }

    fn run(&self, work: Work) -> Result<(), Error> {
        // SAFETY: the addresses are the node's, the plan's and the running call's.
        unsafe { cpu::run(&self.node.doorbells, work) };
        match self.node.statuses[self.index].failure.load(Acquire) {
            0 => Ok(()),
            failure => Err(Failure::unpack(failure).into()),
        }
    }

    /// The bytes of the packets that come before the rows.
    fn slot_packets(&self, homes: u32) -> u64 {
        u64::from(16 * homes * self.window.packet_below.saturating_sub(1))
    }

    fn combine_args(&mut self) -> CombineArgs {
        let shared = self.window.shared;
        CombineArgs {
            packets: shared.packets + shared.packet_bytes + self.slot_packets(1),
            packet_stride: bytes_as_packets(ROW_BYTES as u32),
            call: self.call(CALL_COMBINE),
            row_type: TYPE_F32,
            buffers: 1,
            in_place: self.in_place.into(),
            flags_tokens: (!self.in_place).into(),
            ..CombineArgs::default()
        }
    }

    fn call(&mut self, kind: u32) -> Call {
        let plan = &mut self.plan;
        Call {
            window: self.window,
            plan: PlanParts {
                head: Ptr::new(address(&mut plan.head)),
                tokens: Ptr::new(address(&mut plan.tokens)),
                per_rank: Ptr::new(address(&mut plan.per_rank)),
                per_expert: Ptr::new(address(&mut plan.per_expert)),
                starts: Ptr::new(address(&mut plan.starts)),
                origins: Ptr::new(address(&mut plan.origins)),
                routes: Ptr::new(address(&mut plan.routes)),
                weights: Ptr::new(address(&mut plan.weights)),
                rows: Ptr::new(address(&mut plan.rows)),
                stride: STRIDE as u32,
                arrived: STRIDE as u32,
                room: CAPACITY as u32,
                top_k: 1,
                local_experts: 1,
                layout: LAYOUT_BY_RANK,
                ..PlanParts::default()
            },
            header: Header {
                form: kind,
                tokens: self.tokens as u32,
                ..Header::default()
            },
            row_bytes: ROW_BYTES as u32,
            capacity: CAPACITY as u32,
            ..Call::default()
        }
    }
}

/// There is always room for the most rows, so a step that goes too far fails only its test.
fn rows(values: &[f32]) -> Vec<Row> {
    let value = |row| values.get(row).copied().unwrap_or(0.0);
    (0..CAPACITY)
        .map(|row| [value(row); ROW_BYTES / 4])
        .collect()
}

fn values_of(rows: &[Row]) -> Vec<f32> {
    rows.iter().map(|row| row[0]).collect()
}
