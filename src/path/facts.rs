//! All that a path depends on, beside the tuning.

use super::{Sms, Tuning};
use crate::model::{DeadRanks, Mode, Network};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallFacts {
    /// A `CALL_` value.
    pub kind: u32,
    pub mode: Mode,
    /// The caller leaves no time for other work between the send and the receive.
    pub whole: bool,
    pub capturing: bool,
    pub fixed_messages: bool,
    /// Those that the caller has asked for since set-up.
    pub sms: Option<u32>,
    /// This rank's.
    pub tokens: u32,
    /// The chunks of the window's rings, if its rows stream.
    pub ring: Option<u32>,
    /// [`Window::direct_below`](crate::model::abi::Window::direct_below).
    pub direct_below: u32,
    /// [`Window::packet_below`](crate::model::abi::Window::packet_below).
    pub packet_below: u32,
    /// The plan has room for every token of every rank.
    pub has_full_plan: bool,
    pub top_k: u32,
    pub row_bytes: u32,
    /// With its scales, in a dispatch.
    pub message_bytes: u32,
    pub local_experts: u32,
    /// Rows are grouped by expert.
    pub grouped: bool,
    /// A `CAST_` value.
    pub cast: u32,
    /// [`DispatchArgs::has_byte_scales`](crate::model::abi::DispatchArgs::has_byte_scales).
    pub has_byte_scales: bool,
    /// It is the backward pass of a weighted combine.
    pub makes_gradients: bool,
    /// The caller may do other work between count and place.
    pub pauses: bool,
    /// The host will wait for the counts before it gives an inbox.
    pub is_sized: bool,
    /// The host has asked for the counts between the halves.
    pub counts_first: bool,
    pub zero_padding: bool,
    pub exact: bool,
    pub in_place: bool,
    /// The experts say by signals which rows they have finished.
    pub has_signals: bool,
}

/// What set-up has settled.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub ranks: u32,
    pub nodes: u32,
    pub dead_ranks: DeadRanks,
    pub network: Option<Network>,
    /// The largest [`Gpu::outbox_bytes`] of any rank.
    pub outbox_bytes: Option<u32>,
    /// The least that any rank [offers](super::packet_offer).
    pub packet_tokens: u32,
    pub gpu: Option<Gpu>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Gpu {
    /// The major number of the compute capability.
    pub generation: u32,
    /// [`Config::bulk_copies`](crate::Config::bulk_copies).
    pub allows_tma: bool,
    pub cache_bytes: u32,
    /// The shared memory in which the latency gather can number the rows.
    pub shared_bytes: u32,
    pub sms: Sms,
}

impl CallFacts {
    /// Whether this rank's own tokens travel as packets.
    pub(super) fn has_packets(&self) -> bool {
        self.tokens < self.packet_below
    }
}

impl Gpu {
    /// The bytes of a ring of rows that stay in the cache from one lap to the next.
    pub fn outbox_bytes(&self, tuning: &Tuning) -> u32 {
        self.cache_share() / tuning.dispatch_ring_cache_parts
    }

    /// The bytes of the cache for each of the ranks that run side by side.
    pub(super) fn cache_share(&self) -> u32 {
        self.cache_bytes / self.sms.side_by_side.max(1)
    }
}
