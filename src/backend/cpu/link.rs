//! Flags and headers. `kernels/common/signal.cuh` is the same for the GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Doorbell, slice};
use crate::backend::{RelayStep, Work};
use crate::model::abi::*;
use crate::model::{Failure, LiveStatus, header};
use crate::system::sync::{self, AtomicU64};

/// The step stopped, and the window's status says why.
pub struct Stopped;
pub type Outcome = Result<(), Stopped>;

/// One step's connection to the windows of its node.
pub struct Link<'a> {
    pub window: &'a Window,
    pub rank: usize,
    pub ranks: usize,
    /// The number of this call.
    pub epoch: u64,
    pub combining: bool,
    pub locations: &'a [Location],
    pub doorbells: &'a [Doorbell],
}

impl<'a> Link<'a> {
    /// # Safety
    /// The window of `work` must be live, and have been set up.
    pub unsafe fn new(doorbells: &'a [Doorbell], work: Work<'a>) -> Self {
        let (_, window, call) = work.parts();
        let (rank, ranks) = (window.rank as usize, window.ranks as usize);
        // SAFETY: the caller's promise. Nothing changes the locations, and a relay's epoch is written
        // before the call reaches its side stream.
        unsafe {
            let epoch = match work {
                Work::Relay(step, args) if step != RelayStep::Open => {
                    (*args.relay.state.at(0)).epoch
                }
                _ => (*window.local.state.at(0)).epoch + 1,
            };
            Self {
                window,
                rank,
                ranks,
                epoch,
                // Borrowing waits for the readers of the last combine.
                combining: matches!(work, Work::Control(args) if args.step == ControlStep::Borrow)
                    || call.map(Call::kind) == Some(CALL_COMBINE),
                locations: slice(window.local.locations, 0, ranks),
                doorbells,
            }
        }
    }

    /// A part of a neighbour's window, or of any rank's area.
    pub fn part<T>(&self, rank: usize, offset: u64) -> Ptr<T> {
        assert!(rank < self.ranks);
        // SAFETY: set-up wrote an address for each rank.
        Ptr::new(unsafe { *self.window.local.peers.at(rank) }.0 + offset)
    }

    /// The ranks of this node.
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(|&rank| self.holder(rank) == rank)
    }

    pub fn holder(&self, rank: usize) -> usize {
        self.locations[rank].holder as usize
    }

    /// Whether this call goes without `rank`.
    pub fn is_absent(&self, rank: usize) -> bool {
        self.word_in(self.window.local.absent, rank).load(Relaxed) != 0
    }

    pub fn ring_all(&self) {
        self.neighbours()
            .for_each(|peer| self.doorbells[peer].ring());
    }

    pub fn wait_for_counts(&self, home: usize) -> Outcome {
        let flag = self.word(self.rank, self.window.shared.counted, home);
        self.wait_for(flag, self.epoch, home)
    }

    pub fn wait_for(&self, word: &AtomicU64, wanted: u64, peer: usize) -> Outcome {
        self.wait(peer, self.send_step(), false, || {
            word.load(Acquire) >= wanted
        })
    }

    /// Waits until every neighbour has finished the last call that used this call's regions.
    pub fn wait_for_readers(&self) -> Outcome {
        let (state, step) = (self.state(), self.receive_step());
        let last = match self.combining {
            // In another shape, either kind of call may have used them.
            _ if state.shape != self.window.shape => state.last_combine.max(state.last_dispatch),
            true => state.last_combine,
            false => state.last_dispatch,
        };
        self.neighbours().try_for_each(|peer| {
            let done = self.word(self.rank, self.window.shared.done, peer);
            self.wait(peer, step, true, || done.load(Acquire) >= last)
        })
    }

    /// Starts a send half: checks the plan, waits for the regions, and says what is coming.
    pub fn begin_send(&self, call: &Call) -> Outcome {
        if call.is_fresh() {
            let (before, now) = (call.plan.local_experts, self.state().local_experts);
            self.require(
                before == now || !self.window.is_placed(),
                FAILED_PLACEMENT,
                now << 16 | before,
            )?;
        } else {
            self.require(self.head(call).id != 0, FAILED_NO_PLAN, 0)?;
        }
        if self.combining {
            self.check_capacity(call)?;
        }
        self.wait_for_readers()?;
        self.send_header(self.rank, self.header(call));
        Ok(())
    }

    /// This rank's header as it travels.
    pub fn header(&self, call: &Call) -> Header {
        let plan = match call.is_fresh() {
            true => self.state().placement,
            false => self.head(call).id,
        };
        Header {
            refusals: self.refusals(),
            plan: plan ^ self.window.shape,
            ..call.header
        }
    }

    /// A header on its way to another node, or back from that. A node moves copies of experts by itself,
    /// so it could be some calls ahead, and its headers then differ.
    pub fn mixed_with_epoch(&self, header: Header) -> Header {
        let plan = header.plan ^ (self.epoch as u32) << 16;
        Header { plan, ..header }
    }

    pub fn send_header(&self, writer: usize, header: Header) {
        for peer in self.neighbours() {
            for (index, word) in header.words().into_iter().enumerate() {
                self.header_word(peer, writer, index)
                    .store(self.tag() << 32 | u64::from(word), Release);
            }
            self.doorbells[peer].ring();
        }
    }

    pub fn read_header(&self, peer: usize) -> Result<Header, Stopped> {
        let load = || -> [u64; HEADER_WORDS as usize] {
            std::array::from_fn(|index| self.header_word(self.rank, peer, index).load(Acquire))
        };
        let arrived = || load().iter().all(|word| word >> 32 == self.tag());
        self.wait(peer, self.send_step(), true, arrived)?;
        let [refusals, form, shape, plan, tokens] = load().map(|word| word as u32);
        Ok(Header {
            refusals,
            form,
            shape,
            plan,
            tokens,
        })
    }

    /// Starts a receive half: waits for every rank's header, and returns their token counts.
    pub fn begin_receive(&self, call: &Call) -> Result<Vec<u32>, Stopped> {
        let tokens_of = |peer| match self.is_absent(peer) {
            true => Ok(0),
            false => self.check_header(call, peer),
        };
        (0..self.ranks).map(tokens_of).collect()
    }

    /// The same for one rank.
    pub fn check_header(&self, call: &Call, peer: usize) -> Result<u32, Stopped> {
        let (ours, theirs) = (self.header(call).words(), self.read_header(peer)?);
        match header::compare(&ours[..AGREED_WORDS as usize], &theirs.words()) {
            None => Ok(theirs.tokens),
            Some(other) => Err(self.spread(Failure::between(self.rank, peer, other).pack())),
        }
    }

    /// Ends a receive half, and with it the call.
    pub fn end_receive(&self, call: &Call) {
        self.clear_packets();
        let state = self.state_address();
        // SAFETY: only this track's steps use these words, and they run one at a time.
        unsafe {
            ((*state).epoch, (*state).shape) = (self.epoch, self.window.shape);
            match self.combining {
                true => ((*state).last_combine, (*state).combines) = (self.epoch, self.calls() + 1),
                false => {
                    ((*state).last_dispatch, (*state).dispatches) = (self.epoch, self.calls() + 1)
                }
            }
        }
        self.tell_all(self.window.shared.done, self.epoch);
        for peer in 0..self.ranks {
            let waited = (self.word_in(self.window.local.waited, peer)).swap(0, Relaxed);
            if !call.waits.is_null() {
                // SAFETY: the exchange checked that there is a total for each rank.
                unsafe { *call.waits.at(peer) = (*call.waits.at(peer)).wrapping_add(waited) };
            }
        }
    }

    /// The same for a dispatch or a plan call, which makes a new plan fit for use.
    pub fn end_dispatch(&self, args: &DispatchArgs) {
        if args.call.is_fresh() {
            let id = args.salt.wrapping_add(self.epoch as u32) << 1 | 1;
            // SAFETY: the exchange holds the plan for the length of the step.
            unsafe { (*args.call.plan.head.at(0)).id = id };
        }
        self.end_receive(&args.call);
    }

    pub fn withdraw(&self, args: &ControlArgs) -> Outcome {
        let refusals = self.refusals().wrapping_add(args.refusals);
        let withdrawal = match args.kind {
            WITHDRAW_LEAVE => LEFT,
            WITHDRAW_REFUSE => {
                // SAFETY: between calls no other step of this track runs.
                unsafe { (*self.state_address()).refusals = refusals };
                header::withdrawal(self.epoch, refusals)
            }
            WITHDRAW_REFUSE_NEXT => header::withdrawal(self.epoch + 1, refusals),
            _ => {
                self.end_receive(&Call::default());
                return Ok(());
            }
        };
        if self.status().withdrawal.load(Relaxed) != LEFT {
            self.tell_all(self.window.shared.withdrawals, withdrawal);
            self.status().withdrawal.store(withdrawal, Release);
        }
        Ok(())
    }

    pub fn check_capacity(&self, call: &Call) -> Outcome {
        let rows = self.head(call).rows;
        self.require(rows <= call.capacity, FAILED_TOO_SMALL, rows)
    }

    /// Leaves a bad id for the host, unless it has yet to read an earlier one.
    pub fn report_bad_id(&self, token: usize, id: i64) {
        let status = self.status();
        if status.bad_token.load(Acquire) == 0 {
            status.bad_id.store(id, Relaxed);
            status.bad_token.store(token as u64 + 1, Release);
        }
    }

    pub fn status(&self) -> &LiveStatus {
        // SAFETY: the status lives as long as the window, and is only used atomically.
        unsafe { &*self.window.status.at(0).cast() }
    }

    pub fn word(&self, rank: usize, offset: u64, index: usize) -> &AtomicU64 {
        self.word_in(self.part(rank, offset), index)
    }

    pub fn word_in(&self, words: Ptr<u64>, index: usize) -> &AtomicU64 {
        // SAFETY: these words live as long as the window, and are only used atomically.
        unsafe { sync::word(words.at(index)) }
    }

    pub fn require(&self, condition: bool, cause: u32, detail: u32) -> Outcome {
        if condition {
            Ok(())
        } else {
            Err(self.fail(cause, 0, self.rank, detail))
        }
    }

    pub fn tell_all(&self, words: u64, value: u64) {
        for peer in self.neighbours() {
            self.word(peer, words, self.rank).store(value, Release);
            self.doorbells[peer].ring();
        }
    }

    pub fn receive_step(&self) -> u32 {
        if self.combining {
            STEP_REDUCE
        } else {
            STEP_GATHER
        }
    }

    pub fn send_step(&self) -> u32 {
        if self.combining {
            STEP_GIVE_BACK
        } else {
            STEP_PUBLISH
        }
    }

    /// Headers alternate between two places, so 31 bits of the epoch tell a new one from an old.
    fn tag(&self) -> u64 {
        self.epoch & 0x7fff_ffff | 0x8000_0000
    }

    fn header_word(&self, reader: usize, writer: usize, index: usize) -> &AtomicU64 {
        let header = self.epoch as usize % 2 * self.ranks + writer;
        let index = header * HEADER_WORDS as usize + index;
        self.word(reader, self.window.shared.headers, index)
    }

    /// Those of this call's kind before it.
    pub fn calls(&self) -> u64 {
        let state = self.state();
        if self.combining {
            state.combines
        } else {
            state.dispatches
        }
    }

    pub fn refusals(&self) -> u32 {
        // SAFETY: this changes only between calls.
        unsafe { (*self.state_address()).refusals }
    }

    fn state(&self) -> State {
        // SAFETY: only this track's steps write its state while it is in a call.
        unsafe { *self.state_address() }
    }

    fn state_address(&self) -> *mut State {
        self.window.local.state.at(0)
    }

    pub fn head(&self, call: &Call) -> PlanHead {
        // SAFETY: the exchange holds the plan for the length of the step.
        unsafe { *call.plan.head.at(0) }
    }
}
