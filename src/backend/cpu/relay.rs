//! What the steps between nodes share. `kernels/network/relay.cuh` is the same for the GPU.

use std::ops::Range;

use crate::model::abi::*;

/// What [`RelayState::landed`] reaches once a round of the call has landed.
pub fn landing(epoch: u64, round: u32) -> u64 {
    epoch * u64::from(ROUNDS) - u64::from((ROUNDS - 1).saturating_sub(round))
}

pub struct RoutingMessage {
    pub head: Ptr<MessageHead>,
    pub weights: Ptr<f32>,
    pub routes: Ptr<u32>,
}

impl RoutingMessage {
    pub fn new(args: &RelayArgs, message: usize) -> Self {
        let head = args.relay.routing.0 + message as u64 * args.relay.routing_bytes;
        let weights = head + size_of::<MessageHead>() as u64;
        Self {
            head: Ptr::new(head),
            weights: Ptr::new(weights),
            routes: Ptr::new(weights + 4 * u64::from(args.call.window.stride)),
        }
    }
}

/// What a message holds of the chunks before this one.
pub fn size_before(
    window: &Window,
    relay: &RelayParts,
    message: usize,
    chunk: usize,
) -> *mut MessageSize {
    let messages = window.nodes - 1 + relay.relayed_count;
    relay.sizes.at(chunk * messages as usize + message)
}

/// One round of one row message.
pub struct RoundMessage {
    /// Their numbers in the whole message.
    pub rows: Range<usize>,
    start: u64,
    layout: RoundLayout,
    first_entry: usize,
}

impl RoundMessage {
    /// In `buffers`, which are the outgoing or the incoming ones.
    ///
    /// # Safety
    /// The message must have been listed.
    pub unsafe fn new(
        call: &Call,
        relay: &RelayParts,
        (buffers, message): (Ptr<u8>, usize),
        round: u32,
        exact: bool,
    ) -> Self {
        let (window, layout) = (&call.window, relay.rounds);
        let chunks = layout.chunks_of(round, window.all_chunks());
        let row = |chunk| {
            // SAFETY: the caller's promise.
            unsafe { *size_before(window, relay, message, chunk) }.travelling(exact) as usize
        };
        let index = message
            .checked_sub(window.nodes as usize - 1)
            .unwrap_or(message);
        Self {
            rows: row(chunks.start)..row(chunks.end),
            start: buffers.0 + index as u64 * relay.message_bytes + layout.start_of(round),
            layout,
            first_entry: chunks.start * (CHUNK * call.plan.top_k) as usize,
        }
    }

    pub fn row(&self, row: usize) -> Ptr<u8> {
        let index = (row - self.rows.start) as u64;
        Ptr::new(self.start + self.layout.rows_at + index * self.layout.row_stride)
    }

    /// `entry` counts the slots of all home's tokens.
    pub fn gradient(&self, entry: usize) -> Ptr<f32> {
        Ptr::new(self.start + u64::from(ROUND_HEAD_BYTES) + 4 * (entry - self.first_entry) as u64)
    }
}
