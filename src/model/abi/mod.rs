//! What the host hands to a step, defined once for Rust and CUDA.
//!
//! The macro below makes each definition both a Rust item and a line of [`HEADER`], which the
//! kernels include as `abi.cuh`. The build script includes this file too, so it imports nothing
//! from the crate.

mod derived;

use std::marker::PhantomData;

pub use derived::*;

/// An address on the device that runs the step. Zero means absent.
#[repr(transparent)]
pub struct Ptr<T>(pub u64, PhantomData<fn() -> T>);

impl<T> Ptr<T> {
    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The `index`th element, for the CPU back end.
    pub fn at(self, index: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut::<T>(self.0 as usize).wrapping_add(index)
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

macro_rules! shared {
    (
        $($(#[$constant_doc:meta])* const $constant:ident: $kind:ty = $value:expr;)*
        ---
        $($(#[$enum_doc:meta])* enum $enum:ident { $($(#[$variant_doc:meta])* $variant:ident,)* })*
        ---
        $($(#[$doc:meta])* struct $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
        })*
    ) => {
        $($(#[$constant_doc])* pub const $constant: $kind = $value;)*
        $(
            $(#[$enum_doc])*
            #[repr(u32)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub enum $enum { $($(#[$variant_doc])* $variant,)* }
        )*
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }
        )*
        /// The same definitions in CUDA C++.
        #[allow(dead_code)]
        pub const HEADER: &str = concat!(
            "#pragma once\n",
            "using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned;\n",
            "using u64 = unsigned long long; using i32 = int; using i64 = long long;\n",
            "using f32 = float; template <class T> using Ptr = T*;\n",
            $("constexpr ", stringify!($kind), " ", stringify!($constant), " = ",
                stringify!($value), ";\n",)*
            $("enum class ", stringify!($enum), " : u32 {", $(stringify!($variant), ",",)* "};\n",)*
            $("struct ", stringify!($name), ";\n",)*
            $("struct ", stringify!($name), " {\n",
                $("  ", stringify!($type), " ", stringify!($field), ";\n",)* "};\n",)*
        );
    };
}

shared! {
    /// Tokens behind one flag of a dispatch, or one credit.
    const CHUNK: u32 = 32;
    /// Threads in a block of every step: at least one for each rank.
    const THREADS: u32 = 1024;
    /// The same for the kernels of latency mode.
    const LATENCY_THREADS: u32 = 512;
    /// In place of a late weight: the slot has no row that counts. No weight is sent as this NaN.
    const NO_WEIGHT: u32 = 0xffffffff;
    /// The bytes of two rows whose products are summed by themselves, for a weight's gradient.
    const PRODUCT_SPAN: u32 = 2048;
    /// The most ranks of which any can be direct, and the chunks that they can then have in all.
    const DIRECT_RANKS: u32 = 128;
    /// The most tokens of a rank that can travel as packets.
    const PACKET_TOKENS: u32 = 32;
    /// Values that share one FP8 scale.
    const CAST_BLOCK: u32 = 128;
    const MXFP8_BLOCK: u32 = 32;
    const NVFP4_BLOCK: u32 = 16;
    /// Tiled scales have a word of each of so many rows side by side.
    const TILE_ROWS: u32 = 128;
    /// The most blocks that count one rank's tokens.
    const COUNT_RANGES: u32 = 32;
    /// The most words in [`LocalParts::tallies`]. With very many experts there are fewer ranges.
    const TALLY_WORDS: u32 = 131072;
    /// The most warps of a block that list the jobs of a whole combine.
    const MOST_LISTERS: u32 = 4;
    /// The longest row, with its scales, that can travel as packets.
    const PACKET_ROW_BYTES: u32 = 32768;
    /// A packet has 12 bytes of data and a tag. 512 bytes of a row take so many.
    const PACKET_GROUP_BYTES: u32 = 43 * 16;
    /// One call in so many clears some packets, so that no tag lasts until it comes round again.
    const CLEARING_CALLS: u32 = 256;
    /// A flag of a ring holds the epoch, and in so many bits below it the lap.
    const LAP_BITS: u32 = 16;

    const CALL_DISPATCH: u32 = 0;
    const CALL_REDISPATCH: u32 = 1;
    const CALL_COMBINE: u32 = 2;
    const CALL_PLAN: u32 = 3;
    /// The bits of [`Header::form`] that hold a `CALL_` value.
    const CALL_MASK: u32 = 3;
    /// The bit of [`Header::form`] that marks a call of the backward pass.
    const FORM_BACKWARD: u32 = 1 << 11;

    const LAYOUT_BY_RANK: u32 = 0;
    const LAYOUT_BY_EXPERT: u32 = 1;
    const LAYOUT_PADDED: u32 = 2;

    const CAST_NONE: u32 = 0;
    const CAST_FP8: u32 = 1;
    const CAST_POWER_OF_TWO: u32 = 2;
    const CAST_UE8M0: u32 = 3;
    const CAST_MXFP8: u32 = 4;
    const CAST_NVFP4: u32 = 5;

    const TYPE_BF16: u32 = 0;
    const TYPE_F16: u32 = 1;
    const TYPE_F32: u32 = 2;
    const TYPE_I32: u32 = 3;
    const TYPE_U32: u32 = 4;
    const TYPE_I64: u32 = 5;
    const TYPE_U8: u32 = 6;

    /// A route says where one slot of a token goes. Its low bits are the local expert.
    const ROUTE_EXPERT_MASK: u32 = 0x1fff;
    const ROUTE_RANK_SHIFT: u32 = 13;
    /// Also the rank of a slot with no expert.
    const ROUTE_RANK_MASK: u32 = 0x7ff;
    /// Five bits: how many of the token's ranks are lower than this one.
    const ROUTE_PLACE_SHIFT: u32 = 24;
    /// No earlier slot of the token names this rank.
    const ROUTE_FIRST_OF_RANK: u32 = 1 << 29;
    /// No earlier slot of the token names this expert.
    const ROUTE_FIRST_OF_EXPERT: u32 = 1 << 30;
    /// With so many bits, [`Runs::inverse`] divides any expert's id exactly.
    const INVERSE_BITS: u32 = 26;
    const ROUTE_NONE: u32 = ROUTE_RANK_MASK << ROUTE_RANK_SHIFT;

    /// A failure is one word: from the low end, 4 bits of cause, 4 of step, 12 each of the rank
    /// that reports and the rank at fault, and 32 of detail. For this cause: milliseconds.
    const FAILED_LATE: u32 = 1;
    /// Detail: from the low end, two bits each of our call and theirs, two for the first header word
    /// that differs, and which of its low 26 bits do.
    const FAILED_MISMATCH: u32 = 2;
    const FAILED_REFUSED: u32 = 3;
    const FAILED_LEFT: u32 = 4;
    /// Detail: the rows in the plan.
    const FAILED_TOO_SMALL: u32 = 5;
    const FAILED_NO_PLAN: u32 = 6;
    const FAILED_NETWORK: u32 = 7;
    /// Only the rank at fault is told this one.
    const FAILED_MASKED: u32 = 8;
    /// Detail: the experts that the call was made for, and in the high half those placed there now.
    const FAILED_PLACEMENT: u32 = 9;
    /// Detail: the number of the signal.
    const FAILED_SIGNAL: u32 = 10;
    /// Detail: the spare slot.
    const FAILED_COPY: u32 = 11;

    /// What a wait is for: a peer's header, the end of its last call, or a chunk of its data.
    const STEP_PUBLISH: u32 = 0;
    const STEP_GIVE_BACK: u32 = 1;
    const STEP_GATHER: u32 = 2;
    const STEP_REDUCE: u32 = 3;
    /// Added to a step: the call is of the backward pass; the late rank answered no watchdog.
    const STEP_BACKWARD: u32 = 4;
    const STEP_SILENT: u32 = 8;

    /// What a rank withdraws from: all further calls; the call that would begin now; the one after
    /// the call that it has sent; the receive half of the dispatch that it has sent.
    const WITHDRAW_LEAVE: u32 = 0;
    const WITHDRAW_REFUSE: u32 = 1;
    const WITHDRAW_REFUSE_NEXT: u32 = 2;
    const WITHDRAW_SKIP_GATHER: u32 = 3;

    /// In [`SharedParts::withdrawals`]: the rank makes no more calls.
    const LEFT: u64 = 0xffffffffffffffff;
    /// Words in a header as it travels, each with the epoch's tag in its high half.
    const HEADER_WORDS: u32 = 5;
    /// The first of them, on which ranks must agree.
    const AGREED_WORDS: u32 = 4;
    /// The most rounds that a message between nodes has room for.
    const ROUNDS: u32 = 4;
    /// Each starts with so many bytes, of which a GPU writes its failure word to the first.
    const ROUND_HEAD_BYTES: u32 = 128;
    /// The most experts and spare slots that are balanced, and the shared memory of that kernel.
    const BALANCED_SLOTS: u32 = 2048;
    const BALANCE_BYTES: u32 = 96 * 1024;
    /// The most ranges into which balancing cuts a rank's tokens.
    const BALANCE_RANGES: u32 = 16;
    /// The limits on a rank's load that balancing tries.
    const TRIALS: u32 = 32;
    /// A wait that lasts this long is logged.
    const LONG_WAIT_NS: u64 = 10000000000;
    ---

    /// How calls use a GPU. The results are the same bits in either mode.
    #[non_exhaustive]
    enum Mode {
        /// For training and prefill: many tokens on a few SMs, which leaves the rest to compute.
        #[default]
        Throughput,
        /// For decode: a few tokens on the whole GPU.
        Latency,
    }

    /// What a rank does about a peer that is late or has left.
    enum DeadRanks {
        #[default]
        Fail,
        Mask,
    }

    /// What one run of a kernel that can do both halves does.
    enum Moves {
        #[default]
        Send,
        Receive,
        Both,
    }

    /// A node's own part of a call whose rows pass through the relays' pools.
    enum RoundStep {
        /// Says that the rows are coming, and compares the headers.
        #[default]
        Begin,
        /// Waits until the node has passed what the round replaces, and publishes it or gives it back.
        Send,
        /// Gathers or reduces a round that has landed, and gives its credits.
        Receive,
        End,
    }

    enum ControlStep {
        #[default]
        Borrow,
        Withdraw,
        Mask,
    }

    /// Count and assign are the halves of a balance call. Spread deals rows to fixed copies.
    enum BalanceStep {
        #[default]
        Count,
        Assign,
        Spread,
    }
    ---

    /// The parts of a track that peers use, as offsets that are the same in every window of a node.
    /// An array "by rank" has one part for each rank of the job, which that rank writes or, if it is
    /// on another node, its relay.
    ///
    /// The parts from `returned` to `returns` are a rank's area. A relay has one more for each rank
    /// that it relays. A new shape moves only the parts after `returned`, none of which is a flag, and
    /// those only on one node.
    struct SharedParts {
        /// `u64`, for all tracks: the first failure.
        failure: u64,
        /// `u64` by rank, for all tracks: whether it is masked. One more names the last one.
        masked: u64,
        /// `u64` by rank: the last call that it has finished receiving.
        done: u64,
        /// `u64` by rank: [`LEFT`], or its [`State::refusals`] and above them 31 bits of the epoch
        /// that they came before.
        withdrawals: u64,
        /// `u64` by rank: the last call in which it waited for half of its timeout.
        waiting: u64,
        /// `u64` by parity of the epoch, rank and word.
        headers: u64,
        /// `u64` by rank: the last call whose `counts` and `marks` it has written.
        counted: u64,
        /// `u64` by rank and place in its outbox: when that chunk, or direct token, became readable.
        published: u64,
        /// `u64` by chunk of a ring and rank: when it passed that chunk.
        credits: u64,
        /// What direct ranks send in place of `counts` and `marks`, as `u64` with a tag: by chunk and
        /// rank, and after [`DIRECT_RANKS`] of those by rank and local expert.
        summaries: u64,
        /// The packets of a dispatch, and after `packet_bytes` those of a combine. Nothing else is
        /// ever written there. Each has first one for each token and slot, and then the rows.
        packets: u64,
        packet_bytes: u64,
        /// `u32` by rank and local expert: its rows. After as many as there are experts in all, its
        /// tokens that come here.
        counts: u64,
        /// `u64` by place of an own token and rank: when our returned row became readable.
        returned: u64,
        /// Own tokens' routing: a `u32` route for each token and slot, and after
        /// [`Window::stride`] each, their `f32` weights and their `u32` ordinals. An ordinal counts
        /// the earlier tokens of the slot's expert or, by rank, of its rank.
        routing: u64,
        /// `u32` by own token and slot: where its row is in a lent region.
        lent_rows: u64,
        lent: u64,
        /// Own tokens' rows, then after [`Window::ring_tokens`] of them their scales.
        outbox: u64,
        /// `f32` by own token and slot.
        gradients: u64,
        /// The return buffers of each place of an own token, a row each.
        returns: u64,
        /// [`Marks`] by rank and chunk, with `marks_bytes` from one rank's to the next's.
        marks: u64,
        marks_bytes: u64,
        /// From one writer's `gradients` and `returns` to the next's. Each has its own only where dead
        /// ranks are masked. They and its marks then stay within the same bytes in every shape.
        writer_bytes: u64,
        area_bytes: u64,
    }

    /// Which tokens of one of a rank's chunks come here, and how many of its earlier tokens do.
    struct Marks {
        tokens: u32,
        before: u32,
    }

    /// The parts of a track that are private to its rank. They always lie on its device.
    struct LocalParts {
        /// By rank: the address from which the shared offsets lead to its area.
        peers: Ptr<Ptr<u8>>,
        /// Each window of this node.
        neighbours: Ptr<Ptr<u8>>,
        /// By rank.
        locations: Ptr<Location>,
        state: Ptr<State>,
        /// By rank: this call's longest wait for it, in nanoseconds.
        waited: Ptr<u64>,
        /// By rank: whether this call goes without it.
        absent: Ptr<u64>,
        /// By expert: its route under the current placement. Then by rank: the experts of those before.
        /// With fixed copies, then by real expert and one more: the copies of those before.
        placement: Ptr<u32>,
        /// By chunk of a ring: the batches that have been put in it, and that this rank has finished
        /// reading. Zero between calls.
        copied: Ptr<u32>,
        passed: Ptr<u32>,
        /// By portion of a fused call's send: the last call in which a block claimed it.
        claims: Ptr<u64>,
        /// By range of own tokens: the last call that counted it, and its counts by expert and rank.
        tallied: Ptr<u64>,
        tallies: Ptr<u32>,
    }

    /// Experts in contiguous runs of `each`, but for the first `longer` ranks, which have one more.
    struct Runs {
        each: u32,
        longer: u32,
        /// The experts of those.
        in_longer: u32,
        /// To divide by `each` and by one more, a kernel multiplies by these and shifts.
        inverse: u32,
        longer_inverse: u32,
    }

    /// One rank's view of one track.
    struct Window {
        own: Ptr<u8>,
        shared: SharedParts,
        local: LocalParts,
        status: Ptr<Status>,
        /// For the log, by rank: the last call that waited long for it, above four bits of the step.
        /// Then, again by rank, the same for the last call in which this rank masked it. Between nodes
        /// that is the mask.
        notices: Ptr<u64>,
        timeout_ns: u64,
        rank: u32,
        ranks: u32,
        /// Enough for the number of any rank.
        rank_bits: u32,
        nodes: u32,
        /// The ranks on this node.
        node_ranks: u32,
        experts: u32,
        /// Those of set-up, for which each rank has room in `counts` and `summaries`.
        most_experts: u32,
        /// With fewer than those, where they lie. [`LocalParts::placement`] is for all of them.
        runs: Runs,
        max_tokens: u32,
        /// The tokens that the outbox and the return buffers hold. If that is fewer than
        /// `max_tokens` it is whole chunks, and they are rings.
        ring_tokens: u32,
        /// A rank with fewer tokens is **direct**: it sends summaries, and flags each token. This is
        /// zero, or one more than whole chunks.
        direct_below: u32,
        /// The rows of a rank with fewer tokens travel as packets in this call.
        packet_below: u32,
        /// Entries in each array of `routing`.
        stride: u32,
        /// Flags for each rank in `published`.
        published_stride: u32,
        /// Zero for the shape of set-up, and otherwise a fingerprint.
        shape: u32,
        mode: Mode,
        dead_ranks: DeadRanks,
        /// [`STEP_BACKWARD`] in the backward pass, and else zero.
        backward: u32,
    }

    /// Where a rank is, as seen from one node.
    struct Location {
        node: u32,
        /// Where its part of a sum stands: at its own rank, or at the first of its other node.
        order: u32,
        /// The rank that holds its tokens on this node: itself, or its relay.
        holder: u32,
        /// Which of the holder's areas is its own.
        area: u32,
    }

    /// What a track remembers between calls. It lives on the device, so that graphs can replay.
    struct State {
        /// The last call that this rank finished.
        epoch: u64,
        /// The calls of each kind so far, which give the tags of their packets.
        dispatches: u64,
        combines: u64,
        last_dispatch: u64,
        last_combine: u64,
        /// The last call that reported a bad id.
        last_bad_id: u64,
        /// Grows with each call that this rank refuses. Such a call has no epoch, so two ranks are
        /// at the same call only if both numbers are equal.
        refusals: u32,
        /// Blocks that have ended the running receive and, in the high half, those that failed.
        blocks_done: u32,
        /// Batches that its warps have taken.
        tickets: u32,
        /// The same for a send half.
        send_tickets: u32,
        /// The ranges that a count has drawn, and the parts of a step that have ended. Zero between
        /// kernels.
        ranges_taken: u32,
        parts_sent: u32,
        /// [`Window::shape`] in the last call.
        shape: u32,
        /// From the host: the fingerprint of [`LocalParts::placement`], and this rank's experts there.
        placement: u32,
        local_experts: u32,
    }

    /// What a step tells the host.
    struct Status {
        failure: u64,
        /// One more than the token that has `bad_id`. The host clears it.
        bad_token: u64,
        bad_id: i64,
        /// [`DispatchArgs::report_number`] of the last report.
        reported: u64,
        /// For the watchdog: the last call that began, and the last that needs the network no more.
        begun: u64,
        landed: u64,
        /// Three words of that call's header and its [`Window::shape`], each below the low half of `begun`.
        refusals: u64,
        form: u64,
        shape: u64,
        window_shape: u64,
        /// As in [`SharedParts::withdrawals`].
        withdrawal: u64,
        /// The last call whose rows have begun to pass through a relay's pool.
        streamed: u64,
    }

    /// What a send says about itself. Peers must agree on all but `tokens`. The step fills in
    /// `refusals` and `plan`, so that they are right in a replayed graph.
    struct Header {
        refusals: u32,
        /// The call, the layout, top-k, the mode, the types and the options.
        form: u32,
        /// The sizes of a row and of its scales.
        shape: u32,
        /// The placement's fingerprint. A call on an old plan sends that plan's id instead. Either is
        /// mixed with [`Window::shape`] and, on its way between nodes, with the epoch.
        plan: u32,
        tokens: u32,
    }

    struct PlanHead {
        /// The same on every rank. Zero until the plan's dispatch has succeeded.
        id: u32,
        /// Rows in the layout, padding included.
        rows: u32,
        /// The most tokens that any rank sent.
        longest: u32,
        /// The length of [`PlanParts::origins`].
        arrivals: u32,
    }

    /// Where a plan's parts lie. An **arrival** is a token, of any rank, that has an expert here.
    struct PlanParts {
        head: Ptr<PlanHead>,
        /// By rank: its tokens, and how many of them came here.
        tokens: Ptr<u32>,
        per_rank: Ptr<u32>,
        /// By local expert. There is one more offset.
        per_expert: Ptr<u32>,
        offsets: Ptr<u32>,
        /// By chunk, and one more: the first arrival. There is room for at least 32.
        starts: Ptr<u32>,
        /// By arrival: its token above the bits of its home. They are in order of token, and
        /// then of home, from the next rank on.
        origins: Ptr<u32>,
        /// By area of this rank, token and slot, and from entry `arrived` on by arrival and slot. A row
        /// number is valid where the route names this rank.
        routes: Ptr<u32>,
        weights: Ptr<f32>,
        rows: Ptr<u32>,
        /// Entries for each area.
        stride: u32,
        arrived: u32,
        /// The most arrivals that fit.
        room: u32,
        top_k: u32,
        local_experts: u32,
        layout: u32,
        /// What an expert's first row is a multiple of: the alignment, or the rows in a slab.
        align: u32,
    }

    /// What every step of a call needs.
    struct Call {
        window: Window,
        plan: PlanParts,
        header: Header,
        /// By rank: totals to add [`LocalParts::waited`] to.
        waits: Ptr<u64>,
        /// Bytes in a row as it travels.
        row_bytes: u32,
        /// Rows in the caller's tensor of received rows.
        capacity: u32,
    }

    /// A caller's scales. They travel as words, and these strides count bytes.
    struct Scales {
        start: Ptr<u8>,
        /// From one row to the next or, if they are `tiled`, from one tile of rows.
        row_stride: u64,
        column_stride: u64,
        /// Unless `slab_rows` is zero, this follows each so many rows. Tiles start anew in each.
        slab_gap: u64,
        slab_rows: u32,
        tiled: u32,
        /// Unless this is zero, a row has so many scales of one byte, which cannot be moved as words.
        loose_bytes: u32,
    }

    /// Words by which the experts say that rows are finished: by local expert, and then by block of
    /// its slab.
    struct SignalWords {
        words: Ptr<u32>,
        patience_ns: u64,
        /// What a word then holds.
        value: u32,
        block_rows: u32,
        slab_blocks: u32,
        /// The most blocks of the kernel that waits for them.
        sms: u32,
    }

    /// The arguments of count, place and move.
    struct DispatchArgs {
        call: Call,
        rows: Ptr<u8>,
        scales: Scales,
        /// That of the cast to NVFP4, unless it is 1.
        global_scale: Ptr<f32>,
        ids: Ptr<u8>,
        weights: Ptr<f32>,
        copied_ids: Ptr<i64>,
        out_rows: Ptr<u8>,
        out_scales: Scales,
        out_ids: Ptr<u8>,
        out_weights: Ptr<f32>,
        out_counts: Ptr<u32>,
        out_offsets: Ptr<u32>,
        /// Totals to add the counts to.
        out_loads: Ptr<u32>,
        /// Running sums of the counts by rank, and where each expert's rows end. By rank that is a
        /// running sum too, of counts that are rounded up to `ends_align`.
        out_rank_ends: Ptr<u32>,
        out_expert_ends: Ptr<u32>,
        /// Host memory for a copy of the plan's sizes, which are its words before `starts`. If the
        /// plan itself lies there, nothing but those is placed.
        report: Ptr<u32>,
        report_number: u64,
        /// Where a window has the packets of the first message, the bytes of a message, and those of its
        /// packets.
        messages: u64,
        message_bytes: u32,
        message_stride: u32,
        /// The shared memory through which a direct rank's messages go, if they do.
        staged_bytes: u32,
        scale_words: u32,
        /// The bytes of one of `rows`, before any cast.
        source_bytes: u32,
        cast: u32,
        id_type: u32,
        out_id_type: u32,
        zero_padding: u32,
        ends_align: u32,
        moves: Moves,
        /// How many chunks a mover that does both sends ahead of where it reads.
        lead: u32,
        /// How many of those a GPU's count has stored already.
        early_chunks: u32,
        /// A direct rank sends in so many portions, of so many tokens. Those that it sends as packets
        /// are in two to the power of `split` portions each.
        portions: u32,
        portion_tokens: u32,
        split: u32,
        /// Added to the epoch to make a plan's id, which so differs between exchanges and tracks.
        salt: u32,
        /// In a weighted combine's backward pass, its rows, their weights and their type. `out_weights`
        /// then takes the weights' gradients.
        outputs: Ptr<u8>,
        output_weights: Ptr<f32>,
        output_type: u32,
    }

    /// The arguments of give back and reduce.
    struct CombineArgs {
        call: Call,
        rows: Ptr<u8>,
        gradients: Ptr<f32>,
        signals: SignalWords,
        /// The first of `biases`, and the way from it to the second.
        bias: Ptr<u8>,
        bias_gap: u64,
        /// Weights by own token and slot that stand in for the plan's.
        weights: Ptr<f32>,
        /// With those, the word of each slot's id that has its sign. A negative one drops the slot.
        id_signs: Ptr<i32>,
        /// Weights by row that stand in for the plan's. In an exact combine they are `gradients` too,
        /// and so reach home.
        row_weights: Ptr<f32>,
        out_rows: Ptr<u8>,
        out_gradients: Ptr<f32>,
        /// Where a window has the packets of the first return buffer, and the bytes of each one's.
        packets: u64,
        packet_stride: u32,
        row_type: u32,
        biases: u32,
        /// The words from one of `id_signs` to the next.
        id_words: u32,
        /// Return buffers for each token.
        buffers: u32,
        weighted: u32,
        exact: u32,
        in_place: u32,
        /// `rows` outlives the reduce, which may so read this rank's own terms there.
        keeps_own: u32,
        /// [`SharedParts::returned`] has a flag for each token, and not one for the call.
        flags_tokens: u32,
        /// How many tokens a whole combine gives back ahead of its sums. On a GPU that is from a chunk
        /// to a ring, and on the CPU less than a ring.
        lead: u32,
        moves: Moves,
        /// In latency mode, each token is summed by two to the power of so many blocks.
        split: u32,
        /// The warps of a block that list its jobs, and the arrivals in one of those.
        listers: u32,
        job_arrivals: u32,
        /// It is `exact` within each node only: a relay sums its rows with `weights`.
        relays_weigh: u32,
    }

    /// The arguments of the count that involves no other rank. The experts lie in contiguous runs.
    struct LocalCountArgs {
        ids: Ptr<u8>,
        /// Where several blocks count, these start as zeros.
        per_rank: Ptr<u32>,
        per_expert: Ptr<u32>,
        /// By token and rank.
        reached: Ptr<u8>,
        id_type: u32,
        tokens: u32,
        top_k: u32,
        experts: u32,
        ranks: u32,
        runs: Runs,
    }

    /// The arguments of the steps that choose a copy for each slot of a token.
    struct BalanceArgs {
        call: Call,
        ids: Ptr<u8>,
        copied_ids: Ptr<i64>,
        out_ids: Ptr<u8>,
        /// By rank and spare slot: its expert, or -1.
        out_copies: Ptr<i32>,
        /// Between nodes a dispatch carries the counts. These are its rows, each with all of this
        /// rank's; an id for each rank; and what it has brought, by rank.
        rows: Ptr<u32>,
        targets: Ptr<i32>,
        gathered: Ptr<u32>,
        row_words: u32,
        id_type: u32,
        out_id_type: u32,
        /// The real ones.
        experts: u32,
        spare_slots: u32,
        /// The rows of a block, in which loads are counted, and the fewest blocks that a copy takes.
        align: u32,
        cost: u32,
        /// No rank prefers its own copy.
        in_order: u32,
        step: BalanceStep,
    }

    /// The arguments of one round of a fetch or a sum of copies. It moves the same piece of each.
    struct CopiesArgs {
        call: Call,
        /// As [`BalanceArgs::out_copies`].
        copies: Ptr<i32>,
        /// That piece of the caller's first row: of experts and spare slots in a fetch, and the other
        /// way round in a sum.
        rows: Ptr<u8>,
        out_rows: Ptr<u8>,
        row_bytes: u64,
        /// The pieces lie side by side in their sender's window, from the outbox on.
        piece_bytes: u64,
        experts: u32,
        spare_slots: u32,
        /// An expert's piece has the place of its first entry in `copies`, and not of its local id.
        by_entry: u32,
        sums: u32,
        row_type: u32,
        moves: Moves,
    }

    /// The arguments of the steps that move no rows.
    struct ControlArgs {
        window: Window,
        /// A mask step masks `rank` or, if there is this, writes the mask there.
        out: Ptr<i32>,
        rank: u32,
        /// Of a withdrawal: a `WITHDRAW_` value, and what a refusal adds to [`State::refusals`].
        kind: u32,
        refusals: u32,
        step: ControlStep,
    }

    /// What a rank has on one other node: tokens, and the rows that they become there.
    struct MessageSize {
        tokens: u32,
        rows: u32,
    }

    /// How a routing message from a home to its relay begins. The weights follow, of a new plan or
    /// late ones, and after [`Window::stride`] of them the routes to that node.
    struct MessageHead {
        failure: u64,
        header: Header,
    }

    struct RelayState {
        /// The running call. A step on the side stream may outlast it, and so cannot go by [`State`].
        epoch: u64,
        /// That epoch times [`ROUNDS`], less the rounds of its combine that have yet to land.
        landed: u64,
        /// The swaps that have been posted to a [`SwapRequest`].
        posted: u64,
        /// The blocks that have ended a step on the side stream. Zero between kernels.
        blocks_done: u32,
    }

    /// How one call's rows lie in each row message. A round has those of the same chunks of every home.
    /// After its head come any gradients, as `f32` by token and slot, and then only the rows that cross.
    struct RoundLayout {
        chunks: u32,
        /// The rounds that a message has room for. In a pool they take it in turn.
        held: u32,
        /// From one round to the next, from its start to its first row, and from one row to the next.
        /// A row's scales follow it.
        bytes: u64,
        rows_at: u64,
        row_stride: u64,
    }

    /// What crosses between a rank and all its partners at once.
    struct Swap {
        /// Of each routing message, if they do.
        routing_bytes: u64,
        /// If a round does: where it starts in each message, and the most rows that it can have.
        round_at: u64,
        rows: u32,
        combining: u32,
        rounds: RoundLayout,
    }

    /// Host memory in which a GPU asks libfabric's thread for a swap. A `u32` for each message follows:
    /// the rows that it holds.
    struct SwapRequest {
        posted: u64,
        done: u64,
        swap: Swap,
    }

    /// One track's memory for what crosses between nodes. "By node" leaves out this one. Messages are
    /// numbered by node, and then by relayed rank.
    struct RelayParts {
        state: Ptr<RelayState>,
        /// The ranks that this one relays for.
        relayed: Ptr<u32>,
        /// By chunk of home, and one more, and then by message: what it holds of the chunks before.
        sizes: Ptr<MessageSize>,
        /// [`Window::stride`] for each message: a slot of each of its rows.
        lists: Ptr<u32>,
        /// By own token and slot: its row among those that its node returns.
        places: Ptr<u32>,
        /// By message.
        routing: Ptr<u8>,
        /// Row messages: in a dispatch they go out by node and come in by relayed rank, and in a combine
        /// the other way.
        outgoing: Ptr<u8>,
        incoming: Ptr<u8>,
        request: Ptr<SwapRequest>,
        routing_bytes: u64,
        message_bytes: u64,
        relayed_count: u32,
        node: u32,
        rounds: RoundLayout,
        /// The one that this step is about, and in a pool which step of it.
        round: u32,
        step: RoundStep,
    }

    /// The arguments of a relay's steps. Those on the side stream use none of the caller's memory,
    /// and no plan: the caller may drop them between the halves.
    struct RelayArgs {
        call: Call,
        relay: RelayParts,
        scale_words: u32,
        row_type: u32,
        buffers: u32,
        /// Every row crosses between nodes.
        exact: u32,
        /// Every row comes to the relay, which sums them with the weights of its routing message.
        weighs: u32,
        has_gradients: u32,
        /// For the sort alone, as in [`CombineArgs`].
        id_words: u32,
        weights: Ptr<f32>,
        id_signs: Ptr<i32>,
        /// Whether the routing messages have just come, whether a round has, and whether nothing
        /// more will.
        has_routing: u32,
        has_round: u32,
        is_last: u32,
        swap: Swap,
    }

    /// The arguments of a dispatch's own steps in a pool.
    struct RoundArgs {
        dispatch: DispatchArgs,
        relay: RelayParts,
    }

    /// The arguments of reduce. Only the general kernel takes more than the first.
    struct ReduceArgs {
        combine: CombineArgs,
        relay: RelayParts,
    }
}
