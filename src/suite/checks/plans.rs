//! A plan outlives the call that made it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ferry_ep::{Dtype, Tensor};

use crate::suite::rig::{Calls, LAYOUTS, Rig, RoundBuilder, RoundTrip, set_up, trips};
use crate::workload::Shape;

pub fn a_plan_sends_other_rows_the_same_way(rig: &Rig) -> Result<()> {
    let builders = rig
        .varied(3)
        .flat_map(|builder| [10, 11, 12, 13, 14].map(|seed| builder.again(seed)));
    let rounds = rig.build(builders)?;
    rig.run_reusing(&rounds, |rank, exchange| {
        for rounds in rounds.chunks(5) {
            let mut trip = RoundTrip::new(rank, exchange, &rounds[0], Calls::Whole)?;
            trip.run(exchange)?;
            for round in &rounds[1..] {
                trip =
                    RoundTrip::new(rank, exchange, round, Calls::of(round))?.following(trip.plan);
                trip.run(exchange)?;
            }
        }
        Ok(())
    })
}

pub fn a_plan_says_where_each_row_came_from(rig: &Rig) -> Result<()> {
    let rounds = rig.build(rig.varied(3))?;
    rig.run_reusing(&rounds, |rank, exchange| {
        for round in &rounds {
            let mut trip = RoundTrip::new(rank, exchange, round, Calls::Whole)?;
            trip.run(exchange)?;
            let (it, top_k) = (exchange.contents(&trip.plan)?, round.spec.shape.top_k);
            let origins = Vec::from_iter(it.homes.iter().zip(&it.tokens));
            ensure!(origins.is_sorted(), "the tokens are {origins:?}");
            let slots = (0..).zip(&it.rows).filter(|(_, row)| **row >= 0);
            let found = slots.map(|(slot, &row): (usize, _)| {
                [row, it.homes[slot / top_k], it.tokens[slot / top_k]].map(|at| at as usize)
            });
            let rows = &round.expected(rank.index).rows;
            let due = rows.iter().map(|row| [row.index, row.source, row.token]);
            ensure!(
                BTreeSet::from_iter(found).into_iter().eq(due),
                "a row has another origin"
            );
        }
        Ok(())
    })
}

pub fn a_dispatch_may_keep_a_copy_of_its_ids(rig: &Rig) -> Result<()> {
    let rounds = rig.build(rig.varied(3))?;
    rig.run_reusing(&rounds, |rank, exchange| {
        for round in &rounds {
            let mut trip = RoundTrip::new(rank, exchange, round, Calls::Halves)?;
            let (payload, routing) = (trip.inputs.payload(), trip.inputs.routing());
            let mut copy = Tensor::zeros(&rank.device, Dtype::I64, routing.shape())?;
            let routing = routing.copy_ids(&mut copy)?;
            rank.in_turn(|| exchange.send_dispatch(payload, routing, &mut trip.plan))?;
            rank.in_turn(|| exchange.receive_dispatch(&trip.plan, trip.received.inbox()))?;
            let given = round.routes[rank.index].ids.iter().map(|&id| i64::from(id));
            ensure!(given.eq(copy.to_vec::<i64>()?), "the copy differs");
        }
        Ok(())
    })
}

pub fn a_plan_serves_after_100_other_calls(rig: &Rig) -> Result<()> {
    let first = rig.round(0).layout(LAYOUTS[1]);
    let last = rig.shape().experts - 1;
    let placement = rig.placement(|expert| (last - expert) % rig.ranks)?;
    let other = rig.round(1).placed(&placement);
    let rounds = rig.build([first.again(2), first, other])?;
    rig.run_reusing(&rounds, |rank, exchange| {
        let backward = RoundTrip::new(rank, exchange, &rounds[0], Calls::Counted)?;
        let mut forward = RoundTrip::new(rank, exchange, &rounds[1], Calls::Whole)?;
        forward.dispatch(exchange)?;

        exchange.set_placement(&placement)?;
        let mut other = RoundTrip::new(rank, exchange, &rounds[2], Calls::Whole)?;
        for _ in 0..if rig.reuses_exchanges() { 5 } else { 50 } {
            other.dispatch(exchange)?;
            other.combine(exchange)?;
        }
        other.check(exchange)?;

        forward.combine(exchange)?;
        forward.check(exchange)?;
        backward.following(forward.plan).run(exchange)
    })
}

pub fn a_plan_serves_a_later_and_larger_exchange(rig: &Rig) -> Result<()> {
    let builders: Vec<_> = rig.varied(3).collect();
    let later: Vec<_> = builders.iter().map(|builder| builder.again(7)).collect();
    let rounds = rig.build(builders.into_iter().chain(later))?;
    let (first, later) = rounds.split_at(3);
    let config = rig.config(&rounds);
    let larger = config
        .clone()
        .max_tokens(301)
        .dispatch_bytes(4096)
        .combine_bytes(4096);
    rig.launch(|rank| {
        let mut exchange = set_up(rank, &config)?;
        // What a call has allocated outlives the exchange too.
        let mut trips = trips(rank, &exchange, first, Calls::Allocating)?;
        for trip in &mut trips {
            trip.dispatch(&mut exchange)?;
        }
        exchange.synchronize()?;
        drop(exchange);

        let mut exchange = set_up(rank, &larger)?;
        for (mut trip, round) in trips.into_iter().zip(later) {
            trip.combine(&mut exchange)?;
            trip.check(&mut exchange)?;
            RoundTrip::new(rank, &exchange, round, Calls::Counted)?
                .following(trip.plan)
                .run(&mut exchange)?;
        }
        Ok(())
    })
}

pub fn a_plan_may_be_filled_again(rig: &Rig) -> Result<()> {
    let builders = LAYOUTS.into_iter().flat_map(|layout| {
        [(5, 0), (2, 1), (4, 2)].map(|(top_k, seed)| {
            let shape = Shape {
                top_k,
                ..rig.shape()
            };
            RoundBuilder::varied(shape, &rig.tokens(seed), seed, layout)
        })
    });
    let rounds = rig.build(builders)?;
    rig.run_reusing(&rounds, |rank, exchange| {
        for rounds in rounds.chunks(3) {
            let mut plan = exchange.new_plan(rounds[0].spec.layout)?;
            for mut trip in trips(rank, exchange, rounds, Calls::Halves)? {
                trip.plan = plan;
                trip.run(exchange)?;
                plan = trip.plan;
            }
        }
        Ok(())
    })
}
