//! The boundary between the relay and what carries its bytes.

pub mod fabric;
pub mod nccl;
mod nccl_options;
pub mod threads;

use crate::device::Device;
use crate::group::{Group, Stage};
use crate::model::{Config, DeadRanks, Network, Result, TransportInfo, invalid, require};
use crate::system::resolve_network;

/// The library for these ranks. One node needs none, and nor do CPU threads.
pub fn choose(config: &Config, group: &Group, device: &Device) -> Result<Option<Network>> {
    let (network, nodes) = (
        suitable(config.network, group, device)?,
        group.hosts().nodes(),
    );
    require!(
        config.dead_ranks == DeadRanks::Fail
            || group.topology().nodes() == 1
            || network == Some(Network::Fabric),
        "Config::mask_dead_ranks needs one node, or libfabric, and the ranks are on {nodes}.\n\
         Set FERRY_NETWORK=fabric, or have the survivors make a new exchange: see Group::without."
    );
    Ok(network)
}

fn suitable(asked: Option<Network>, group: &Group, device: &Device) -> Result<Option<Network>> {
    let cure = "Unset FERRY_NETWORK, and leave out Config::network.";
    match (device, resolve_network(asked)?) {
        _ if group.topology().nodes() == 1 => Ok(None),
        (Device::Cuda(_), asked) => Ok(asked.or(Some(Network::Nccl))),
        (Device::Cpu, Some(Network::Nccl)) => {
            Err(invalid!("NCCL carries the rows of GPUs only.\n{cure}"))
        }
        (Device::Cpu, None) if group.is_threads() => Ok(None),
        (Device::Cpu, _) => Ok(Some(Network::Fabric)),
    }
}

/// Bytes that go to a peer or come from it, in a transfer of as many there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub sends: bool,
    pub peer: usize,
    pub address: u64,
    pub bytes: usize,
    /// Of a send, those at its start that must arrive.
    pub filled: usize,
}

/// One track's connections to its partners: its relays and its relayed ranks.
pub trait Transport: Send + Sync {
    fn info(&self) -> &TransportInfo;

    /// Carries out `transfers` in the order of `side`. Between two ranks, sends meet receives in order.
    ///
    /// It gives up when `has_failed`. An error leaves earlier transfers waiting, until [`Self::end`].
    ///
    /// # Safety
    /// The memory must be the transport's to use until the side stream has passed the transfers.
    unsafe fn swap(
        &self,
        side: &Device,
        transfers: &[Transfer],
        has_failed: &dyn Fn() -> bool,
    ) -> Result<()>;

    /// Reports what went wrong in the background. It does not wait.
    fn check(&self) -> Result<()>;

    /// Starts anew with every partner, after some were masked. Every rank must call this.
    fn reconnect(&self, _: &Stage) -> Result<()> {
        unreachable!("set-up allows masking only over libfabric")
    }

    /// With `abort`, transfers end at once, as if they had succeeded. Otherwise what has been sent
    /// is delivered first. It may take long.
    fn end(&self, abort: bool);
}
