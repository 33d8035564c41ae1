//! The order of a call's steps between nodes.
//!
//! The caller's stream sorts and packs. The side stream swaps the routing messages, and then the
//! rows in rounds, each of which it flags as it lands. So the network works while the node gathers
//! or gives back.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::Buffers;
use super::messages::sent_bytes;
use super::rounds::{Sizes, Swaps};
use super::side_stream::SideStream;
use super::transport::Transport;
use super::watchdog::Health;
use crate::backend::{RelayStep, SendHalf, Work};
use crate::device::Device;
use crate::model::abi::*;
use crate::model::{Error, Failure, Result, TransportInfo};
use crate::path::{Messages, Path, Rounds, SideStreamUse};
use crate::system::Interrupt;

impl<'a> SendHalf<'a> {
    /// What it does on its own node.
    pub fn steps(self, path: &Path) -> impl Iterator<Item = Work<'a>> {
        let (count, send) = match self {
            Self::Dispatch(args) => (Some(Work::Count(args)), Work::Move(args)),
            Self::Combine(args) => (None, Work::GiveBack(args)),
        };
        (count.filter(|_| path.counts()).into_iter()).chain(path.sends_first().then_some(send))
    }
}

/// What the host has read of one plan, so that later calls need not wait to read it again.
#[derive(Default)]
pub struct Known {
    pub(super) sizes: OnceLock<Sizes>,
    /// [`PlanHead::longest`].
    pub(super) longest: OnceLock<u32>,
}

/// One track's part of a [`Relay`](super::Relay).
pub struct TrackRelay {
    /// Its jobs use the buffers, so it is dropped first.
    pub(super) side: SideStream,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) health: Arc<Health>,
}

impl TrackRelay {
    pub fn transport(&self) -> &TransportInfo {
        self.transport.info()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.buffers.bytes_sent.load(Ordering::Relaxed)
    }

    /// Queues a send half on `device` and, unless they stream, all of the call's transfers on the side
    /// stream.
    ///
    /// # Safety
    /// As for [`Backend::run`](crate::backend::Backend::run).
    pub unsafe fn send(
        &self,
        device: &Device,
        path: &Path,
        send: SendHalf,
        known: &Known,
    ) -> Result<()> {
        let (args, swaps) = self.args(path, send);
        self.admit(device)?;
        // SAFETY: the caller's promise.
        let last_mark = unsafe { self.start(device, path, send) }?;
        let has_rows = args.call.kind() != CALL_PLAN && path.rounds.0 != Rounds::Pooled;
        // Late weights cross while the node gives back, since its relays need them to sum.
        let has_routing = path.rounds.0 == Rounds::One && has_rows && args.weighs == 0;
        if !has_routing {
            self.side.follow(0)?;
            let (is_last, swap) = ((!has_rows).into(), swaps.swap(true, None));
            self.cross(
                path,
                RelayArgs {
                    has_routing: 1,
                    is_last,
                    swap,
                    ..args
                },
                None,
            )?;
        }
        if !has_rows {
            return Ok(());
        }

        let sizes = self.exact_sizes(path, &args, known)?;
        let is_used = |&round: &u32| {
            sizes.is_none_or(|it| it.rows(&swaps, round).iter().any(|&rows| rows > 0))
        };
        let last = (0..swaps.count(u32::MAX)).rfind(is_used).unwrap_or(0);
        for round in 0..=last {
            let args = RelayArgs {
                has_routing: has_routing.into(),
                is_last: (round == last).into(),
                ..in_round(args, &swaps, has_routing, round)
            };
            self.side.follow(last_mark.min(round as usize + 1))?;
            self.cross(path, args, sizes.map(|sizes| sizes.rows(&swaps, round)))?;
        }
        Ok(())
    }

    /// Runs the steps of a receive half, and joins the side stream.
    pub fn receive(
        &self,
        device: &Device,
        path: &Path,
        step: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match path.side_stream.0 {
            SideStreamUse::InTurn => self.catch_up(device).and_then(|()| step()),
            SideStreamUse::Concurrent => step().and_then(|()| self.join(device)),
        }
    }

    pub fn join(&self, device: &Device) -> Result<()> {
        self.side.join(device)
    }

    /// The same, which on the CPU the caller can interrupt.
    pub(super) fn catch_up(&self, device: &Device) -> Result<()> {
        match device {
            Device::Cpu => self.await_side(),
            Device::Cuda(_) => self.join(device),
        }
    }

    pub fn args(&self, path: &Path, send: SendHalf) -> (RelayArgs, Swaps) {
        let mut args = RelayArgs {
            call: *send.call(),
            relay: self.buffers.layout.parts,
            ..RelayArgs::default()
        };
        match send {
            SendHalf::Dispatch(dispatch) => args.scale_words = dispatch.scale_words,
            SendHalf::Combine(combine) => {
                (args.row_type, args.buffers) = (combine.row_type, combine.buffers);
                (args.exact, args.weighs) =
                    (combine.every_row_crosses().into(), combine.relays_weigh);
                (args.weights, args.id_signs, args.id_words) =
                    (combine.weights, combine.id_signs, combine.id_words);
                args.has_gradients = (!combine.gradients.is_null()).into();
            }
        }
        let swaps = Swaps::new(&args, path.rounds.0);
        args.relay.rounds = swaps.rounds;
        (args, swaps)
    }

    /// Keeps the host from getting far ahead of the network.
    pub(super) fn admit(&self, device: &Device) -> Result<()> {
        let mut interrupt = Interrupt::new();
        match device.is_capturing() || self.side.admit_unless(|| interrupt.is_asked())? {
            true => Ok(()),
            false => Err(self.leave()),
        }
    }

    /// Queues the steps of the caller's stream, and returns its last mark. The routing messages may
    /// go at mark 0, and a round at the mark after its number.
    unsafe fn start(&self, device: &Device, path: &Path, send: SendHalf) -> Result<usize> {
        let (args, swaps) = &self.args(path, send);
        // SAFETY: the caller's promise.
        let run = |work: Work| unsafe { self.health.backend.run(device, path, work) };
        run(Work::Relay(RelayStep::Open, args))?;
        if swaps.combining {
            run(Work::Relay(RelayStep::Sort, args))?;
            self.side.mark(device, 0)?;
            send.steps(path).try_for_each(run)?;
            // Collect waits for give back, which in latency mode it could keep from the SMs.
            let takes_turns = path.side_stream.0 == SideStreamUse::InTurn;
            self.side.mark(device, 1)?;
            return Ok(takes_turns.into());
        }
        // These wait for the readers of what the side stream will write.
        send.steps(path).try_for_each(run)?;
        run(Work::Relay(RelayStep::Sort, args))?;
        self.side.mark(device, 0)?;
        let rounds = swaps.count(args.call.header.tokens * u32::from(path.sends_first()));
        for round in 0..rounds {
            run(Work::Relay(
                RelayStep::Pack,
                &in_round(*args, swaps, false, round),
            ))?;
            self.side.mark(device, round as usize + 1)?;
        }
        Ok(rounds as usize)
    }

    /// Queues a swap on the side stream, with the steps around it. Exact messages have so many `rows`.
    pub(super) fn cross(&self, path: &Path, args: RelayArgs, rows: Option<Vec<u32>>) -> Result<()> {
        let combines = args.call.kind() == CALL_COMBINE;
        if combines && args.has_round != 0 {
            self.on_side(*path, RelayStep::Collect, args)?;
        }
        match path.posts {
            true => self.on_side(*path, RelayStep::Post, args)?,
            false => self.transfer(*path, args, rows)?,
        }
        if combines || args.has_routing & args.has_round == 0 {
            return self.on_side(*path, RelayStep::Land, args);
        }
        // The routing says where the rows go.
        self.on_side(
            *path,
            RelayStep::Land,
            RelayArgs {
                has_round: 0,
                is_last: 0,
                ..args
            },
        )?;
        self.on_side(
            *path,
            RelayStep::Land,
            RelayArgs {
                has_routing: 0,
                ..args
            },
        )
    }

    pub(super) fn on_side(&self, path: Path, step: RelayStep, args: RelayArgs) -> Result<()> {
        let health = self.health.clone();
        // SAFETY: these steps use only the window and this track's buffers, which outlive the side
        // stream.
        (self.side)
            .run(move |side| unsafe { health.backend.run(side, &path, Work::Relay(step, &args)) })
    }

    fn transfer(&self, path: Path, args: RelayArgs, rows: Option<Vec<u32>>) -> Result<()> {
        let (transport, health, buffers) = (
            self.transport.clone(),
            self.health.clone(),
            self.buffers.clone(),
        );
        self.side.run(move |side| {
            // After a failure the steps do nothing, so what would be sent is stale. A GPU's are only queued here.
            if *side == Device::Cpu && health.has_failed() {
                return Ok(());
            }
            let rows = match path.messages.0 {
                // SAFETY: the side stream has followed the sort, and lands only between its swaps.
                Messages::Trimmed if args.has_round != 0 => unsafe { Sizes::read(side, &args) }?
                    .rows(&Swaps::new(&args, path.rounds.0), args.relay.round),
                _ => rows.unwrap_or_default(),
            };
            let transfers = buffers.layout.transfers(&args.swap, path.messages.0, &rows);
            (buffers.bytes_sent).fetch_add(sent_bytes(&transfers), Ordering::Relaxed);
            // SAFETY: the transfers name only this track's buffers, which outlive the side stream.
            unsafe { transport.swap(side, &transfers, &|| health.has_failed()) }
                .inspect_err(|error| health.await_verdict(error.clone()))
        })
    }

    /// Ends the exchange, because the caller has interrupted a wait.
    fn leave(&self) -> Error {
        let rank = self.health.rank;
        (self.health.backend).fail(rank, Failure::new(FAILED_LEFT, rank, rank).pack());
        Error::left(rank)
    }

    /// Waits on the host until the side stream is idle.
    pub(super) fn await_side(&self) -> Result<()> {
        let mut interrupt = Interrupt::new();
        match self.side.wait_unless(|| interrupt.is_asked())? {
            true => Ok(()),
            false => Err(self.leave()),
        }
    }

    /// What the messages hold, if the host must know. For a new plan it waits for the routing messages.
    pub(super) fn exact_sizes<'a>(
        &self,
        path: &Path,
        args: &RelayArgs,
        known: &'a Known,
    ) -> Result<Option<&'a Sizes>> {
        if path.messages.0 != Messages::Exact {
            return Ok(None);
        }
        if known.sizes.get().is_none() {
            self.await_side()?;
            // SAFETY: the side stream is idle, and has followed the sort.
            let _ = known
                .sizes
                .set(unsafe { Sizes::read(&self.side.device(), args) }?);
        }
        Ok(known.sizes.get())
    }
}

/// The arguments for one round of a call.
pub(super) fn in_round(
    mut args: RelayArgs,
    swaps: &Swaps,
    has_routing: bool,
    round: u32,
) -> RelayArgs {
    (args.has_round, args.relay.round, args.swap) =
        (1, round, swaps.swap(has_routing, Some(round)));
    args
}
