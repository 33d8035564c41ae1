//! One window in several shapes.

use anyhow::{Result, ensure};
use ferry_ep::{Config, Error, MAX_EXPERTS};

use super::graphs::{recordable, same_shapes};
use crate::harness::Round;
use crate::suite::rig::{
    Calls, LAYOUTS, Recording, Rig, RoundBuilder, RoundTrip, failure, refused, run_rounds, trips,
};
use crate::workload::Shape;

fn rounds_of(rig: &Rig, [hidden, top_k, tokens]: [usize; 3], seed: u64) -> Result<Vec<Round>> {
    // Some shapes have fewer experts than there are ranks.
    let experts = [rig.shape().experts, 7, 2][seed as usize % 3];
    let shape = Shape::new(hidden, experts, top_k);
    let tokens = Vec::from_iter((0..rig.ranks).map(|rank| tokens * (rank % 3) / 2));
    let builder = RoundBuilder::varied(shape, &tokens, seed, LAYOUTS[seed as usize % 3]);
    let exact = builder.spec.exact;
    rig.build([builder.exactly(exact)])
}

/// The settings of set-up. Between nodes, the rows of few tokens leave no room for the routing of more.
fn roomy(rig: &Rig) -> Config {
    let short_rows = Config::new(64, rig.shape().experts, 9).combine_bytes(256);
    match rig.spans_nodes() {
        true => rig.configure(short_rows.max_tokens(2600).exact(true)),
        false => rig.config_for_any_round(160, true),
    }
}

/// The calls are queued back to back, so a rank may be a shape ahead of its peers.
pub fn a_window_takes_one_shape_after_another(rig: &Rig) -> Result<()> {
    // Each hidden size, top-k and most tokens, and whether the rows then stream.
    let shapes = [
        ([528, 5, 40], false),
        ([32, 2, 400], false),
        ([1024, 3, 900], true),
        ([2048, 1, 20], false),
        ([16, 9, 2600], !rig.spans_nodes()),
    ];
    let rig = &rig.with_ranks(3);
    let all = (shapes.iter().zip(0..)).map(|(&(shape, _), seed)| rounds_of(rig, shape, seed));
    let all = all.collect::<Result<Vec<_>>>()?;
    rig.run(&roomy(rig), |rank, exchange| {
        let (bytes, mut made) = (exchange.window_bytes(), Vec::new());
        for (rounds, (shape, streams)) in all.iter().zip(shapes) {
            exchange.reshape(&rig.config(rounds))?;
            ensure!(exchange.ring_tokens().is_some() == streams, "{shape:?}");
            made.extend(trips(rank, exchange, rounds, Calls::Whole)?);
        }
        // Each shape in turn dispatches, and combines when the next has dispatched.
        for turn in 0..made.len() {
            for (index, calls) in [(turn, 0..1), (turn.max(1) - 1, 1..2), (turn, 1..2)] {
                exchange.reshape(&rig.config(&all[index]))?;
                made[index].calls(calls, exchange)?;
            }
        }
        ensure!(exchange.window_bytes() == bytes);
        made.iter().try_for_each(|trip| trip.check(exchange))
    })
}

pub fn reserved_bytes_serve_a_shape_of_any_size_with_or_without_masking(rig: &Rig) -> Result<()> {
    const BYTES: usize = 64 << 20;
    // Each hidden size, number of experts, top-k and most tokens.
    let shapes = [
        [528, 48, 16, 20],
        [64, 1000, 32, 300],
        [2048, 2, 1, 5],
        [16, 8192, 3, 40],
        [256, 5, 4, 3],
    ];
    let rig = &rig.with_ranks(3);
    for masks in [false, true]
        .into_iter()
        .filter(|&masks| !masks || rig.can_mask())
    {
        let settings = |config: Config| config.reserved_bytes(BYTES).mask_dead_ranks(masks);
        let build = |([hidden, experts, top_k, tokens], seed): ([usize; 4], u64)| {
            let (shape, layout) = (
                Shape::new(hidden, experts, top_k),
                LAYOUTS[seed as usize % 2],
            );
            let builder = RoundBuilder::varied(shape, &[tokens, 0, tokens / 2], seed, layout);
            rig.build([match masks {
                true => {
                    (builder.exactly(seed % 4 == 1)).with(|spec| spec.unrelayed = rig.spans_nodes())
                }
                false => builder.with(|spec| spec.in_place |= seed >= 3 && !rig.spans_nodes()),
            }])
        };
        let all = shapes
            .into_iter()
            .zip(0..)
            .map(build)
            .collect::<Result<Vec<_>>>()?;
        let first = Config::new(8, MAX_EXPERTS, 8).max_tokens(1).exact(true);
        let first = settings(rig.configure(first));
        rig.run(&first, |rank, exchange| {
            // Between nodes only the rank that relays most needs them all.
            let least = if rig.spans_nodes() { 0 } else { BYTES - 4096 };
            ensure!((least..=BYTES).contains(&exchange.window_bytes()));
            for (rounds, sms) in all.iter().chain(all.iter().rev()).zip(1..) {
                exchange.reshape(&settings(rig.config(rounds)))?;
                exchange.set_sms(Some(sms))?;
                run_rounds(rank, exchange, rounds)?;
                let held = exchange.last_path().and_then(|path| path.sms());
                ensure!(
                    held.is_none_or(|held| held <= sms),
                    "{held:?} SMs for {sms}"
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_graph_keeps_the_shape_that_it_was_captured_in(rig: &Rig) -> Result<()> {
    let rig = &recordable(&rig.with_ranks(3));
    let replayed = rig.build(same_shapes(rig, LAYOUTS[2], &rig.tokens(0), 3))?;
    let called = rounds_of(rig, [1024, 3, 900], 1)?;
    rig.run(&roomy(rig), |rank, exchange| {
        exchange.reshape(&rig.config(&replayed))?;
        let mut recording = Recording::new(rank, exchange, &replayed[0], rig.mode.into())?;
        for round in &replayed {
            exchange.reshape(&rig.config(&replayed))?;
            recording.load(exchange, round)?;
            exchange.reshape(&rig.config(&called))?;
            run_rounds(rank, exchange, &called)?;
            // The CPU has no graphs, and makes the calls again.
            if !rig.machine.is_cuda() {
                exchange.reshape(&rig.config(&replayed))?;
            }
            recording.launch(exchange)?;
            recording.check(exchange)?;
        }
        rank.barrier()
    })
}

pub fn ranks_in_different_shapes_are_all_told(rig: &Rig) -> Result<()> {
    let rounds = rig.build([rig.round(0)])?;
    let config = rig.config_for_any_round(160, true);
    rig.run(&config, |rank, exchange| {
        if rank.index == 1 {
            exchange.reshape(&config.clone().max_tokens(41))?;
        }
        let mut trip = RoundTrip::new(rank, exchange, &rounds[0], Calls::Whole)?;
        rank.barrier()?;
        let error = failure(trip.dispatch(exchange), exchange)?;
        let is_due =
            matches!(&error, Error::Mismatch { difference, .. } if difference.contains("shapes"));
        ensure!(is_due, error);
        Ok(())
    })
}

pub fn a_shape_that_does_not_fit_is_refused_and_changes_nothing(rig: &Rig) -> Result<()> {
    let rounds = rig.build([rig.round(0)])?;
    let config = rig.config(&rounds);
    let cases = [
        (config.clone().combine_bytes(1 << 17), "does not fit"),
        (config.clone().max_tokens(1 << 22), "does not fit"),
        (config.clone().max_tokens(0), "max_tokens"),
        (config.clone().tracks(2), "tracks is no part of a shape"),
        (
            rig.configure(Config::new(528, 99, 5)),
            "99 experts, and set-up made room for",
        ),
    ];
    rig.run(&config, |rank, exchange| {
        for (config, words) in &cases {
            refused(exchange.reshape(config), &[words])?;
        }
        run_rounds(rank, exchange, &rounds)
    })?;
    if !rig.can_mask() {
        return Ok(());
    }
    // Rows cannot stream there.
    let masking = config.clone().mask_dead_ranks(true);
    rig.run(&masking, |_, exchange| {
        refused(
            exchange.reshape(&masking.clone().max_tokens(1000)),
            &["does not fit"],
        )
    })
}
