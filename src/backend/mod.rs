//! What runs one rank's steps: its GPU, or the calling thread.

pub mod cpu;
mod cuda;
mod local_count;
mod work;

use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::device::Device;
use crate::memory::{Allocation, Pinned};
use crate::model::abi::{Ptr, Window};
use crate::model::{LiveStatus, Result};
use crate::path::{Gpu, Path};
pub use cuda::Launcher;
pub use local_count::LocalCount;
pub use work::{RelayStep, SendHalf, Work};

pub enum Runner {
    /// Each rank's doorbell.
    Cpu(Vec<cpu::Doorbell>),
    Cuda(Launcher),
}

pub struct Backend {
    pub runner: Runner,
    /// Host memory that steps write: every track's status, then their notices, and then their reports.
    statuses: Ptr<LiveStatus>,
    _memory: Box<dyn Send + Sync>,
    tracks: usize,
    ranks: usize,
    report_bytes: usize,
}

impl Backend {
    /// `report_bytes` is a multiple of 8.
    pub fn new(
        device: &Device,
        runner: Runner,
        [tracks, ranks, report_bytes]: [usize; 3],
    ) -> Result<Self> {
        let bytes = tracks * (size_of::<LiveStatus>() + 16 * ranks + report_bytes);
        let what = "the statuses";
        let (address, memory): (_, Box<dyn Send + Sync>) = match device {
            Device::Cpu => {
                Allocation::new(device, bytes, what).map(|it| (it.address, Box::new(it) as _))?
            }
            Device::Cuda(stream) => Pinned::new(stream.context(), bytes, what)
                .map(|it| (it.address, Box::new(it) as _))?,
        };
        Ok(Self {
            runner,
            statuses: Ptr::new(address),
            _memory: memory,
            tracks,
            ranks,
            report_bytes,
        })
    }

    pub fn gpu(&self) -> Option<Gpu> {
        match &self.runner {
            Runner::Cpu(_) => None,
            Runner::Cuda(launcher) => Some(launcher.gpu),
        }
    }

    /// By track.
    pub fn statuses(&self) -> &[LiveStatus] {
        // SAFETY: the memory starts with a zeroed status for each track, and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.statuses.at(0), self.tracks) }
    }

    /// A track's [`Window::notices`].
    pub fn notices(&self, track: usize) -> &[AtomicU64] {
        let (first, each) = (self.statuses.at(self.tracks).cast(), 2 * self.ranks);
        // SAFETY: as above, for what follows the statuses.
        unsafe { &slice::from_raw_parts(first, self.tracks * each)[track * each..][..each] }
    }

    /// A track's [`DispatchArgs::report`](crate::model::abi::DispatchArgs::report).
    pub fn report(&self, track: usize) -> Ptr<u32> {
        let first = self.statuses.at(self.tracks).addr() + self.tracks * 16 * self.ranks;
        Ptr::new((first + track * self.report_bytes) as u64)
    }

    /// Tells a track's steps where to write. Pinned memory has the same address on the GPU.
    pub fn attach(&self, track: usize, window: &mut Window) {
        window.status = Ptr::new(self.statuses.at(track).addr() as u64);
        window.notices = Ptr::new(self.notices(track).as_ptr().addr() as u64);
    }

    /// Ends every track of `rank` that has not failed yet. Its waiting steps pass the failure on.
    pub fn fail(&self, rank: usize, failure: u64) {
        for status in self.statuses() {
            let _ = status.failure.compare_exchange(0, failure, AcqRel, Acquire);
        }
        if let Runner::Cpu(doorbells) = &self.runner {
            doorbells[rank].ring();
        }
    }

    /// # Safety
    /// Every address in `work` must be valid for the sizes there until the step has run, and the
    /// steps must come in the order of the protocol. A step of a call needs that call's `path`.
    pub unsafe fn run(&self, device: &Device, path: &Path, work: Work) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.runner, device) {
                (Runner::Cuda(launcher), Device::Cuda(stream)) => {
                    launcher.launch(stream, path, work)?
                }
                (Runner::Cpu(doorbells), _) => cpu::run(doorbells, work),
                (Runner::Cuda(_), _) => unreachable!("a track runs where its window is"),
            }
        }
        Ok(())
    }
}
