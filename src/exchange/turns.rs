//! A call that fails still takes its turn, so that no call is ever paired with a peer's next one.
//!
//! Each rank counts its refusals on the device, and every header carries the count. If all ranks
//! refuse a call the counts stay equal. If only some do, the next header ends the exchange.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Exchange, Sent};
use crate::backend::Work;
use crate::device::Device;
use crate::memory::Tensor;
use crate::model::abi::*;
use crate::model::{Dtype, Error, Result};

/// What a call that fails after its send adds to the count. It has taken an epoch, so it must not
/// make up for a peer's refusal of the call after it.
const SPOILED: u32 = 1 << 16;

#[derive(Default)]
pub struct Refusals {
    /// The calls that have failed on this rank.
    calls: AtomicU32,
    /// What to add to the count once the call that has been sent has ended.
    owed: AtomicU32,
}

impl Exchange {
    /// Uses up the turn of this rank's next call, as ferry does when it refuses the arguments. If
    /// every rank refuses that call the exchange lives on. Otherwise it ends with
    /// [`Error::Refused`].
    pub fn refuse(&self) {
        self.count_refusal(1);
    }

    /// Gives up the call whose send half was the last, if any. As with [`refuse`](Self::refuse), the
    /// exchange lives on only if every rank does.
    pub fn abandon(&mut self) {
        let ended = match self.sent {
            None => return,
            Some(Sent::Combine { args, dtype, .. }) => self.reduce_unseen(args, dtype),
            Some(sent) => {
                let mut skip = self.withdraw_args(WITHDRAW_SKIP_GATHER, 0);
                if let Sent::Fetch(args) = sent {
                    // The next call must know which regions this one has used.
                    skip.window = args.call.window;
                }
                let skipped = self.receive(&[(true, Work::Control(&skip))]);
                self.end_call();
                skipped
            }
        };
        match ended {
            Ok(()) => self.count_refusal(SPOILED),
            // A masked rank may yet be taken back.
            Err(error) if error.ends_exchange() => {}
            Err(_) => self.leave_on(self.device()),
        }
    }

    /// How many calls have used up their turn by failing. By it a binding with checks of its own
    /// tells whether an error has done so yet.
    pub fn refusals(&self) -> u32 {
        self.refusals.calls.load(Relaxed)
    }

    /// Checks the arguments of a send, and takes the call's turn if they are refused.
    pub(super) fn prepare<T>(&self, check: impl FnOnce() -> Result<T>) -> Result<T> {
        (self.check_idle().and_then(|()| check())).inspect_err(|_| self.refuse())
    }

    /// Follows the last step of a receive half.
    pub(super) fn end_call(&mut self) {
        self.sent = None;
        self.endpoint.placement.set_busy(self.track, false);
        match std::mem::take(self.refusals.owed.get_mut()) {
            0 => {}
            owed => self.withdraw(self.device(), WITHDRAW_REFUSE, owed),
        }
    }

    /// Forgets a send that was not received, and the refusals that came after it.
    pub(super) fn forget_call(&mut self) {
        (*self.refusals.owed.get_mut(), self.reported) = (0, None);
        self.end_call();
    }

    /// Reports a bad id after a call. A caller that catches that is likely to skip the next ones.
    pub(super) fn report_bad_id(&self) -> Result<()> {
        (self.take_bad_id()).inspect_err(|_| self.count_refusal(SPOILED))
    }

    pub(super) fn take_bad_id(&self) -> Result<()> {
        let status = self.endpoint.status(self.track);
        let Some(token) = status.bad_token.load(Acquire).checked_sub(1) else {
            return Ok(());
        };
        let id = status.bad_id.load(Relaxed);
        status.bad_token.store(0, Release);
        let (rank, experts) = (self.rank(), self.config.experts);
        Err(Error::BadId {
            rank,
            token: token as usize,
            id,
            experts,
        })
    }

    /// Tells the peers that this track makes no more calls.
    pub(super) fn leave_on(&self, device: &Device) {
        self.withdraw(device, WITHDRAW_LEAVE, 0);
    }

    /// A graph that is being captured gets the refusal in the call's place, and replays it.
    fn count_refusal(&self, amount: u32) {
        self.refusals.calls.fetch_add(1, Relaxed);
        if self.endpoint.status(self.track).failure.load(Acquire) != 0 {
            return;
        }
        match self.sent {
            None => self.withdraw(self.device(), WITHDRAW_REFUSE, amount),
            // Peers would take a withdrawal to mean that these rows never come.
            Some(Sent::Dispatch { .. }) if !self.paths.current().sends_first() => {
                self.refusals.owed.fetch_add(amount, Relaxed);
            }
            // The receive half still needs the count that its send had.
            Some(_) => {
                let owed = self.refusals.owed.fetch_add(amount, Relaxed);
                self.withdraw(
                    self.device(),
                    WITHDRAW_REFUSE_NEXT,
                    owed.wrapping_add(amount),
                );
            }
        }
    }

    fn withdraw(&self, device: &Device, kind: u32, refusals: u32) {
        // If even this fails the device runs nothing more, and the peers' deadlines end their waits.
        let _ = (self.endpoint).run(
            device,
            self.paths.current(),
            Work::Control(&self.withdraw_args(kind, refusals)),
        );
    }

    fn withdraw_args(&self, kind: u32, refusals: u32) -> ControlArgs {
        ControlArgs {
            kind,
            refusals,
            ..ControlArgs::new(ControlStep::Withdraw, self.window)
        }
    }

    /// The return buffers are free only once every peer has written them, which takes a reduce to know.
    fn reduce_unseen(&mut self, mut args: CombineArgs, dtype: Dtype) -> Result<()> {
        let values = args.call.row_bytes as usize / dtype.size();
        let sums = Tensor::unset(
            self.device(),
            dtype,
            [args.call.header.tokens as usize, values],
        )?;
        args.out_rows = Ptr::new(sums.address());
        self.reduce(&args)
    }
}
