//! What a caller declares at set-up.

use std::borrow::Cow;
use std::time::Duration;

use crate::model::{
    DeadRanks, MAX_BALANCED, MAX_EXPERTS, MAX_ROW_BYTES, MAX_ROWS, MAX_TOP_K, Mode, Network,
    Result, Topology, check_rank, check_sizes, require,
};

const MAX_TRACKS: usize = 16;
/// Of a lent region, and of what is reserved.
const MAX_BYTES: usize = 1 << 40;

/// The maxima of an exchange, and how it runs. Any call within the maxima works.
///
/// Ranks must agree on everything but [`timeout`](Self::timeout), [`sms`](Self::sms),
/// [`bulk_copies`](Self::bulk_copies) and [`host_windows`](Self::host_windows).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) hidden: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) max_tokens: usize,
    pub(crate) dispatch_bytes: usize,
    pub(crate) combine_bytes: usize,
    pub(crate) exact: bool,
    pub(crate) late_weights: bool,
    pub(crate) fixed_copies: usize,
    pub(crate) spare_slots: usize,
    pub(crate) copy_cost: usize,
    pub(crate) tracks: usize,
    pub(crate) lent_bytes: usize,
    pub(crate) max_window_bytes: Option<usize>,
    pub(crate) reserved_bytes: usize,
    pub(crate) fixed_messages: bool,
    pub(crate) network: Option<Network>,
    pub(crate) dead_ranks: DeadRanks,
    pub(crate) mode: Mode,
    pub(crate) sms: Option<usize>,
    pub(crate) first_epoch: u64,
    pub(crate) is_tuned: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) bulk_copies: Option<bool>,
    pub(crate) host_windows: Option<bool>,
}

impl Config {
    /// Room for 4096 tokens of `hidden` 16-bit values, each choosing up to `top_k` of `experts`.
    pub fn new(hidden: usize, experts: usize, top_k: usize) -> Self {
        Self {
            hidden,
            experts,
            top_k,
            max_tokens: 4096,
            dispatch_bytes: hidden.saturating_mul(2),
            combine_bytes: hidden.saturating_mul(2),
            exact: false,
            late_weights: false,
            fixed_copies: 0,
            spare_slots: 0,
            copy_cost: 64,
            tracks: 1,
            lent_bytes: 0,
            max_window_bytes: None,
            reserved_bytes: 0,
            fixed_messages: false,
            network: None,
            dead_ranks: DeadRanks::Fail,
            mode: Mode::default(),
            sms: None,
            first_epoch: 0,
            is_tuned: true,
            timeout: None,
            bulk_copies: None,
            host_windows: None,
        }
    }

    /// The most tokens that one rank dispatches in one call.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// The most bytes in a dispatched row and its scales together, after any cast.
    /// The default is `2 × hidden`.
    pub fn dispatch_bytes(mut self, dispatch_bytes: usize) -> Self {
        self.dispatch_bytes = dispatch_bytes;
        self
    }

    /// The most bytes in a combined row. The default is `2 × hidden`; F32 needs twice that.
    pub fn combine_bytes(mut self, combine_bytes: usize) -> Self {
        self.combine_bytes = combine_bytes;
        self
    }

    /// Makes room for [`Combine::exact`](crate::Combine::exact): `top_k` return buffers for each
    /// token, where `min(top_k, ranks on the node)` do otherwise.
    pub fn exact(self, exact: bool) -> Self {
        Self { exact, ..self }
    }

    /// Makes room for [`Combined::weights`](crate::Combined::weights) without [`exact`](Self::exact):
    /// as many return buffers, but between nodes only one row for each token.
    pub fn late_weights(mut self, late_weights: bool) -> Self {
        self.late_weights = late_weights;
        self
    }

    /// Slots, over all ranks, for [`Placement::with_copies`](crate::Placement::with_copies). Any that a
    /// placement leaves unused are the last local experts of the ranks that have fewest, and get no rows.
    pub fn fixed_copies(mut self, fixed_copies: usize) -> Self {
        self.fixed_copies = fixed_copies;
        self
    }

    /// Slots on each rank for the copies that [`Exchange::balance`](crate::Exchange::balance) makes. They
    /// are its last local experts. They need a grouped layout, no masking and no fixed copies.
    pub fn spare_slots(mut self, spare_slots: usize) -> Self {
        self.spare_slots = spare_slots;
        self
    }

    /// The fewest rows that a copy in a spare slot is made for. The default is 64.
    pub fn copy_cost(self, copy_cost: usize) -> Self {
        Self { copy_cost, ..self }
    }

    /// How many calls can be in flight at once: see [`Exchange::track`](crate::Exchange::track).
    pub fn tracks(self, tracks: usize) -> Self {
        Self { tracks, ..self }
    }

    /// The size of each track's region for [`Exchange::lend`](crate::Exchange::lend).
    pub fn lent_bytes(self, lent_bytes: usize) -> Self {
        Self { lent_bytes, ..self }
    }

    /// The most that each rank's window may take, for all its tracks. If the maxima need more, rows
    /// stream through it, and give the same bits.
    ///
    /// Such a window refuses masking, and a dispatch or a combine in halves.
    pub fn max_window_bytes(mut self, max_window_bytes: usize) -> Self {
        self.max_window_bytes = Some(max_window_bytes);
        self
    }

    /// The bytes that each rank's window takes even if the maxima need fewer, so that
    /// [`Exchange::reshape`](crate::Exchange::reshape) has room for larger ones.
    ///
    /// If the tracks start in latency mode, some of them are kept for packets. Between nodes they are
    /// shared among the window's parts as the top-k, `exact` and `late_weights` of set-up ask.
    pub fn reserved_bytes(mut self, reserved_bytes: usize) -> Self {
        self.reserved_bytes = reserved_bytes;
        self
    }

    /// Over NCCL, or where rows stream between nodes, throughput mode waits on the host for the routing
    /// of each new plan, so that messages have exact sizes. With `true` they are sized for
    /// [`max_tokens`](Self::max_tokens), as they always are in latency mode: a call is only
    /// queued, and a graph can hold it.
    pub fn fixed_messages(mut self, fixed_messages: bool) -> Self {
        self.fixed_messages = fixed_messages;
        self
    }

    /// What carries the rows between nodes. The default is `FERRY_NETWORK`, or else NCCL for GPUs and
    /// libfabric for CPU processes. One node uses neither.
    pub fn network(mut self, network: Network) -> Self {
        self.network = Some(network);
        self
    }

    /// With `true`, a rank that is late or has left is masked, and the others carry on: its tokens
    /// no longer come, and its experts add nothing. See [`Exchange::masked`](crate::Exchange::masked).
    ///
    /// It needs return buffers for every rank, and one node or libfabric. A receive half then starts
    /// only once all its rows have been sent.
    pub fn mask_dead_ranks(self, masks: bool) -> Self {
        let dead_ranks = if masks {
            DeadRanks::Mask
        } else {
            DeadRanks::Fail
        };
        Self { dead_ranks, ..self }
    }

    /// How long any wait may last. The default is `FERRY_TIMEOUT` in seconds, or else 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The mode that each track starts in: see [`Exchange::set_mode`](crate::Exchange::set_mode).
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The most SMs that a track's kernels hold at any time. The default is 16 in throughput mode
    /// and the whole GPU in latency mode, or less where other tracks or ranks need room on it.
    /// The CPU back end uses the calling thread alone.
    pub fn sms(mut self, sms: usize) -> Self {
        self.sms = Some(sms);
        self
    }

    /// With `false`, any GPU moves rows as sm_80 does, by loads and stores and not by TMA.
    /// The default is `true`
    /// unless `FERRY_BULK_COPIES` is 0.
    pub fn bulk_copies(mut self, bulk_copies: bool) -> Self {
        self.bulk_copies = Some(bulk_copies);
        self
    }

    /// With `true` on any rank, the GPUs of its node keep their windows in pinned host memory, as
    /// they do anyway without peer access. The default is `false` unless `FERRY_HOST_WINDOWS` is 1.
    pub fn host_windows(mut self, host_windows: bool) -> Self {
        self.host_windows = Some(host_windows);
        self
    }

    /// Starts the epochs somewhere else than at zero, to test a job of long standing.
    #[doc(hidden)]
    pub fn first_epoch(mut self, first_epoch: u64) -> Self {
        self.first_epoch = first_epoch.min(1 << 47);
        self
    }

    /// Ignores `FERRY_TUNING`, for the command that writes that file.
    #[doc(hidden)]
    pub fn untuned(mut self) -> Self {
        self.is_tuned = false;
        self
    }

    /// The nodes that an exchange has. A relay that dies would cut ranks off from its whole node, so
    /// where ranks of several are masked, each rank is one.
    pub(crate) fn nodes_in<'a>(&self, topology: &'a Topology) -> Result<Cow<'a, Topology>> {
        Ok(match (self.dead_ranks, topology.nodes()) {
            (DeadRanks::Mask, 2..) => {
                Cow::Owned(Topology::new(&Vec::from_iter(0..topology.ranks()))?)
            }
            _ => Cow::Borrowed(topology),
        })
    }

    pub(crate) fn check_on(&self, topology: &Topology, rank: usize) -> Result<()> {
        check_rank(rank, topology.ranks())?;
        self.check(topology.ranks())
    }

    fn check(&self, ranks: usize) -> Result<()> {
        let Self {
            hidden,
            top_k,
            max_tokens,
            tracks,
            dispatch_bytes,
            lent_bytes,
            ..
        } = *self;
        check_sizes(self.experts, ranks)?;
        require!(
            self.fixed_copies <= MAX_EXPERTS - self.experts,
            "there are {} experts and {} fixed copies, and the limit is {MAX_EXPERTS} in all.",
            self.experts,
            self.fixed_copies
        );
        if self.spare_slots > 0 {
            self.check_balancing(self.spare_slots, ranks)?;
        }
        require!(
            (1..=MAX_TOP_K).contains(&top_k),
            "top-k is {top_k}, but ferry takes 1 to {MAX_TOP_K}."
        );
        require!(hidden > 0, "the hidden size is 0, but must be at least 1.");
        check_row_bytes("a combined row", self.combine_bytes)?;
        require!(
            (16..=2 * MAX_ROW_BYTES).contains(&dispatch_bytes),
            "Config::dispatch_bytes is {dispatch_bytes}, but must be 16 to {}.",
            2 * MAX_ROW_BYTES
        );
        let most_tokens = MAX_ROWS / (ranks * top_k) - 4;
        require!(
            (1..=most_tokens).contains(&max_tokens),
            "Config::max_tokens is {max_tokens}, but must be 1 to {most_tokens} \
             for top-{top_k} on {ranks} ranks."
        );
        require!(
            (1..=MAX_TRACKS).contains(&tracks),
            "Config::tracks is {tracks}, but must be 1 to {MAX_TRACKS}."
        );
        require!(
            lent_bytes <= MAX_BYTES,
            "Config::lent_bytes is {lent_bytes}, and the limit is {MAX_BYTES}."
        );
        let most_bytes = self.max_window_bytes.unwrap_or(MAX_BYTES).min(MAX_BYTES);
        require!(
            self.reserved_bytes <= most_bytes,
            "Config::reserved_bytes is {}, and the window may take {most_bytes}.",
            self.reserved_bytes
        );
        require!(
            self.sms != Some(0),
            "Config::sms is 0, but must be at least 1."
        );
        Ok(())
    }

    pub(crate) fn check_balancing(&self, spare_slots: usize, ranks: usize) -> Result<()> {
        require!(
            self.dead_ranks == DeadRanks::Fail && self.fixed_copies == 0,
            "balancing works with neither Config::mask_dead_ranks nor Config::fixed_copies."
        );
        require!(
            spare_slots
                .saturating_mul(ranks)
                .saturating_add(self.experts)
                <= MAX_BALANCED,
            "there are {} experts and {ranks} × {spare_slots} spare slots, and balancing takes \
             {MAX_BALANCED} in all.",
            self.experts
        );
        Ok(())
    }

    /// The experts as the steps count them: every slot for a copy is one too.
    pub(crate) fn all_experts(&self, ranks: usize) -> usize {
        self.experts + self.fixed_copies + ranks * self.spare_slots
    }

    /// The shape in which each rank dispatches its counts, as one row, to all `ranks`.
    pub(crate) fn for_counts(&self, ranks: usize) -> Self {
        let shape = Self::new(8, self.experts, ranks.min(MAX_TOP_K));
        let shape = shape.dispatch_bytes((4 * self.experts).next_multiple_of(16));
        self.with_shape_of(&shape.max_tokens(ranks.div_ceil(MAX_TOP_K)))
    }

    /// The settings that ranks must agree on, by name.
    pub(crate) fn agreed(&self) -> Vec<(&'static str, String)> {
        let numbers = [
            ("hidden", self.hidden),
            ("experts", self.experts),
            ("top_k", self.top_k),
            ("max_tokens", self.max_tokens),
            ("dispatch_bytes", self.dispatch_bytes),
            ("combine_bytes", self.combine_bytes),
            ("fixed_copies", self.fixed_copies),
            ("spare_slots", self.spare_slots),
            ("copy_cost", self.copy_cost),
            ("tracks", self.tracks),
            ("lent_bytes", self.lent_bytes),
            ("reserved_bytes", self.reserved_bytes),
        ];
        let mut fields = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
        fields.extend(numbers.map(|(name, value)| (name, value.to_string())));
        let cap = self.max_window_bytes.map(|bytes| bytes.to_string());
        fields.push(("max_window_bytes", cap.unwrap_or("none".to_owned())));
        fields.push(("mode", format!("{:?}", self.mode)));
        fields.push(("exact", self.exact.to_string()));
        fields.push(("late_weights", self.late_weights.to_string()));
        fields.push(("fixed_messages", self.fixed_messages.to_string()));
        fields.push((
            "mask_dead_ranks",
            (self.dead_ranks == DeadRanks::Mask).to_string(),
        ));
        fields.push(("first_epoch", self.first_epoch.to_string()));
        fields
    }

    /// These settings with the shape of `other`: all that
    /// [`Exchange::reshape`](crate::Exchange::reshape) may change.
    pub(crate) fn with_shape_of(&self, other: &Self) -> Self {
        Self {
            hidden: other.hidden,
            experts: other.experts,
            lent_bytes: other.lent_bytes,
            top_k: other.top_k,
            max_tokens: other.max_tokens,
            dispatch_bytes: other.dispatch_bytes,
            combine_bytes: other.combine_bytes,
            exact: other.exact,
            late_weights: other.late_weights,
            fixed_messages: other.fixed_messages,
            ..self.clone()
        }
    }

    /// Whether each slot of a token has a return buffer.
    pub(crate) fn returns_every_row(&self) -> bool {
        self.exact || self.late_weights
    }

    /// The return buffers that a token has or, where dead ranks are masked, has for each writer.
    pub(crate) fn return_buffers(&self, top_k: usize, every_row: bool, node_ranks: usize) -> usize {
        match every_row {
            true => top_k,
            false if self.dead_ranks == DeadRanks::Mask => 1,
            false => top_k.min(node_ranks),
        }
    }
}

pub fn check_row_bytes(what: &str, bytes: usize) -> Result<()> {
    require!(
        bytes <= MAX_ROW_BYTES,
        "{what} has {bytes} bytes, and the limit is {MAX_ROW_BYTES} (128 KiB)."
    );
    require!(
        bytes > 0 && bytes.is_multiple_of(16),
        "{what} has {bytes} bytes, but must have a positive multiple of 16 bytes."
    );
    Ok(())
}
