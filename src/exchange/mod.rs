//! The public calls. They check their arguments and hand steps to a back end.

mod allocating;
mod balance;
mod bindings;
mod combine;
mod combine_args;
mod combined;
mod contents;
mod copies;
mod counts;
mod dispatch;
mod dispatch_args;
mod gathered_counts;
mod gradients;
mod inbox;
mod local_count;
mod mask;
mod monitor;
mod packets;
mod paths;
mod placing;
mod plan;
mod planning;
mod queries;
mod reshape;
mod resources;
mod scales;
mod setup;
mod signals;
mod sizes;
mod slot_weights;
mod steps;
mod tuning;
mod turns;

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use allocating::{Allocator, Output, Part, Received, Shape};
pub use balance::Balance;
pub use combine_args::Combine;
pub use combined::Combined;
pub use contents::Contents;
pub use counts::Counts;
pub use dispatch_args::{Payload, Routing};
pub use gradients::Weighted;
pub use inbox::Inbox;
pub use local_count::LocalCounter;
pub use plan::{KnownSizes, Plan};
pub use signals::Signals;
pub use tuning::TuningFile;

use crate::device::Device;
use crate::group::Group;
use crate::memory::{Hold, Pool};
use crate::model::abi::{CombineArgs, CopiesArgs, DispatchArgs, Header, Window};
use crate::model::{Config, Dtype, Error, Failure, Layout, Mode, Result, invalid, require};
use crate::network::{TrackRelay, backstop};
use crate::system::resolve_timeout;
use gathered_counts::GatheredCounts;
use paths::Paths;
use plan::PlanLimits;
use resources::Endpoint;
use turns::Refusals;

/// One rank's end of one track: the object on which dispatch and combine are called.
///
/// Every rank must make the same calls in the same order. On a GPU a call returns once it is
/// queued, so what goes wrong on the device is reported by a later call, at the latest by
/// [`synchronize`](Self::synchronize).
///
/// Dropping an exchange never waits for a peer that has yet to call. Peers that still need this
/// rank get [`Error::Left`].
pub struct Exchange {
    endpoint: Arc<Endpoint>,
    config: Config,
    track: usize,
    window: Window,
    limits: PlanLimits,
    /// [`Window::direct_below`] in latency mode.
    direct_below: u32,
    /// From [`Exchange::set_sms`].
    sms: Option<u32>,
    /// From [`Exchange::set_label`].
    label: u32,
    /// That of the settings, or of [`Exchange::set_timeout`].
    timeout: Option<Duration>,
    /// The serial of the plan whose sizes the device is to report, until they have been read.
    reported: Option<u64>,
    /// Where the track's own memory is ordered.
    device: Device,
    /// Where calls run instead, in an order that the caller keeps.
    raw_stream: Option<Device>,
    /// Made by the first call that allocates.
    pool: OnceLock<Pool>,
    /// For balancing between nodes, one for each number of experts. Graphs may hold any of them.
    gathered: Vec<GatheredCounts>,
    refusals: Refusals,
    paths: Paths,
    /// Of the running call's plan, between nodes.
    known: KnownSizes,
    sent: Option<Sent>,
    /// The type and the shape of the lent region, while it is borrowed.
    lent: Option<(Dtype, [usize; 2])>,
}

/// A send half that awaits its receive half, on the plan with this serial.
#[derive(Clone, Copy)]
enum Sent {
    Dispatch {
        args: DispatchArgs,
        serial: u64,
    },
    /// It has no plan yet. The host may have read the `rows` that it will have.
    Plan {
        args: DispatchArgs,
        layout: Layout,
        rows: Option<usize>,
    },
    Combine {
        args: CombineArgs,
        serial: u64,
        dtype: Dtype,
    },
    /// Between nodes it has a dispatch of the counts.
    Balance {
        header: Header,
        dispatch: Option<DispatchArgs>,
    },
    Fetch(CopiesArgs),
}

impl Exchange {
    /// Sets up an exchange, and returns its first track. Every rank of the group must call this.
    ///
    /// The ranks' windows are freed when the last of them drops its exchange. On a GPU that waits
    /// for the whole card, so drop an old exchange before making calls on a new one.
    pub fn new(group: &Group, device: &Device, config: &Config) -> Result<Self> {
        let endpoint = setup::join(group, device, config).map_err(|error| group.locate(error))?;
        Self::open(endpoint, 0, device)
    }

    /// Takes another of the [`Config::tracks`], once. Tracks have their own regions and order of
    /// calls, so each can carry a micro-batch, on its own stream and thread. Between nodes, all
    /// ranks must also make the calls of different tracks in one order, as NCCL asks.
    pub fn track(&self, track: usize, device: &Device) -> Result<Self> {
        let tracks = self.config.tracks;
        require!(
            track < tracks,
            "there is no track {track}: Config::tracks is {tracks}."
        );
        Hold::new(device, false).adopt("the window", &self.device)?;
        Self::open(self.endpoint.clone(), track, device)
    }

    fn open(endpoint: Arc<Endpoint>, track: usize, device: &Device) -> Result<Self> {
        let (window, config) = (endpoint.claim(track)?, endpoint.config.clone());
        let mut exchange = Self {
            window,
            limits: PlanLimits::new(&config, &endpoint.topology, window.rank as usize),
            direct_below: endpoint.direct_below(&window),
            sms: None,
            label: 0,
            timeout: config.timeout,
            reported: None,
            paths: Paths::new(endpoint.tuning),
            endpoint,
            config,
            track,
            device: device.clone(),
            raw_stream: None,
            pool: OnceLock::new(),
            gathered: Vec::new(),
            refusals: Refusals::default(),
            known: KnownSizes::default(),
            sent: None,
            lent: None,
        };
        exchange.check_failure()?;
        exchange.endpoint.placement.enter(track, &window, device)?;
        if window.nodes > 1 && exchange.config.spare_slots > 0 {
            exchange.make_room_for_counts()?;
        }
        Ok(exchange)
    }

    /// Chooses the mode of this track's next calls. Every rank must choose the same. The modes share
    /// the window and the plans, and nothing needs cleaning between them.
    pub fn set_mode(&mut self, mode: Mode) -> Result<()> {
        self.check_idle()?;
        self.window.mode = mode;
        Ok(())
    }

    /// Gives this track's next calls so many SMs in either mode, or with `None` those of set-up. They
    /// get no more than latency mode could have. Ranks need not agree.
    pub fn set_sms(&mut self, sms: Option<usize>) -> Result<()> {
        require!(
            sms != Some(0),
            "the number of SMs is 0, but must be at least 1."
        );
        self.sms = sms.map(|sms| u32::try_from(sms).unwrap_or(u32::MAX));
        Ok(())
    }

    /// Sets how long a wait in this track's next calls may last, as before a long save or evaluation.
    /// Ranks need not agree, and a graph keeps the timeout that it was captured with. Between nodes this
    /// first waits for the calls made so far.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.check_idle()?;
        let (timeout, mut limit) = (resolve_timeout(Some(timeout))?, timeout);
        if let Some(relay) = &self.endpoint.own.relay {
            self.wait_for_device(None)?;
            relay.set_timeout(self.track, timeout);
            limit = backstop(timeout);
        }
        (self.timeout, self.window.timeout_ns) = (Some(timeout), limit.as_nanos() as u64);
        Ok(())
    }

    /// Queues the following calls on a `CUstream` of the exchange's context.
    ///
    /// # Safety
    /// From now on the caller keeps the order between streams: each call must run after the
    /// track's last one, and after the work that made its plan and tensors. The stream must live
    /// until it is replaced, and the calls must have run before the exchange, a plan or a tensor that
    /// they use is dropped. Plans and tensors that the exchange makes meanwhile are read and freed
    /// on this stream, so it must outlive them.
    pub unsafe fn set_raw_stream(&mut self, stream: *mut c_void) -> Result<()> {
        let Device::Cuda(own) = &self.device else {
            return Err(invalid!("an exchange on the CPU has no stream."));
        };
        // SAFETY: the caller keeps the stream alive.
        let borrowed = unsafe { own.context().wrap_borrowed_stream(stream.cast()) };
        let device = self.raw_stream.insert(Device::Cuda(borrowed));
        self.endpoint.placement.set_device(self.track, device);
        Ok(())
    }

    /// An empty plan, for any number of [`dispatch_into`](Self::dispatch_into) or
    /// [`send_dispatch`](Self::send_dispatch) calls to fill.
    pub fn new_plan(&self, layout: Layout) -> Result<Plan> {
        self.new_plan_for(layout, usize::MAX, usize::MAX)
    }

    /// A smaller one, for at most `tokens` of this rank and `arrivals`: tokens of any rank that come
    /// here, as [`Counts::per_rank`] has them. More arrivals are an [`Error::TooSmall`].
    pub fn new_plan_for(&self, layout: Layout, tokens: usize, arrivals: usize) -> Result<Plan> {
        self.max_rows(layout)?;
        let limits = self.limits.with_room(tokens, arrivals);
        Plan::new(self.device(), None, limits, layout)
    }

    /// The most rows that any routing can bring to this rank under the current placement.
    pub fn max_rows(&self, layout: Layout) -> Result<usize> {
        require!(
            layout != Layout::ByRank || self.config.spare_slots == 0,
            "an exchange with Config::spare_slots needs a grouped layout, not Layout::ByRank."
        );
        let all_tokens = self.ranks() * self.config.max_tokens;
        layout.max_rows(all_tokens, self.config.top_k, self.local_experts())
    }

    /// Waits for the calls made so far, and reports a failure or a bad id that they met.
    pub fn synchronize(&mut self) -> Result<()> {
        self.wait_for_device(None)?;
        self.check_failure()?;
        self.report_bad_id()
    }

    fn relay(&self) -> Option<&TrackRelay> {
        (self.endpoint.own.relay.as_ref()).map(|relay| relay.track(self.track))
    }

    /// `device` is a clone of [`Self::device`], so that the hold leaves `self` free.
    fn hold<'a>(&self, device: &'a Device) -> Hold<'a> {
        Hold::new(device, self.raw_stream.is_none())
    }

    fn check_idle(&self) -> Result<()> {
        self.check_failure()?;
        require!(
            self.sent.is_none(),
            "the last send on this track has not been received yet.\n\
             Receive it first, or give the second call a track of its own (Config::tracks)."
        );
        Ok(())
    }

    fn check_halves(&self) -> Result<()> {
        if !self.window.has_rings() {
            return Ok(());
        }
        Err(invalid!(
            "a call in halves needs a window that holds all its rows, and this one holds {} of {} \
             tokens.\nMake the call whole, or set up with these maxima and a \
             Config::max_window_bytes of at least {}.",
            self.window.ring_tokens,
            self.window.max_tokens,
            self.config.bytes_without_rings(self.topology())
        ))
    }

    fn check_failure(&self) -> Result<()> {
        match self
            .endpoint
            .status(self.track)
            .failure
            .load(Ordering::Acquire)
        {
            0 => Ok(()),
            word => {
                let failure = Failure::unpack(word);
                let relay = self.endpoint.own.relay.as_ref();
                let explained = relay.and_then(|relay| relay.explain(failure));
                Err(explained.unwrap_or_else(|| {
                    Error::from(failure).locate(self.rank(), &self.endpoint.processes)
                }))
            }
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let (Some(relay), Device::Cuda(_)) = (self.relay(), &self.device) {
            // Whoever frees the windows waits for this stream, and so for a send that is under way.
            let _ = relay.join(&self.device);
        }
        self.leave_on(&self.device);
        self.endpoint.placement.exit(self.track);
        self.endpoint.retire(&self.device);
    }
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Exchange(rank {} of {}, track {})",
            self.rank(),
            self.ranks(),
            self.track
        )
    }
}

/// The error of a receive half that does not follow its `send`.
fn nothing_sent(send: &str) -> Error {
    invalid!("there is nothing to receive: the last call on this track was not {send}.")
}
