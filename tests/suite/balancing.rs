//! What holds of balancing for any routing, and of a placement that is made from loads.

use anyhow::{Result, anyhow, ensure};
use ferry_ep::harness::{Loads, Round};
use ferry_ep::suite::rig::{Rig, RoundBuilder};
use ferry_ep::workload::Shape;
use ferry_ep::{Layout, Placement};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

tests! { [on_one_node on_nodes] each_row_arrives_once_and_the_busiest_rank_is_no_worse_off: run }

/// Tokens choose among the first `chosen` experts, which may all lie on one rank.
fn cases() -> impl Strategy<Value = RoundBuilder> {
    let tokens = vec(prop_oneof![Just(0), 0..90usize], 1..=8);
    let sizes = (1..30usize, 1..7usize, 1..30i32, 1..4usize, 0..12usize);
    (tokens, sizes, any::<u32>()).prop_map(
        |(tokens, (experts, top_k, chosen, spare, cost), seed)| {
            let (shape, layout) = (
                Shape::new(16, experts, top_k),
                Layout::ByExpert { align: 1 },
            );
            let builder = RoundBuilder::varied(shape, &tokens, seed.into(), layout).balanced(spare);
            let narrow = |_, _, ids: &mut [i32], _: &mut [f32]| {
                ids.iter_mut()
                    .for_each(|id| *id = *id.min(&mut (chosen - 1)))
            };
            builder.route(narrow).with(|spec| spec.copy_cost = cost)
        },
    )
}

/// The calls are then compared with the same reference.
fn check_properties(round: &Round) -> Result<()> {
    let (spec, slots, experts) = (&round.spec, &round.slots, round.spec.shape.experts);
    let expert_of = |id: i32| match (id as usize).checked_sub(experts) {
        Some(slot) if id >= 0 => slots.copies[slot],
        _ => id,
    };
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for (routes, chosen) in round.routes.iter().zip(&slots.ids) {
        ensure!(
            chosen
                .iter()
                .map(|&id| expert_of(id))
                .eq(routes.ids.iter().copied())
        );
        for (all, ids) in [(&mut before, &routes.ids), (&mut after, chosen)] {
            let distinct = |ids: &[i32]| std::collections::BTreeSet::from_iter(ids.to_vec());
            all.extend(ids.chunks(spec.shape.top_k).flat_map(distinct));
        }
    }
    ensure!(before.len() == after.len(), "a repeated id gave two rows");
    for (slot, &expert) in slots.copies.iter().enumerate().filter(|it| *it.1 >= 0) {
        let nodes = spec.nodes.as_ref().unwrap();
        let (holder, owner) = (
            slot / spec.spare_slots,
            round.placement.ranks_of(expert as usize)[0],
        );
        let rows = after.iter().filter(|&&id| id == (experts + slot) as i32);
        ensure!(holder != owner && nodes.node_of(holder) == nodes.node_of(owner));
        ensure!(rows.count() >= spec.copy_cost.max(1));
    }
    let busiest = |ids| Loads::of(&slots.placement, [ids]).0.into_iter().max();
    ensure!(busiest(&after) <= busiest(&before));
    Ok(())
}

fn each_row_arrives_once_and_the_busiest_rank_is_no_worse_off(rig: &Rig) -> Result<()> {
    let config = Config {
        cases: if rig.spans_nodes() { 12 } else { 96 },
        rng_seed: RngSeed::Fixed(1),
        max_shrink_time: 5000,
        failure_persistence: None,
        ..Config::default()
    };
    let test = |builder: RoundBuilder| {
        let rig = rig.with_ranks(builder.routes.len());
        let properties = rig
            .build([builder.clone()])
            .and_then(|it| check_properties(&it[0]));
        let result = properties.and_then(|()| rig.run_rounds([builder]));
        result.map_err(|error| TestCaseError::fail(format!("{error:#}")))
    };
    (TestRunner::new(config).run(&cases(), test)).map_err(|error| anyhow!("{error}"))
}

#[test]
fn a_placement_from_loads_copies_the_busiest_experts_and_evens_out_the_ranks() {
    let loads = [[900, 10, 10], [300, 10, 10], [10, 10, 10], [10, 10, 10]];
    let before = Placement::contiguous(12, 4).unwrap();
    let after = before.rebalanced(&loads, 4).unwrap();
    assert_eq!(
        [0, 3, 4].map(|expert| after.ranks_of(expert).len()),
        [4, 2, 1]
    );
    let rows = |expert: usize| loads.as_flattened()[expert] / after.ranks_of(expert).len() as u64;
    for held in (0..4).map(|rank| after.experts_of(rank)) {
        assert!(held.len() == 4 && held.is_sorted_by(|a, b| a < b));
        assert!(held.into_iter().map(rows).sum::<u64>() < 400);
    }
    assert!(before.rebalanced(&loads[..3], 4).is_err() && after.rebalanced(&loads, 4).is_err());
}
