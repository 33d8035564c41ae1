//! Between nodes. A token crosses once to each node that needs it, to the rank with the same local
//! number. That relay acts as the token's home there, on behalf of the relayed rank.
//!
//! [`messages`] and [`rounds`] are the arithmetic of the messages, a [`transport`] carries them on a [`side_stream`],
//! [`steps`] puts a call's steps in order, or [`pool`] if its rows stream, and the [`watchdog`] ends waits.

mod buffers;
mod estimate;
mod messages;
mod pool;
mod rounds;
mod side_stream;
mod steps;
mod transport;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::device::Device;
use crate::group::Stage;
use crate::model::abi::FAILED_NETWORK;
use crate::model::{Config, Error, Failure, Network, Result};
use crate::system::lock;
use crate::window::Extent;
use buffers::{Buffers, Needs};
pub use estimate::bytes_sent;
pub use messages::buffer_bytes;
use side_stream::SideStream;
pub use steps::{Known, TrackRelay};
pub use transport::choose;
pub use transport::fabric::Library as FabricLibrary;
use transport::{fabric, nccl, threads};
use watchdog::{Health, Watchdog};

/// The deadline of a step's own waits. It cannot see who is late on another node, so it lets the
/// watchdog speak first.
pub fn backstop(timeout: Duration) -> Duration {
    timeout + timeout / 4
}

/// One rank's connections to the other nodes.
pub struct Relay {
    /// Dropping a track waits for its side stream, and the watchdog must outlive that.
    tracks: Vec<TrackRelay>,
    watchdog: Watchdog,
}

impl Relay {
    /// Every rank must call this. The window must outlive the result.
    pub fn connect(
        stage: &Stage,
        device: &Device,
        config: &Config,
        backend: &Arc<Backend>,
        extent: Extent,
        network: Option<Network>,
    ) -> Result<Self> {
        let health = Arc::new(Health::new(
            stage.group.rank(),
            backend.clone(),
            stage.timeout,
            config.dead_ranks,
        ));
        let (mut tracks, mut transports) = (Vec::new(), Vec::new());
        for _ in 0..config.tracks {
            let allocate = |needs| {
                stage.finish(Buffers::new(stage.group, device, extent, needs).map(Arc::new))
            };
            let side = stage.finish(SideStream::beside(device))?;
            let (buffers, transport) = match network {
                None => (allocate(Needs::default())?, threads::connect(stage)?),
                Some(Network::Fabric) => fabric::connect(stage, device, &health, allocate)?,
                Some(Network::Nccl) => {
                    let buffers = allocate(Needs::default())?;
                    let transport = nccl::connect(stage, &side, &buffers.layout, config.tracks)?;
                    (buffers, transport)
                }
            };
            transports.push(transport.clone());
            tracks.push(TrackRelay {
                side,
                transport,
                buffers,
                health: health.clone(),
            });
        }
        let watchdog = Watchdog::start(stage, health, transports)?;
        Ok(Self { tracks, watchdog })
    }

    pub fn track(&self, track: usize) -> &TrackRelay {
        &self.tracks[track]
    }

    pub fn set_timeout(&self, track: usize, timeout: Duration) {
        *lock(&self.watchdog.health.timeouts[track]) = timeout;
    }

    pub fn mask(&self, rank: usize) {
        self.watchdog.health.mask(rank);
    }

    /// Ends what is in flight, has `restart` make a track's window as new, and connects the track
    /// anew, so that no late write of a masked rank can land. Every rank must call this.
    pub fn unmask_all(
        &self,
        stage: &Stage,
        track: usize,
        restart: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let health = &self.watchdog.health;
        health.stand_aside(health.rank);
        let stopped = self.tracks.iter().try_for_each(TrackRelay::await_side);
        let (_, counts) = stage.share(stopped, |()| health.unmaskings())?;
        let restarted = health.unmask_all(counts.into_iter().fold(0, u32::max), restart);
        (stage.finish(restarted))
            .and_then(|()| self.tracks[track].transport.reconnect(stage))
            .inspect_err(|error| health.fail(Error::Network(format!("unmasking failed: {error}"))))
    }

    /// The network's own words, if `failure` is that it failed under this rank.
    pub fn explain(&self, failure: Failure) -> Option<Error> {
        let health = &self.watchdog.health;
        let is_own = failure.cause == FAILED_NETWORK && failure.reporter as usize == health.rank;
        health.trouble().filter(|_| is_own)
    }
}
