//! The order of a call whose rows pass through the relays' pools, once its routing has gone.
//!
//! Every rank sends a round, has it cross, and then receives it. With room for two, a round crosses
//! while the node receives the one before. Whatever a step waits for is earlier in that order.

use std::mem::offset_of;

use super::steps::{Known, TrackRelay, in_round};
use crate::backend::{RelayStep, SendHalf, Work};
use crate::device::Device;
use crate::memory;
use crate::model::Result;
use crate::model::abi::{PlanHead, RelayArgs, RelayParts, RoundStep};
use crate::path::{Path, SideStreamUse};

/// So many rounds count as one call towards how far the host may get ahead.
const ROUNDS_IN_A_CALL: u32 = 4;

impl TrackRelay {
    /// Stands for the one step that sends and receives all rows on a single node. A failure is left
    /// in the window's status.
    ///
    /// # Safety
    /// As for [`Backend::run`](crate::backend::Backend::run).
    pub unsafe fn stream(
        &self,
        device: &Device,
        path: &Path,
        rows: SendHalf,
        known: &Known,
    ) -> Result<()> {
        let (args, swaps) = self.args(path, rows);
        // SAFETY: the caller's promise.
        let run = |work: Work| unsafe { self.health.backend.run(device, path, work) };
        let step = |step, round| {
            run(Work::Round(
                rows,
                &RelayParts {
                    round,
                    step,
                    ..args.relay
                },
            ))
        };
        self.catch_up(device)?;
        step(RoundStep::Begin, 0)?;

        // The ranks of a node agree on the rounds. With exact messages another node may have more, in
        // which nothing crosses between the two.
        let sizes = self.exact_sizes(path, &args, known)?;
        let rounds = swaps.count(match sizes {
            // SAFETY: the caller's promise.
            Some(_) => unsafe { self.longest(device, &args, known) }?,
            None => u32::MAX,
        });
        // Where the streams may run one step at a time, all ranks must keep one order.
        let lag =
            (swaps.rounds.held - 1) * u32::from(path.side_stream.0 == SideStreamUse::Concurrent);
        let goes_on = |_: &u32| device.is_capturing() || !self.health.has_failed();
        for round in (0..rounds + lag).take_while(goes_on) {
            if round < rounds {
                let args = in_round(args, &swaps, false, round);
                step(RoundStep::Send, round)?;
                if !swaps.combining {
                    run(Work::Relay(RelayStep::Pack, &args))?;
                }
                self.side.mark(device, 0)?;
                self.catch_up(device)?;
                if (round + 1).is_multiple_of(ROUNDS_IN_A_CALL) {
                    self.admit(device)?;
                }
                self.side.follow(0)?;
                self.cross(path, args, sizes.map(|sizes| sizes.rows(&swaps, round)))?;
            }
            if lag == 0 || round == rounds {
                self.catch_up(device)?;
            }
            if let Some(landed) = round.checked_sub(lag) {
                step(RoundStep::Receive, landed)?;
            }
        }

        let mut last = RelayArgs {
            has_round: swaps.combining.into(),
            is_last: 1,
            ..args
        };
        last.relay.round = swaps.count(u32::MAX);
        self.side.mark(device, 0)?;
        self.side.follow(0)?;
        self.on_side(*path, RelayStep::Land, last)?;
        self.catch_up(device)?;
        step(RoundStep::End, 0)
    }

    /// The most tokens that any rank has. For a new plan it waits for the device.
    unsafe fn longest(&self, device: &Device, args: &RelayArgs, known: &Known) -> Result<u32> {
        if let Some(&longest) = known.longest.get() {
            return Ok(longest);
        }
        self.side.mark(device, 0)?;
        self.side.follow(0)?;
        self.await_side()?;
        let (mut longest, at) = (
            0,
            args.call.plan.head.0 + offset_of!(PlanHead, longest) as u64,
        );
        // SAFETY: the caller holds the plan.
        unsafe {
            memory::download(
                &self.side.device(),
                at,
                bytemuck::bytes_of_mut(&mut longest),
            )
        }?;
        Ok(*known.longest.get_or_init(|| longest))
    }
}
