//! What the host works out from those definitions.

use super::*;

impl Window {
    /// The chunks of the most tokens that a rank may have.
    pub fn all_chunks(&self) -> u32 {
        self.max_tokens.div_ceil(CHUNK)
    }

    /// Whether rows stream through the outbox and the return buffers.
    pub fn has_rings(&self) -> bool {
        self.ring_tokens < self.max_tokens
    }

    /// Whether the rows of a rank with so many tokens travel as packets.
    pub fn has_packets(&self, tokens: u32) -> bool {
        tokens < self.packet_below
    }

    /// Whether the experts lie as the placement says, and not in `runs`.
    pub fn is_placed(&self) -> bool {
        self.experts == self.most_experts
    }

    /// Whether rows stream between nodes, round by round through each relay's pool.
    pub fn has_pool(&self) -> bool {
        self.has_rings() && self.nodes > 1
    }

    /// The chunks of one of those rounds, and the rounds that a pool has room for. The rings hold two
    /// if they can.
    pub fn pool(&self) -> [u32; 2] {
        [(self.ring_chunks() / 2).max(1), self.ring_chunks().min(2)]
    }

    pub fn ring_chunks(&self) -> u32 {
        self.ring_tokens.div_ceil(CHUNK)
    }
}

impl Runs {
    pub fn new(experts: u32, ranks: u32) -> Self {
        let (each, longer) = (experts / ranks, experts % ranks);
        let inverse_of = |size: u32| (1u32 << INVERSE_BITS).div_ceil(size.max(1));
        Self {
            each,
            longer,
            in_longer: longer * (each + 1),
            inverse: inverse_of(each),
            longer_inverse: inverse_of(each + 1),
        }
    }

    /// The experts of the ranks before this one.
    pub fn before(self, rank: u32) -> u32 {
        rank * self.each + rank.min(self.longer)
    }

    /// An expert's rank, and its local id.
    pub fn locate(self, expert: u32) -> (u32, u32) {
        match expert < self.in_longer {
            true => (expert / (self.each + 1), expert % (self.each + 1)),
            false => (
                (expert - self.longer) / self.each,
                (expert - self.longer) % self.each,
            ),
        }
    }
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A dispatched row with its scales, as it travels in packets.
pub fn message_bytes(row_bytes: u32, scale_words: u32) -> u32 {
    row_bytes + (4 * scale_words).next_multiple_of(16)
}

/// The room that so many bytes take as packets.
pub fn bytes_as_packets(bytes: u32) -> u32 {
    bytes.div_ceil(512) * PACKET_GROUP_BYTES
}

/// That of one token: a packet for each slot, and so many rows.
pub fn token_as_packets(top_k: u32, rows: u32, row_bytes: u32) -> u64 {
    u64::from(16 * top_k + rows * bytes_as_packets(row_bytes))
}

/// The shared memory in which a direct rank counts so many tokens.
pub fn tally_bytes(experts: u32, ranks: u32, tokens: u32) -> u32 {
    4 * ((experts + ranks) * tokens.max(1).div_ceil(CHUNK)).next_multiple_of(4)
}

/// That in which the latency gather numbers the rows.
pub fn numbering_bytes(local_experts: u32, ranks: u32) -> u32 {
    4 * (ranks * local_experts.next_power_of_two() + 2 * (local_experts + 1))
}

/// The shared memory of a step that counts: for each expert and rank a total, and a word for each
/// chunk that is numbered at a time.
pub fn count_bytes(experts: u32, ranks: u32) -> u32 {
    let counters = experts + ranks;
    4 * counters * (12288 / counters).clamp(2, 9)
}

/// The shared memory of place: each local expert's next row, and its first for some of the ranks.
pub fn place_bytes(local_experts: u32, ranks: u32) -> u32 {
    let width = local_experts + 1;
    4 * width * (12288 / width).clamp(2, ranks + 1)
}

impl Header {
    /// In `shape`, the bytes of a row's scales lie above its own vectors.
    pub const SCALES_SHIFT: u32 = 14;

    /// In the order in which they travel.
    pub fn words(self) -> [u32; HEADER_WORDS as usize] {
        [self.refusals, self.form, self.shape, self.plan, self.tokens]
    }
}

impl Call {
    pub fn kind(&self) -> u32 {
        self.header.form & CALL_MASK
    }

    /// Those of each row of a dispatch.
    pub fn scale_bytes(&self) -> usize {
        (self.header.shape >> Header::SCALES_SHIFT) as usize
    }

    pub fn is_fresh(&self) -> bool {
        makes_plan(self.kind())
    }
}

/// Whether a call of this kind makes a plan.
pub fn makes_plan(kind: u32) -> bool {
    matches!(kind, CALL_DISPATCH | CALL_PLAN)
}

impl DispatchArgs {
    /// Whether any scales lie as single bytes, which the usual kernels cannot handle.
    pub fn has_byte_scales(&self) -> bool {
        let (sent, received) = (&self.scales, &self.out_scales);
        sent.loose_bytes | received.loose_bytes | received.tiled != 0
    }
}

impl CombineArgs {
    /// Whether relays pass each row on, and sum none.
    pub fn every_row_crosses(&self) -> bool {
        self.exact != 0 && self.relays_weigh == 0
    }
}

impl RoundLayout {
    /// Those of a round, among so many in all.
    pub fn chunks_of(self, round: u32, all: u32) -> std::ops::Range<usize> {
        let [first, end] = [round, round + 1].map(|round| all.min(round * self.chunks) as usize);
        first..end
    }

    /// Where a round starts in its message.
    pub fn start_of(self, round: u32) -> u64 {
        u64::from(round % self.held) * self.bytes
    }
}

impl MessageSize {
    /// The rows that travel: every one in an exact combine, and else one for each token.
    pub fn travelling(self, exact: bool) -> u32 {
        if exact { self.rows } else { self.tokens }
    }
}

impl PlanParts {
    /// Whether rows are grouped by expert.
    pub fn grouped(&self) -> bool {
        self.layout != LAYOUT_BY_RANK
    }
}

impl ControlArgs {
    pub fn new(step: ControlStep, window: Window) -> Self {
        Self {
            window,
            step,
            ..Self::default()
        }
    }
}
