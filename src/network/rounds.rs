//! How one call's rows are cut into rounds, and what its swaps carry.

use crate::device::Device;
use crate::memory;
use crate::model::Result;
use crate::model::abi::*;
use crate::path::Rounds;

/// What decides a call's swaps, beside the rows in each message.
#[derive(Clone, Copy, Default)]
pub struct Swaps {
    pub max_tokens: u32,
    /// [`Window::stride`].
    pub stride: u32,
    pub combining: bool,
    /// The arrays that follow the head of a routing message: late weights, or a new plan's and its routes.
    pub routing_arrays: u32,
    /// The most that cross for one token.
    pub token_rows: u32,
    pub rounds: RoundLayout,
}

impl Swaps {
    pub fn new(args: &RelayArgs, rounds: Rounds) -> Self {
        let (call, window) = (&args.call, &args.call.window);
        let (all, top_k) = (window.all_chunks(), call.plan.top_k);
        let [chunks, held] = match rounds {
            Rounds::One => [all, 1],
            Rounds::Several => [all.div_ceil(ROUNDS), ROUNDS],
            Rounds::Pooled => window.pool(),
        };
        let (tokens, token_rows) = (
            u64::from(chunks * CHUNK),
            if args.exact != 0 { top_k } else { 1 },
        );
        let rows_at =
            u64::from(ROUND_HEAD_BYTES) + 4 * tokens * u64::from(top_k * args.has_gradients);
        let row_stride = u64::from(message_bytes(call.row_bytes, args.scale_words));
        let bytes = rows_at + tokens * u64::from(token_rows) * row_stride;
        Self {
            max_tokens: window.max_tokens,
            stride: window.stride,
            combining: call.kind() == CALL_COMBINE,
            routing_arrays: if call.is_fresh() { 2 } else { args.weighs },
            token_rows,
            rounds: RoundLayout {
                chunks,
                held,
                bytes,
                rows_at,
                row_stride,
            },
        }
    }

    /// The rounds of a home with so many tokens.
    pub fn count(&self, tokens: u32) -> u32 {
        tokens
            .min(self.max_tokens)
            .div_ceil(CHUNK)
            .div_ceil(self.rounds.chunks)
    }

    /// Of the routing messages, of a round, or of both.
    pub fn swap(&self, has_routing: bool, round: Option<u32>) -> Swap {
        let routing_bytes = size_of::<MessageHead>() as u64
            + 4 * u64::from(self.stride) * u64::from(self.routing_arrays);
        let each = self.rounds.chunks * CHUNK;
        let tokens = round.map_or(0, |round| each.min(self.max_tokens - round * each));
        Swap {
            routing_bytes: routing_bytes * u64::from(has_routing),
            round_at: round.map_or(0, |round| self.rounds.start_of(round)),
            rows: tokens * self.token_rows,
            combining: self.combining.into(),
            rounds: self.rounds,
        }
    }
}

/// The host's copy of [`RelayParts::sizes`]. It serves the same plan in any shape.
pub struct Sizes {
    before: Vec<[u32; 2]>,
    messages: usize,
}

impl Sizes {
    /// # Safety
    /// Every message of the call must have been listed, and no step may list one now.
    pub unsafe fn read(device: &Device, args: &RelayArgs) -> Result<Self> {
        let window = &args.call.window;
        let messages = (window.nodes - 1 + args.relay.relayed_count) as usize;
        let mut before = vec![[0; 2]; (window.all_chunks() as usize + 1) * messages];
        // SAFETY: the caller's promise.
        unsafe {
            memory::download(
                device,
                args.relay.sizes.0,
                bytemuck::cast_slice_mut(&mut before),
            )
        }?;
        Ok(Self { before, messages })
    }

    /// By message. After a failure they may be anything.
    pub fn rows(&self, swaps: &Swaps, round: u32) -> Vec<u32> {
        let chunks = swaps
            .rounds
            .chunks_of(round, (self.before.len() / self.messages - 1) as u32);
        let [first, end] = [chunks.start, chunks.end]
            .map(|chunk| &self.before[chunk * self.messages..][..self.messages]);
        let column = usize::from(swaps.token_rows > 1);
        (first.iter().zip(end))
            .map(|(first, end)| end[column].saturating_sub(first[column]))
            .collect()
    }
}
