//! How a shape lays out the bytes of a track that are not flags.

use std::collections::BTreeMap;

use super::cursor::Cursor;
use super::extent::{Extent, Growth};
use super::offsets::ALIGN;
use crate::model::abi::*;
use crate::model::{Config, DeadRanks, Result, fingerprint, invalid};

/// The most that a direct rank has of chunks, and of shared memory for counting them. Each of its
/// blocks counts them all.
const DIRECT_CHUNKS: u32 = 16;
const TALLY_BYTES: u32 = 48 << 10;

/// Entries in an array by token and slot. Kernels read four at a time.
pub fn routing_stride(max_tokens: usize, top_k: usize) -> usize {
    (max_tokens * top_k).next_multiple_of(4)
}

/// What set-up has fixed for every shape of a track.
#[derive(Clone, Default)]
pub struct Room {
    /// From [`SharedParts::routing`] on.
    pub(super) bytes: usize,
    /// The most tokens that there are flags for.
    pub(super) flag_tokens: usize,
    pub(super) areas: usize,
    /// The fingerprint of set-up's shape.
    pub(super) shape: u32,
    /// Where dead ranks are masked: the bytes that this rank writes, and those of each other writer.
    /// A masked rank may wake up in an old shape, and must not reach another's.
    pub(super) own_bytes: usize,
    pub(super) writer_bytes: usize,
    /// Between nodes, by the size of a node. No part moves there: each area has flags of its own, and a
    /// masked rank's message may land in an old shape.
    pub(super) fixed: BTreeMap<usize, Extent>,
}

impl Room {
    /// Fixes the bytes: what the shape of set-up takes, and `spare` ones.
    pub(super) fn settle(
        &mut self,
        mut window: Window,
        config: &Config,
        ring: usize,
        spare: usize,
    ) {
        let bytes = self.lay_out(&mut window, config, ring) + spare;
        if config.dead_ranks == DeadRanks::Mask && window.nodes == 1 {
            let ranks = window.ranks as usize;
            let share = spare / (ranks + 1) / ALIGN * ALIGN;
            self.writer_bytes = window.shared.writer_bytes as usize + share;
            self.own_bytes = bytes - ranks * self.writer_bytes;
        }
        self.bytes = bytes;
    }

    /// Gives a track the shape of `config`, and returns the bytes that this takes.
    pub(super) fn lay_out(
        &self,
        window: &mut Window,
        config: &Config,
        ring_tokens: usize,
    ) -> usize {
        let extent = self.extent(window, config, ring_tokens);
        let (ranks, parts, stride) = (window.ranks as usize, &mut window.shared, extent.entries);
        let marks_bytes = extent.tokens.div_ceil(CHUNK as usize) * size_of::<Marks>();
        let lent_bytes = config.lent_bytes * usize::from(window.nodes == 1);
        let mut cursor = Cursor::new(parts.routing, ALIGN);
        cursor.take(12 * stride);
        parts.lent_rows = cursor.take(4 * stride * usize::from(lent_bytes > 0));
        parts.lent = cursor.take(lent_bytes);
        parts.outbox = cursor.take(extent.outbox);
        cursor.take(self.own_bytes.saturating_sub(cursor.end));
        parts.gradients = cursor.take(4 * stride);
        parts.returns = cursor.take(extent.returns);
        parts.area_bytes = cursor.take(0) - parts.returned;
        if config.dead_ranks == DeadRanks::Mask && window.nodes == 1 {
            parts.marks = cursor.take(marks_bytes);
            let used = (cursor.take(0) - parts.gradients) as usize;
            let each = used.max(self.writer_bytes);
            cursor.take(ranks * each - used);
            (parts.writer_bytes, parts.marks_bytes) = (each as u64, each as u64);
        } else {
            cursor.take((self.areas - 1) * parts.area_bytes as usize);
            (parts.marks, parts.marks_bytes) =
                (cursor.take(ranks * marks_bytes), marks_bytes as u64);
        }
        (window.max_tokens, window.ring_tokens) = (config.max_tokens as u32, ring_tokens as u32);
        window.stride = routing_stride(config.max_tokens, config.top_k) as u32;
        window.shape = shape_of(config) ^ self.shape;
        window.experts = config.all_experts(ranks) as u32;
        window.runs = Runs::new(window.experts, window.ranks);
        cursor.end
    }

    /// What a track is laid out for, in the shape of `config`.
    pub fn extent(&self, window: &Window, config: &Config, ring_tokens: usize) -> Extent {
        let node_ranks = window.node_ranks as usize;
        let own = || Extent::new(config, node_ranks, ring_tokens, Growth::default());
        self.fixed.get(&node_ranks).copied().unwrap_or_else(own)
    }

    /// The bytes from the outbox on that hold nothing between calls. Every rank finds the same.
    pub fn scratch_bytes(&self, window: &Window) -> usize {
        let on_one_node = self.bytes - (window.shared.outbox - window.shared.routing) as usize;
        let rows = self.fixed.values().map(|it| it.outbox + it.returns);
        rows.min().unwrap_or(on_one_node)
    }

    /// The same track with the shape of `config`, in the same bytes.
    pub fn reshape(&self, mut window: Window, config: &Config) -> Result<Window> {
        let fits = |tokens| self.excess(window, config, tokens).is_none();
        let ring_tokens = match config.dead_ranks {
            _ if fits(config.max_tokens) => Ok(config.max_tokens),
            DeadRanks::Fail => largest_ring(config.max_tokens, fits),
            DeadRanks::Mask => Err(config.max_tokens),
        };
        let ring_tokens = ring_tokens.map_err(|fewest| {
            invalid!(
                "this shape does not fit: it needs {}.\n\
                 Set the exchange up with this shape, or with more Config::reserved_bytes.",
                self.excess(window, config, fewest).unwrap_or_default()
            )
        })?;
        self.lay_out(&mut window, config, ring_tokens);
        Ok(window)
    }

    /// What a shape that holds so many tokens lacks. Every rank finds the same.
    fn excess(&self, mut window: Window, config: &Config, ring_tokens: usize) -> Option<String> {
        let (bytes, flags) = (
            self.lay_out(&mut window, config, ring_tokens),
            self.flag_tokens,
        );
        if bytes > self.bytes {
            return Some(format!("{bytes} bytes, and a track has {}", self.bytes));
        }
        let on_node = |(&node_ranks, &room)| {
            Extent::new(config, node_ranks, ring_tokens, Growth::default()).excess(room)
        };
        let for_flags =
            || format!("flags for {ring_tokens} tokens, and a track has them for {flags}");
        (self.fixed.iter().find_map(on_node)).or_else(|| (ring_tokens > flags).then(for_flags))
    }
}

/// [`Window::direct_below`] in latency mode. Rows that stream are never direct.
pub fn direct_below(window: &Window) -> u32 {
    match direct_tokens(window.experts, window.ranks) {
        tokens if tokens == 0 || window.has_rings() => 0,
        tokens => tokens as u32 + 1,
    }
}

/// The most that a direct rank has.
pub(super) fn direct_tokens(experts: u32, ranks: u32) -> usize {
    let fitting = TALLY_BYTES / tally_bytes(experts, ranks, CHUNK);
    let chunks = (DIRECT_RANKS / ranks.next_power_of_two()).min(fitting.min(DIRECT_CHUNKS));
    (chunks * CHUNK) as usize
}

pub(super) fn shape_of(config: &Config) -> u32 {
    fingerprint(&[
        config.experts,
        config.max_tokens,
        config.top_k,
        config.returns_every_row().into(),
        config.dispatch_bytes,
        config.combine_bytes,
        config.lent_bytes,
        config.fixed_messages.into(),
    ])
}

/// The most tokens, in whole chunks and fewer than `max_tokens`, for which `fits` holds. If there are
/// none, the error has the fewest that a window can hold.
pub(super) fn largest_ring(
    max_tokens: usize,
    fits: impl Fn(usize) -> bool,
) -> Result<usize, usize> {
    let chunk = CHUNK as usize;
    let (low, high) = (
        max_tokens.div_ceil(chunk << LAP_BITS),
        (max_tokens - 1) / chunk,
    );
    match low <= high && fits(low * chunk) {
        true => Ok(chunk * largest(low, high, |chunks| fits(chunks * chunk))),
        false => Err(max_tokens.min(low * chunk)),
    }
}

/// The largest number up to `high` for which `fits` holds, or else `low`.
pub(super) fn largest(mut low: usize, mut high: usize, fits: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = (low + high).div_ceil(2);
        match fits(middle) {
            true => low = middle,
            false => high = middle - 1,
        }
    }
    low
}
