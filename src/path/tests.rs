use super::*;
use crate::model::abi::{
    CALL_COMBINE, CALL_DISPATCH, CALL_PLAN, CALL_REDISPATCH, CAST_FP8, CAST_NVFP4, Window,
};

/// A whole call of DeepSeek-V3's shape on a node of eight H100s.
struct Case(CallFacts, Machine, Gpu, Tuning);
type Change = fn(&mut Case);

fn path(kind: u32, change: Change) -> Path {
    let mut case = Case(CallFacts::default(), NODE, H100, Tuning::DEFAULT);
    let call = &mut case.0;
    (call.kind, call.whole, call.tokens) = (kind, true, 4096);
    (call.top_k, call.row_bytes, call.local_experts) = (8, 14336, 32);
    call.has_full_plan = true;
    change(&mut case);
    let Case(call, machine, gpu, tuning) = case;
    let gpu = machine.gpu.and(Some(gpu));
    Path::choose(&call, &Machine { gpu, ..machine }, &tuning)
}

#[rustfmt::skip]
const NODE: Machine = Machine {
    ranks: 8, nodes: 1, dead_ranks: DeadRanks::Fail, network: None, outbox_bytes: None, packet_tokens: 32, gpu: Some(H100),
};
#[rustfmt::skip]
const H100: Gpu = Gpu {
    generation: 9, allows_tma: true, cache_bytes: 50 << 20, shared_bytes: 200 << 10,
    sms: Sms { throughput: 16, latency: 132, side_by_side: 1 },
};

fn decode(case: &mut Case) -> &mut Case {
    (case.0.mode, case.0.tokens, case.0.direct_below) = (Mode::Latency, 128, 513);
    case
}

fn few(case: &mut Case, tokens: u32) -> &mut Case {
    (decode(case).0.packet_below, case.0.tokens) = (33, tokens);
    case
}

/// Each change, the kernels in order, and a part of the description.
fn check(kind: u32, cases: &[(Change, &str, &str)]) {
    for (number, &(change, kernels, words)) in cases.iter().enumerate() {
        let path = path(kind, change);
        assert_eq!(path.kernels().join(" "), kernels, "{number}: {path}");
        assert!(path.to_string().contains(words), "{number}: {path}");
        assert!(path.choices().iter().all(|it| !it.reason.is_empty()));
    }
}

#[test]
#[rustfmt::skip]
fn a_dispatch_takes_the_documented_path() {
    let (overlapped, separate) = ("count_and_place move_copy", "count move_copy place move_copy");
    let (fused, halves) = ("latency_dispatch", "latency_dispatch latency_dispatch");
    let unfused = "latency_dispatch unpack place move_copy";
    let relayed = "relay_open count move_copy relay_sort relay_pack relay_land place move_copy";
    check(CALL_PLAN, &[
        (|_| (), "count_and_place", "plan: at_once"),
        (|it| it.0.whole = false, "count place", "plan: counted"),
        (|it| it.1.nodes = 2, "relay_open count relay_sort relay_land place", "side_stream"),
    ]);
    check(CALL_DISPATCH, &[
        (|_| (), overlapped, "steps: overlapped"),
        (|it| it.0.cast = CAST_FP8, "count_and_place move_cast", "cast"),
        (|it| it.0.cast = CAST_NVFP4, "count_and_place move_bytes", "four bits"),
        (|it| it.0.has_byte_scales = true, "count_and_place move_bytes", "single bytes"),
        (|it| (it.0.kind, it.0.makes_gradients) = (CALL_REDISPATCH, true), "move_gradients", "weighted combine"),
        (|it| it.0.kind = CALL_REDISPATCH, "move_copy", "plan: reused"),
        (|it| it.0.whole = false, separate, "in halves"),
        (|it| it.0.pauses = true, "count place move_copy", "plan: counted"),
        (|it| it.0.counts_first = true, "count place move_copy", "plan: early"),
        (|it| (it.0.whole, it.0.counts_first) = (false, true), separate, "plan: early"),
        (|it| it.0.tokens = 65, overlapped, "flags: chunk"),
        (|it| it.0.tokens = 64, separate, "few tokens"),
        (|it| (it.0.tokens, it.0.ring) = (0, Some(1)), overlapped, "stream"),
        (|it| (it.0.mode, it.0.ring) = (Mode::Latency, Some(9)), overlapped, "stream"),
        (|it| (it.1.gpu, it.0.ring) = (None, Some(9)), "", "steps: overlapped"),
        (|it| it.2.generation = 8, overlapped, "copies: plain (GPUs before"),
        (|it| it.2.allows_tma = false, overlapped, "turned off"),
        (|it| it.1.nodes = 2, relayed, "messages: exact"),
        (|it| it.1.nodes = 2, relayed, "on up to 11 SMs"),
        (|it| (it.1.nodes, it.0.fixed_messages) = (2, true), relayed, "messages: fixed"),
        (|it| (it.1.nodes, it.1.network) = (2, Some(crate::model::Network::Fabric)),
            "relay_open count move_copy relay_sort relay_pack relay_post relay_land place move_copy", "messages: trimmed"),
        (|it| (it.1.nodes, it.0.ring) = (2, Some(4)),
            "relay_open count relay_sort relay_land place round_dispatch relay_pack", "rounds: pooled"),
        (|it| (it.1.nodes, it.0.capturing) = (2, true), relayed, "side_stream: in_turn"),
        (|it| (it.1.dead_ranks, it.0.kind) = (DeadRanks::Mask, CALL_REDISPATCH),
            "move_copy settle_absent move_copy zero_absent", "masked"),
        (|it| it.1.nodes = 2, relayed, "rounds: several"),
        (|it| decode(it).1.nodes = 2,
            "relay_open latency_dispatch relay_sort relay_pack relay_land latency_dispatch", "rounds: one"),
        (|it| decode(it).0.tokens = 0, fused, "flags: token"),
        (|it| _ = few(it, 32), fused, "flags: packet"),
        (|it| _ = few(it, 33), fused, "flags: token"),
        (|it| decode(it).0.whole = false, halves, "steps: separate"),
        (|it| decode(it).0.is_sized = true, halves, "steps: separate"),
        (|it| decode(it).0.counts_first = true, unfused, "plan: early"),
        (|it| decode(it).0.kind = CALL_REDISPATCH, "latency_dispatch move_copy", "plan: reused"),
        (|it| few(it, 1).0.zero_padding = true, unfused, "flags: packet"),
        (|it| decode(it).0.tokens = 512, fused, "plan: in_gather"),
        (|it| decode(it).0.tokens = 513, "count move_copy unpack place move_copy", "flags: chunk"),
        (|it| decode(it).0.has_full_plan = false, unfused, "lacks the room"),
        (|it| decode(it).2.sms.latency = 1, fused, "steps: fused"),
        (|it| decode(it).0.zero_padding = true, unfused, "padding"),
        (|it| decode(it).2.shared_bytes = 100, unfused, "shared memory"),
        (|it| decode(it).1.gpu = None, "", "on the CPU\n  steps: separate"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_combine_takes_the_documented_path() {
    let (whole, separate) = ("whole_combine", "give_back_copy reduce");
    check(CALL_COMBINE, &[
        (|_| (), whole, "own_rows: kept"),
        (|it| it.0.tokens = 64, whole, "steps: overlapped"),
        (|it| it.0.tokens = 63, separate, "few tokens"),
        (|it| _ = few(it, 32), "latency_combine", "own_rows: returned"),
        (|it| _ = few(it, 33), "latency_combine", "own_rows: kept"),
        (|it| _ = few(it, 528), "latency_whole_combine", "steps: overlapped"),
        (|it| it.2.sms.throughput = 15, separate, "so few SMs"),
        (|it| it.2.generation = 10, separate, "so few SMs"),
        (|it| it.3.combine_overlap_sms = 99, separate, "flags: token"),
        (|it| (it.0.tokens, it.0.row_bytes, it.0.ring) = (0, 16, Some(1)), whole, "stream"),
        (|it| (decode(it).0.in_place, it.0.ring) = (true, Some(1)), "give_back_in_place reduce", "flags: call"),
        (|it| it.0.whole = false, separate, "own_rows: returned"),
        (|it| (it.2.generation, it.2.sms.throughput) = (10, 32), whole, "32 SMs"),
        (|it| it.0.row_bytes = 4096, whole, "flags: token"),
        (|it| it.0.row_bytes = 4080, separate, "rows are short"),
        (|it| (it.0.whole, it.0.grouped) = (false, true), "give_back_sum reduce", "in halves"),
        (|it| (it.0.whole, it.0.grouped, it.0.exact) = (false, true, true), separate, "as they are"),
        (|it| it.0.in_place = true, "give_back_in_place reduce", "flags: call"),
        (|it| it.1.dead_ranks = DeadRanks::Mask, "give_back_copy settle_absent reduce_general", "masked"),
        (|it| it.1.nodes = 2,
            "relay_open relay_sort give_back_copy relay_collect relay_land reduce_general", "several nodes"),
        (|it| decode(it).0.tokens = 527, "latency_combine", "steps: fused"),
        (|it| decode(it).0.whole = false, "latency_combine latency_combine", "in halves"),
        (|it| decode(it).1.ranks = 513, separate, "few tokens"),
        (|it| decode(it).0.tokens = 528, whole, "latency mode"),
        (|it| it.1.gpu = None, "", "own_rows: kept"),
        (|it| (it.1.gpu, it.0.grouped) = (None, true), "", "own_rows: returned"),
    ]);
}

#[test]
fn a_lead_fills_the_cache_and_leaves_every_sm_work() {
    let cases: [(u32, Change, u32); 12] = [
        (CALL_DISPATCH, |_| (), 12),
        (CALL_DISPATCH, |it| it.0.cast = CAST_FP8, 18),
        (CALL_DISPATCH, |it| it.2.sms.side_by_side = 8, 2),
        (
            CALL_DISPATCH,
            |it| (it.2.sms.side_by_side, it.1.ranks) = (8, 2),
            8,
        ),
        (CALL_DISPATCH, |it| it.0.tokens = 512, 16),
        (
            CALL_DISPATCH,
            |it| (it.2.sms.side_by_side, it.0.tokens) = (8, 512),
            2,
        ),
        (CALL_DISPATCH, |it| it.0.ring = Some(3), 1),
        (CALL_DISPATCH, |it| it.0.ring = Some(1), 0),
        (CALL_COMBINE, |_| (), 272),
        (CALL_COMBINE, |it| it.0.ring = Some(1), 32),
        (CALL_COMBINE, |it| it.2.sms.side_by_side = 8, 32),
        (CALL_COMBINE, |it| it.2.cache_bytes = 1 << 10, 32),
    ];
    for (kind, change, lead) in cases {
        assert_eq!(path(kind, change).steps.0, Steps::Overlapped { lead });
    }
}

#[test]
fn an_outbox_ring_fits_the_cache_and_leaves_every_warp_work() {
    // The agreed bytes, the window's ring and its most tokens, top-k, and the tokens that are used.
    let cases = [
        (None, 4096, 65536, 8, 4096),
        (Some(16 << 20), 4096, 65536, 8, 2336),
        (Some(16 << 20), 4096, 4096, 8, 4096),
        (Some(16 << 20), 480, 4096, 8, 480),
        (Some(2 << 20), 480, 4096, 8, 352),
        (Some(2 << 20), 4096, 65536, 1, 2816),
        (Some(2 << 20), 4096, 1 << 26, 8, 1024),
    ];
    for (outbox_bytes, ring_tokens, max_tokens, top_k, used) in cases {
        let window = Window {
            ranks: 8,
            nodes: 1,
            ring_tokens,
            max_tokens,
            ..Window::default()
        };
        let machine = Machine {
            outbox_bytes,
            ..NODE
        };
        assert_eq!(outbox_tokens(&window, 7168, top_k, &machine), used);
    }
}
