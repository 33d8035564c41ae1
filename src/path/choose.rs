//! The rules. `docs/design.md` has them as a table.

use super::*;
use crate::model::Network;
use crate::model::abi::*;

/// The value of the first rule that holds, with its reason.
macro_rules! first {
    ($($holds:expr => $value:expr, $reason:expr;)* else $otherwise:expr, $why:expr $(;)?) => {
        $(if $holds { ($value, $reason) } else)* { ($otherwise, $why) }
    };
}

const LATENCY: &str = "latency mode";
const NODES: &str = "the ranks are on several nodes";
const MASKING: &str = "dead ranks are masked";
const OVERLAPPED: &str = "the steps overlap";
const RINGS: &str = "the rows stream through the window";
const POOL: &str = "the rows pass through the relays' pools";
const AT_ONCE: &str = "nothing comes between the steps";
const PACKETS: &str = "latency mode, and very few tokens";
const SIGNALS: &str = "the rows follow the experts' signals";
const BYTE_SCALES: &str = "the scales are single bytes";
const GRADIENTS: &str = "it reverses a weighted combine";
const IN_PLACE: &str = "the combine is in place";

impl Path {
    pub(crate) fn choose(call: &CallFacts, machine: &Machine, tuning: &Tuning) -> Self {
        let (gpu, latency) = (machine.gpu.unwrap_or_default(), call.mode == Mode::Latency);
        let share = |sms: u32| (sms / tuning.side_stream_share).max(1);
        let sms = match call.sms {
            Some(asked) => asked.min(gpu.sms.latency.max(gpu.sms.throughput)),
            None if latency => gpu.sms.latency,
            None => gpu.sms.throughput,
        };
        // In latency mode each block has a thread for every other.
        let sms = if latency {
            sms.min(LATENCY_THREADS)
        } else {
            sms
        };
        let common = Self {
            kind: call.kind,
            mode: call.mode,
            dead_ranks: machine.dead_ranks,
            has_direct_ranks: call.direct_below > 0,
            sms: match machine.nodes {
                1 => (sms, 0),
                _ if latency => (sms, share(sms)),
                _ => (sms.saturating_sub(share(sms)).max(1), share(sms)),
            },
            copies: copies(machine.gpu),
            messages: messages(
                call.mode,
                call.ring.is_some(),
                machine.nodes,
                machine.network,
                call.fixed_messages,
            ),
            posts: machine.gpu.is_some() && machine.network == Some(Network::Fabric),
            rounds: rounds(call.mode, call.ring.is_some()),
            side_stream: first! {
                machine.dead_ranks == DeadRanks::Mask => SideStreamUse::InTurn, "the transfers settle which ranks are masked";
                machine.gpu.is_none() => SideStreamUse::Concurrent, "it is a thread";
                latency => SideStreamUse::InTurn, "in latency mode a step could leave the other no SM";
                call.capturing => SideStreamUse::InTurn, "a graph need not run its branches side by side";
                else SideStreamUse::Concurrent, "it has SMs of its own";
            },
            ..Self::default()
        };
        match call.kind {
            CALL_COMBINE => common.combine(call, machine, tuning),
            CALL_PLAN => Self {
                plan: first! {
                    call.counts_first => Planning::Early, "the host waits for the counts";
                    machine.gpu.is_some() && !has_separate_halves(call, machine).0 => Planning::AtOnce, AT_ONCE;
                    else Planning::Counted, "it is a call of its own";
                },
                ..common
            },
            _ => common.dispatch(call, machine, tuning),
        }
    }

    fn dispatch(self, call: &CallFacts, machine: &Machine, tuning: &Tuning) -> Self {
        use Steps::{Fused, Overlapped, Separate};
        let (latency, sms) = (call.mode == Mode::Latency, self.sms.0);
        let (direct, packets) = (call.tokens < call.direct_below, call.has_packets());
        let gpu = machine.gpu.unwrap_or_default();
        // The mover's warps, with a row each, are spread over this many chunks of every rank.
        let warps = sms * (THREADS / 32);
        let spread = warps.div_ceil(CHUNK * call.top_k.min(machine.ranks));
        let fewest = spread.max(tuning.dispatch_lead_chunks);
        let cache_rows = gpu.cache_share() / call.row_bytes;
        // Where each warp has at most one row to send, a lead would only leave some of them waiting.
        let is_short = call.tokens <= warps.min(cache_rows / tuning.dispatch_short_cache_parts);
        let lead = fewest.max(match is_short {
            true => call.tokens.div_ceil(CHUNK),
            false => cache_rows / tuning.dispatch_lead_cache_parts / CHUNK,
        });
        // A cast takes longer than a copy.
        let (casts, four_bits) = (call.cast != CAST_NONE, call.cast == CAST_NVFP4);
        let lead = lead + u32::from(casts) * lead / 2;
        let lead = call.ring.map_or(lead, |ring| lead.min(ring / 2));
        let (separate, because) = has_separate_halves(call, machine);
        let steps = first! {
            call.ring.is_some() => Overlapped { lead }, RINGS;
            machine.gpu.is_none() => Separate, "the CPU runs one step at a time";
            separate => Separate, because;
            latency => Separate, LATENCY;
            call.tokens <= fewest * CHUNK => Separate, "there are few tokens";
            else Overlapped { lead }, "the links start sooner, and find the rows in L2";
        };

        let early_rows = tuning.dispatch_early_bytes_per_sm / call.row_bytes;
        let early_rows = early_rows.min(tuning.dispatch_early_rows_per_sm) * sms.min(COUNT_RANGES);
        let early_chunks = match (steps.0, call.kind) {
            (Overlapped { lead }, CALL_DISPATCH)
                if !call.has_byte_scales && !four_bits && machine.nodes == 1 =>
            {
                lead.min(early_rows / CHUNK)
            }
            _ => 0,
        };

        let plan = first! {
            call.kind == CALL_REDISPATCH => Planning::Reused, "the call follows an old plan";
            call.counts_first => Planning::Early, "the host waits for the counts";
            machine.gpu.is_none() => Planning::Counted, "there is no GPU";
            machine.nodes > 1 && call.ring.is_some() => Planning::Counted, POOL;
            steps.0 != Separate && !call.pauses => Planning::AtOnce, AT_ONCE;
            !latency => Planning::Counted, "throughput mode";
            call.ring.is_some() => Planning::Counted, RINGS;
            call.zero_padding => Planning::Counted, "zeroing the padding needs the offsets first";
            !call.has_full_plan => Planning::Counted, "the plan lacks the room for every token";
            !direct => Planning::Counted, "this rank is not direct";
            numbering_bytes(call.local_experts, machine.ranks) > gpu.shared_bytes
                => Planning::Counted, "the counts do not fit in shared memory";
            else Planning::InGather, "there are few tokens";
        };
        let fuses = plan.0 == Planning::InGather && !separate && !call.is_sized;
        // The first portion has the summary, and no tokens if there is an SM to spare.
        let split = u32::from(packets) * split(call, sms, machine.ranks);
        let portion_tokens = call.tokens.div_ceil(sms.max(1)).max(1);
        let portions = ((call.tokens.div_ceil(portion_tokens) << split) + 1).min(sms);
        let send = first! {
            machine.nodes > 1 && call.ring.is_some() => Kernel::RoundDispatch, POOL;
            direct => Kernel::LatencyDispatch, "latency mode, and few tokens";
            call.has_byte_scales => Kernel::MoveBytes, BYTE_SCALES;
            call.makes_gradients && steps.0 != Separate => Kernel::MoveGradients, GRADIENTS;
            four_bits => Kernel::MoveBytes, "the rows are cast to four bits";
            casts => Kernel::MoveCast, "the rows are cast";
            else Kernel::MoveCopy, "the rows travel as they are";
        };
        Self {
            steps: if fuses { (Fused, AT_ONCE) } else { steps },
            early_chunks,
            plan,
            send,
            receive: first! {
                send.0 == Kernel::RoundDispatch => send.0, POOL;
                plan.0 == Planning::InGather => Kernel::LatencyDispatch, "it also plans";
                call.has_byte_scales => Kernel::MoveBytes, BYTE_SCALES;
                call.makes_gradients => Kernel::MoveGradients, GRADIENTS;
                steps.0 == Separate => Kernel::MoveCopy, "the steps are separate";
                else send.0, OVERLAPPED;
            },
            portions: [portions, portion_tokens].map(|size| size * u32::from(direct)),
            stages: packets || (portion_tokens == 1 && call.message_bytes <= PACKET_ROW_BYTES),
            split,
            flags: first! {
                packets => Flags::Packet, PACKETS;
                direct => Flags::Token, "this rank is direct";
                else Flags::Chunk, "this rank is not direct";
            },
            ..self
        }
    }

    fn combine(self, call: &CallFacts, machine: &Machine, tuning: &Tuning) -> Self {
        use Steps::{Fused, Overlapped, Separate};
        // Latency mode's kernel flags every token, which a ring has no room for, and it has a thread
        // for each rank.
        let latency =
            call.mode == Mode::Latency && call.ring.is_none() && machine.ranks <= LATENCY_THREADS;
        let sms = self.sms.0;
        let (gpu, unchanged) = (machine.gpu.unwrap_or_default(), call.exact || !call.grouped);
        let (separate, because) = has_separate_halves(call, machine);
        let own_rows = first! {
            call.in_place => OwnRows::Returned, IN_PLACE;
            call.has_packets() => OwnRows::Returned, PACKETS;
            separate => OwnRows::Returned, because;
            machine.gpu.is_none() && !unchanged => OwnRows::Returned, "the CPU sums them first";
            else OwnRows::Kept, "the caller's rows outlast the call";
        };

        // The most that comes back for a token, as sums by rank.
        let token_bytes = call.top_k.min(machine.ranks) * call.row_bytes;
        let fewest_sms = match gpu.generation {
            10.. => tuning.combine_overlap_sms_from_sm_100,
            _ => tuning.combine_overlap_sms,
        };
        let lead = gpu.cache_share() / 3 * tuning.combine_lead_cache_thirds / token_bytes;
        // Each listing warp has a job in hand, whose rows add to the lead.
        let for_a_lister = tuning.combine_lead_tokens_per_sm * sms.max(1);
        let listers = (lead / for_a_lister).clamp(1, MOST_LISTERS);
        let lead = lead.saturating_sub(listers * for_a_lister / 4);
        // The CPU waits for a credit where it stands, so it keeps the mover's order.
        let lead = match (machine.gpu, call.ring) {
            (None, Some(ring)) => ring / 2 * CHUNK,
            (_, Some(ring)) => lead.min(ring / 2 * CHUNK).max(CHUNK),
            _ => lead.max(CHUNK),
        };
        let steps = first! {
            call.in_place => Separate, IN_PLACE;
            call.ring.is_some() => Overlapped { lead }, RINGS;
            machine.gpu.is_none() => Separate, "the CPU runs one step at a time";
            separate => Separate, because;
            call.has_packets() => Separate, PACKETS;
            token_bytes < tuning.combine_overlap_token_bytes => Separate, "the rows are short";
            sms < fewest_sms => Separate, "so few SMs set the pace themselves";
            call.tokens < tuning.combine_overlap_tokens_per_sm * sms => Separate, "there are few tokens";
            else Overlapped { lead }, "the sums find the rows in L2";
        };
        let fuses = steps.0 == Separate && latency && !separate && machine.gpu.is_some();
        let whole = match call.packet_below {
            _ if machine.nodes > 1 => Kernel::ReduceGeneral,
            0 => Kernel::WholeCombine,
            _ => Kernel::LatencyWholeCombine,
        };
        Self {
            steps: if fuses { (Fused, AT_ONCE) } else { steps },
            own_rows,
            listers,
            job_arrivals: (2 * tuning.combine_job_bytes / listers.min(2) / call.row_bytes)
                .clamp(1, 32.min(32 / call.top_k * 2)),
            send: first! {
                steps.0 != Separate => whole, OVERLAPPED;
                call.has_signals => Kernel::GiveBackSignalled, SIGNALS;
                latency => Kernel::LatencyCombine, LATENCY;
                call.in_place => Kernel::GiveBackInPlace, IN_PLACE;
                unchanged => Kernel::GiveBackCopy, "the rows go back as they are";
                else Kernel::GiveBackSum, "a rank sums its rows of a token";
            },
            receive: first! {
                steps.0 != Separate => whole, OVERLAPPED;
                machine.nodes > 1 => Kernel::ReduceGeneral, NODES;
                machine.dead_ranks == DeadRanks::Mask => Kernel::ReduceGeneral, MASKING;
                latency => Kernel::LatencyCombine, LATENCY;
                else Kernel::Reduce, "the steps are separate";
            },
            split: u32::from(latency && steps.0 == Separate)
                * split(
                    call,
                    sms,
                    call.row_bytes.div_ceil(tuning.latency_split_bytes),
                ),
            // Ranks agree on whether this is `Call`.
            flags: first! {
                call.has_packets() => Flags::Packet, PACKETS;
                call.in_place && !latency => Flags::Call, "no row moves";
                else Flags::Token, "home sums each as it comes";
            },
            ..self
        }
    }
}

/// [`Path::split`], for a token that has work for `most` blocks.
fn split(call: &CallFacts, sms: u32, most: u32) -> u32 {
    (sms / call.tokens.max(1)).min(most).max(1).ilog2()
}

/// Whether a receive half can share neither work nor memory with its send half.
fn has_separate_halves(call: &CallFacts, machine: &Machine) -> Chosen<bool> {
    first! {
        machine.nodes > 1 => true, NODES;
        machine.dead_ranks == DeadRanks::Mask => true, MASKING;
        call.has_signals => true, SIGNALS;
        else !call.whole, "the call is in halves";
    }
}

/// The tokens of the outbox's ring that a dispatch uses. A ring that stays in L2 is never written to
/// memory. Only what ranks agree on goes into this.
pub fn outbox_tokens(window: &Window, row_bytes: u32, top_k: u32, machine: &Machine) -> u32 {
    /// The arrivals that a ring has room for, so that all warps have work.
    const FEWEST_ARRIVALS: u32 = 2816;
    let Some(bytes) = (machine.outbox_bytes).filter(|_| window.has_rings() && window.nodes == 1)
    else {
        return window.ring_tokens;
    };
    let fewest =
        (FEWEST_ARRIVALS / top_k.min(window.ranks)).max(window.max_tokens.div_ceil(1 << LAP_BITS));
    let tokens = (bytes / row_bytes / CHUNK * CHUNK).max(fewest.next_multiple_of(CHUNK));
    tokens.min(window.ring_tokens)
}

pub fn copies(gpu: Option<Gpu>) -> Chosen<Copier> {
    let Some(gpu) = gpu else {
        return (Copier::Cpu, "there is no GPU");
    };
    first! {
        gpu.generation < 9 => Copier::Plain, "GPUs before sm_90 have no TMA";
        !gpu.allows_tma => Copier::Plain, "TMA is turned off";
        else Copier::Tma, "the GPU has it";
    }
}

pub fn messages(
    mode: Mode,
    streams: bool,
    nodes: u32,
    network: Option<Network>,
    fixed_messages: bool,
) -> Chosen<Messages> {
    let may_wait = mode == Mode::Throughput && !fixed_messages;
    first! {
        nodes == 1 => Messages::None, "there is one node";
        streams && may_wait => Messages::Exact, "the host counts the rounds";
        network == Some(Network::Fabric) => Messages::Trimmed, "libfabric sizes a write as it goes";
        may_wait => Messages::Exact, "the host may wait for the routing";
        mode == Mode::Latency => Messages::Fixed, LATENCY;
        else Messages::Fixed, "the settings ask for it";
    }
}

pub fn rounds(mode: Mode, streams: bool) -> Chosen<Rounds> {
    first! {
        streams => Rounds::Pooled, RINGS;
        mode == Mode::Latency => Rounds::One, "each costs a trip over the network";
        else Rounds::Several, "the node works while rows cross";
    }
}
