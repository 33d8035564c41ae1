//! What a caller can ask of an exchange. None of it waits, or involves another rank.

use super::Exchange;
use crate::device::Device;
use crate::model::{Mode, Topology, TransportInfo};
use crate::network::TrackRelay;
use crate::path::Path;
use crate::window::WindowKind;

impl Exchange {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.window.rank as usize
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.window.ranks as usize
    }

    /// The most tokens and the largest top-k of the present shape.
    pub fn max_routing(&self) -> [usize; 2] {
        [self.config.max_tokens, self.config.top_k]
    }

    /// Which ranks share a node. Where NVLink joins GPUs across hosts, a node has several of the group's.
    pub fn topology(&self) -> &Topology {
        &self.endpoint.topology
    }

    /// Whether this node's GPUs have their windows in host memory, which is slow: see
    /// [`Config::host_windows`](crate::Config::host_windows).
    pub fn has_host_windows(&self) -> bool {
        self.window_kind() == WindowKind::Host && self.device != Device::Cpu
    }

    /// Where this track's calls run.
    pub fn device(&self) -> &Device {
        self.raw_stream.as_ref().unwrap_or(&self.device)
    }

    /// Which memory this node's windows lie in.
    pub fn window_kind(&self) -> WindowKind {
        self.endpoint.own.windows.kind
    }

    /// The size of this rank's window, for all its tracks and with its buffers for other nodes.
    pub fn window_bytes(&self) -> usize {
        self.endpoint.window_bytes
    }

    /// How many tokens this track's window holds at a time, if that is fewer than a call may have.
    pub fn ring_tokens(&self) -> Option<usize> {
        (self.window.has_rings()).then_some(self.window.ring_tokens as usize)
    }

    /// The mode of this track's next calls.
    pub fn mode(&self) -> Mode {
        self.window.mode
    }

    /// How this track's last dispatch or combine runs, and why. Refused calls and a graph's replays
    /// do not count. Between the halves of a dispatch, how it will plan is not yet settled.
    pub fn last_path(&self) -> Option<Path> {
        self.paths.facts().map(|_| *self.paths.current())
    }

    /// How this rank reaches the other nodes, if there are any.
    pub fn transport(&self) -> Option<&TransportInfo> {
        self.relay().map(TrackRelay::transport)
    }

    /// The bytes that this track has given the network to send. Over NCCL a call counts when it is
    /// queued, so a graph's replays do not.
    pub fn network_bytes(&self) -> u64 {
        self.relay().map_or(0, TrackRelay::bytes_sent)
    }
}
