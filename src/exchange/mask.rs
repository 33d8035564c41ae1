//! Carrying on without dead ranks.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use bytemuck::pod_read_unaligned;

use super::Exchange;
use crate::backend::Work;
use crate::group::{Group, Stage};
use crate::memory::{self, ViewMut};
use crate::model::abi::{ControlArgs, ControlStep, State};
use crate::model::{DeadRanks, Dtype, Result, check_rank, require};
use crate::system::resolve_timeout;

impl Exchange {
    /// Writes one I32 for each rank: 1 if it is masked, and else 0. It runs in the device's order.
    /// All tracks share the mask, and it is all zeros without
    /// [`Config::mask_dead_ranks`](crate::Config::mask_dead_ranks).
    pub fn masked<'a>(&mut self, out: impl Into<ViewMut<'a>>) -> Result<()> {
        self.check_failure()?;
        let (out, ranks, device) = (Some(out.into()), self.ranks(), self.device().clone());
        let mut hold = self.hold(&device);
        self.run(Work::Control(&ControlArgs {
            out: hold.write_list("the mask", out, &[Dtype::I32], ranks)?,
            ..ControlArgs::new(ControlStep::Mask, self.window)
        }))
    }

    /// Masks another rank now, on every rank, without waiting for it to be late.
    pub fn mask(&mut self, rank: usize) -> Result<()> {
        self.check_failure()?;
        self.check_masking()?;
        check_rank(rank, self.ranks())?;
        require!(rank != self.rank(), "rank {rank} cannot mask itself.");
        if let Some(relay) = &self.endpoint.own.relay {
            relay.mask(rank);
            return Ok(());
        }
        self.run(Work::Control(&ControlArgs {
            rank: rank as u32,
            ..ControlArgs::new(ControlStep::Mask, self.window)
        }))
    }

    /// Takes the masked ranks back. Every rank must call this, the masked ones too, and on each of
    /// its tracks before any makes another call. It waits for the device and for all ranks.
    ///
    /// Graphs stay valid. A send that was not received is forgotten, and a plan serves only if
    /// every rank took part in its dispatch.
    pub fn unmask_all(&mut self, group: &Group) -> Result<()> {
        self.check_masking()?;
        require!(
            (group.rank(), group.ranks()) == (self.rank(), self.ranks()),
            "{group:?} is not the group of {self:?}."
        );
        require!(
            !self.device().is_capturing(),
            "ranks cannot be unmasked while a graph is being captured."
        );
        let timeout = resolve_timeout(self.timeout)?;
        let stage = Stage { group, timeout };
        let mut restart = || {
            let (_, turns) = stage.share(self.last_turn(), |&turn| turn)?;
            let latest = |all: (u64, u32), one: &(u64, u32)| (all.0.max(one.0), all.1.max(one.1));
            let (epoch, refusals) = turns.iter().fold((0, 0), latest);
            // A masked rank may have left flags and withdrawals of the two calls after its last.
            let (own, track) = (self.endpoint.own.clone(), self.track);
            let mut restart = || self.restart(epoch + 2, refusals);
            match &own.relay {
                Some(relay) => relay.unmask_all(&stage, track, restart),
                None => stage.finish(restart()),
            }
        };
        restart().map_err(|error| group.locate(error))
    }

    pub(super) fn masks(&self) -> bool {
        self.window.dead_ranks == DeadRanks::Mask
    }

    fn check_masking(&self) -> Result<()> {
        require!(
            self.masks(),
            "this exchange masks no ranks.\nSet Config::mask_dead_ranks on every rank."
        );
        Ok(())
    }

    /// The track's epoch and its count of refusals.
    fn last_turn(&self) -> Result<(u64, u32)> {
        let (mut state, at) = ([0; size_of::<State>()], self.window.local.state.0);
        // SAFETY: only this track's steps use its state.
        unsafe { memory::download(self.device(), at, &mut state) }?;
        let refusals = &state[offset_of!(State, refusals)..][..4];
        Ok((
            pod_read_unaligned(&state[..8]),
            pod_read_unaligned(refusals),
        ))
    }

    /// Makes the track as new, but for its turn and its placement. No rank's steps are running.
    fn restart(&mut self, epoch: u64, refusals: u32) -> Result<()> {
        let mut state = [0; size_of::<State>()];
        state[..8].copy_from_slice(&epoch.to_ne_bytes());
        state[offset_of!(State, refusals)..][..4].copy_from_slice(&refusals.to_ne_bytes());
        let (window, zeros) = (self.window, vec![0; 8 * (self.ranks() + 1)]);
        let parts = [
            (window.local.state.0, &state[..offset_of!(State, placement)]),
            (window.own.0 + window.shared.masked, &zeros[..]),
            (window.own.0 + window.shared.failure, &zeros[..8]),
        ];
        for (address, bytes) in parts {
            // SAFETY: each part is this long, and no step uses it now.
            unsafe { memory::upload(self.device(), address, bytes) }?;
        }
        // A send that was stopped may have left a chunk half counted.
        let bytes = 4 * window.ring_chunks() as usize;
        // SAFETY: there is a word for each chunk, and no step uses them now.
        unsafe { memory::zero(self.device(), window.local.copied.0, bytes) }?;
        self.device().synchronize()?;
        (self.endpoint.status(self.track).failure).store(0, Ordering::Release);
        self.forget_call();
        Ok(())
    }
}
