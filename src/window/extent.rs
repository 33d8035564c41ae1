//! The sizes that a shape decides.

use super::shapes::routing_stride;
use crate::model::Config;
use crate::model::abi::{CHUNK, ROUND_HEAD_BYTES, ROUNDS, Window};

/// What one track needs for each rank whose tokens it holds, and for each message between nodes.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub tokens: usize,
    /// In an array by token and slot.
    pub entries: usize,
    /// The rest are the bytes of rows.
    pub outbox: usize,
    pub returns: usize,
    pub message: usize,
}

/// What reserved bytes add between nodes: room for so many tokens' routing, and for so many bytes
/// wherever a token has one row.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    pub tokens: usize,
    pub row_bytes: usize,
}

impl Extent {
    /// On a node of `node_ranks`, in a window that holds so many tokens at a time.
    pub fn new(config: &Config, node_ranks: usize, ring_tokens: usize, growth: Growth) -> Self {
        let window = Window {
            max_tokens: config.max_tokens as u32,
            ring_tokens: ring_tokens as u32,
            ..Window::default()
        };
        let buffers = config.return_buffers(config.top_k, config.returns_every_row(), node_ranks);
        let crossing = if config.exact { config.top_k } else { 1 };
        let (tokens, [chunks, rounds]) = (config.max_tokens + growth.tokens, window.pool());
        let held = match window.has_rings() {
            true => (rounds * chunks * CHUNK) as usize,
            false => config.max_tokens,
        };
        let out = |tokens| tokens * config.dispatch_bytes.next_multiple_of(16) + growth.row_bytes;
        let back = |tokens| tokens * config.combine_bytes + growth.row_bytes;
        // Rounds have the gradients of whole chunks.
        let gradients = 4 * config.top_k * (held + (ROUNDS * CHUNK) as usize);
        Self {
            tokens,
            entries: routing_stride(tokens, config.top_k),
            outbox: ring_tokens * config.dispatch_bytes + growth.row_bytes,
            returns: buffers * back(ring_tokens),
            message: (ROUNDS * ROUND_HEAD_BYTES) as usize
                + out(held).max(gradients + crossing * back(held)),
        }
    }

    /// With room for the shape of `other` too.
    pub fn max(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.max(other.tokens),
            entries: self.entries.max(other.entries),
            outbox: self.outbox.max(other.outbox),
            returns: self.returns.max(other.returns),
            message: self.message.max(other.message),
        }
    }

    /// The first size for which `room` is too small, in words.
    pub fn excess(self, room: Self) -> Option<String> {
        let sizes = |it: Self| {
            [
                (it.tokens, "tokens"),
                (it.entries, "slots"),
                (it.outbox, "bytes of dispatched rows"),
                (it.returns, "bytes of return buffers"),
                (it.message, "bytes in a message"),
            ]
        };
        let mut pairs = sizes(self).into_iter().zip(sizes(room));
        let ((needed, what), (held, _)) = pairs.find(|(needed, held)| needed.0 > held.0)?;
        Some(format!(
            "room for {needed} {what}, and a track has it for {held}"
        ))
    }
}
