//! What a dispatch leaves behind for the calls that follow it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::device::Device;
use crate::memory::{self, Allocation, Pool};
use crate::model::abi::{CHUNK, PlanParts};
use crate::model::{Config, Layout, Result, Topology, require};
use crate::network::Known;
use crate::window::{Cursor, routing_stride};

/// Where every row of one dispatch came from and went.
///
/// A plan owns its memory and outlives later calls. It serves any number of combines and
/// redispatches, on any track, and on a later exchange of the same ranks that is no smaller.
pub struct Plan {
    pub(crate) memory: Allocation,
    pub(crate) parts: PlanParts,
    pub(crate) limits: PlanLimits,
    layout: Layout,
    tokens: usize,
    /// From [`new_serial`], or zero until it is first filled.
    pub(crate) serial: u64,
    /// The receive half of its dispatch has been issued.
    received: AtomicBool,
    pub(crate) known: KnownSizes,
}

/// What the host has read of one dispatch, so that later calls need not wait to read it again.
#[derive(Clone, Default)]
pub struct KnownSizes(Arc<(OnceLock<usize>, Known)>);

impl KnownSizes {
    /// The rows in the layout.
    pub(crate) fn rows(&self) -> &OnceLock<usize> {
        &self.0.0
    }

    /// What each message between nodes holds.
    pub(crate) fn messages(&self) -> &Known {
        &self.0.1
    }
}

/// What a plan was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PlanLimits {
    pub rank: usize,
    pub ranks: usize,
    /// The topology's fingerprint.
    pub nodes: u32,
    pub max_tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// This rank, and those that it relays.
    pub areas: usize,
    /// What it has room for: the tokens of each area, and the arrivals.
    pub tokens: usize,
    pub arrivals: usize,
}

impl PlanLimits {
    pub fn new(config: &Config, topology: &Topology, rank: usize) -> Self {
        let Config {
            max_tokens, top_k, ..
        } = *config;
        Self {
            rank,
            ranks: topology.ranks(),
            nodes: topology.fingerprint(),
            max_tokens,
            top_k,
            experts: config.all_experts(topology.ranks()),
            areas: 1 + topology.relayed(rank).len(),
            tokens: max_tokens,
            arrivals: topology.ranks() * max_tokens,
        }
    }

    /// A relay cannot know the tokens of the others that it holds.
    pub fn with_room(self, tokens: usize, arrivals: usize) -> Self {
        let tokens = if self.areas > 1 { usize::MAX } else { tokens };
        Self {
            tokens: tokens.min(self.max_tokens),
            arrivals: arrivals.min(self.ranks * self.max_tokens),
            ..self
        }
    }

    pub fn is_full(self) -> bool {
        self == self.with_room(usize::MAX, usize::MAX)
    }

    /// The bytes of a plan's sizes, with which it starts.
    pub fn size_bytes(self) -> usize {
        Plan::lay_out(0, self, Layout::ByRank).0.starts.0 as usize
    }
}

/// Tells one filling of a plan from every other in the process. It is never zero.
pub(super) fn new_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(1);
    SERIALS.fetch_add(1, Ordering::Relaxed)
}

impl Plan {
    pub(crate) fn new(
        device: &Device,
        pool: Option<&Pool>,
        limits: PlanLimits,
        layout: Layout,
    ) -> Result<Self> {
        let (parts, bytes) = Self::lay_out(0, limits, layout);
        let memory = Allocation::in_pool(device, pool, bytes, "a plan")?;
        // SAFETY: the allocation starts with these bytes. A plan with no id is refused by any step.
        unsafe { memory::zero(device, memory.address, parts.starts.0 as usize) }?;
        Ok(Self::within(memory, limits, layout))
    }

    /// Where the parts of a plan at `base` lie, and its size.
    pub(crate) fn lay_out(base: u64, limits: PlanLimits, layout: Layout) -> (PlanParts, usize) {
        let stride = routing_stride(limits.tokens, limits.top_k);
        let entries = limits.areas * stride + limits.arrivals * limits.top_k;
        let mut cursor = Cursor::new(base, 16);
        let (code, align) = layout.code_and_align(limits.ranks * limits.max_tokens);
        let parts = PlanParts {
            head: cursor.array(1),
            tokens: cursor.array(limits.ranks),
            per_rank: cursor.array(limits.ranks),
            per_expert: cursor.array(limits.experts + 1),
            offsets: cursor.array(limits.experts + 1),
            starts: cursor.array(limits.max_tokens.div_ceil(CHUNK as usize).max(31) + 1),
            origins: cursor.array(limits.arrivals),
            routes: cursor.array(entries),
            weights: cursor.array(entries),
            rows: cursor.array(entries),
            stride: stride as u32,
            arrived: (limits.areas * stride) as u32,
            room: limits.arrivals as u32,
            top_k: 0,
            local_experts: 0,
            layout: code,
            align,
        };
        (parts, cursor.end)
    }

    pub(crate) fn within(memory: Allocation, limits: PlanLimits, layout: Layout) -> Self {
        Self {
            parts: Self::lay_out(memory.address, limits, layout).0,
            memory,
            limits,
            layout,
            tokens: 0,
            serial: 0,
            received: AtomicBool::new(false),
            known: KnownSizes::default(),
        }
    }

    /// The layout of the received rows.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The tokens that this rank dispatched, which is the rows that combine gives.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The slots of each.
    pub fn top_k(&self) -> usize {
        self.parts.top_k as usize
    }

    /// The most tokens of the exchange that made it, and the arrivals that it has room for.
    pub fn room(&self) -> [usize; 2] {
        [self.limits.max_tokens, self.limits.arrivals]
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        Self::lay_out(0, self.limits, self.layout).1
    }

    /// Where [`Counts::per_rank`](crate::Counts::per_rank) lies on the device, as U32, for
    /// callers that never wait.
    pub fn per_rank_address(&self) -> u64 {
        self.parts.per_rank.0
    }

    /// What the host knows of the dispatch, for a caller that keeps only the plan's bytes.
    pub fn known_sizes(&self) -> KnownSizes {
        self.known.clone()
    }

    /// Gives those back to a plan from [`Exchange::plan_from_raw`](crate::Exchange::plan_from_raw).
    ///
    /// # Safety
    /// They must be of the dispatch that the plan holds.
    pub unsafe fn set_known_sizes(&mut self, known: KnownSizes) {
        self.known = known;
    }

    /// Forgets the last dispatch, for a new one.
    pub(crate) fn refill(&mut self, parts: PlanParts, tokens: usize) {
        self.serial = new_serial();
        (self.parts, self.tokens) = (parts, tokens);
        (self.received, self.known) = (AtomicBool::new(false), KnownSizes::default());
    }

    /// Checks that an exchange with these limits can fill it, for so many tokens.
    pub(crate) fn check_takes(&self, limits: PlanLimits, tokens: usize) -> Result<()> {
        let room = self.limits.tokens;
        require!(
            self.limits == limits.with_room(room, self.limits.arrivals),
            "the plan was made for another rank or other maxima. Use Exchange::new_plan."
        );
        require!(
            tokens <= room,
            "there are {tokens} tokens, and the plan has room for {room}."
        );
        Ok(())
    }

    pub(crate) fn mark_received(&self) {
        self.received.store(true, Ordering::Release);
    }

    /// Checks that the plan is complete, and of the rank that has these limits.
    pub(crate) fn check_belongs(&self, limits: PlanLimits) -> Result<()> {
        require!(
            self.received.load(Ordering::Acquire),
            "the plan is not complete: no dispatch has been received with it."
        );
        let made = self.limits;
        require!(
            (made.rank, made.ranks) == (limits.rank, limits.ranks),
            "the plan belongs to rank {} of {}, and this is rank {} of {}.",
            made.rank,
            made.ranks,
            limits.rank,
            limits.ranks
        );
        require!(
            made.nodes == limits.nodes,
            "the plan was made when the ranks were spread differently over nodes."
        );
        Ok(())
    }

    /// Checks also that an exchange with these limits can follow it.
    pub(crate) fn check_serves(&self, limits: PlanLimits) -> Result<()> {
        self.check_belongs(limits)?;
        let made = self.limits;
        require!(
            made.max_tokens <= limits.max_tokens && self.parts.top_k as usize <= limits.top_k,
            "the plan is for {} tokens and top-{}, and this exchange only for {} and top-{}.",
            made.max_tokens,
            self.parts.top_k,
            limits.max_tokens,
            limits.top_k
        );
        Ok(())
    }

    /// Checks a tensor's rows against the plan's, where the host knows those.
    pub(crate) fn check_capacity(&self, name: &str, capacity: usize) -> Result<()> {
        let slabs = self.parts.local_experts as usize * self.parts.align as usize;
        let needed = match self.layout {
            Layout::Padded => slabs,
            _ => self.known.rows().get().copied().unwrap_or(0),
        };
        require!(
            needed <= capacity,
            "{name}: there are {capacity} rows, but the plan has {needed}."
        );
        Ok(())
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Plan({:?}, {} tokens)", self.layout, self.tokens)
    }
}
